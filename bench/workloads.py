"""The work that every system is given, and the check that it was really done."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

QUESTION = "What is six times seven?"
ANSWER = "42"
PROGRAM = [sys.executable, "-IS", str(Path(__file__).with_name("program.py"))]

_LINE = '\nA line of "output", as a tool might print'.ljust(100, ".")


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    turns: int = 1  # Model calls. Each but the last asks for one call of `lookup`.
    result_bytes: int = 0  # Of padding in each of its results.
    reply_tokens: int = 0  # Of each reply. 0: the bare tool call, or the answer.
    tokens: bool = False  # Whether token ids and logprobs are asked for.
    outside: bool = False  # Whether `program.py` plays, through HTTP and MCP.

    @property
    def prompt(self) -> str:
        return f"{QUESTION} [tools={self.turns - 1}]" if self.turns > 1 else QUESTION


WORKLOADS = {
    "single": Workload(),
    "tools": Workload(turns=8),
    "long": Workload(turns=100, result_bytes=4100, reply_tokens=256, tokens=True),
    "program": Workload(turns=8, outside=True),
}


def stored_value(key: str, padding: int) -> str:
    """What each system's `lookup` tool returns."""
    return f"value of {key}" + _LINE * (padding // len(_LINE))


def score(messages: Iterable[Mapping[str, Any]], answer: str, padding: int) -> float:
    """1 when every tool result is the one asked for and the last message is the answer."""
    turn, last = 0, None
    for message in messages:
        last = message["content"]
        if message["role"] == "tool":
            if last != stored_value(f"k{turn}", padding):
                return 0.0
            turn += 1
    return float(last == answer)
