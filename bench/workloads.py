"""The work that every system is given, and the check that it was really done."""

from collections.abc import Iterable, Mapping
from typing import Any

QUESTION = "What is six times seven?"
ANSWER = "42"
MAX_TURNS = 16

# `single` and `tools` run against a model that answers at once. `inflight` parks rollouts on a
# model that does not answer, to weigh them.
TOOL_CALLS = {"single": 0, "tools": 7, "inflight": 0}


def prompt_for(workload: str) -> str:
    calls = TOOL_CALLS[workload]
    return f"{QUESTION} [tools={calls}]" if calls else QUESTION


def stored_value(key: str) -> str:
    """What each system's `lookup` tool returns."""
    return f"value of {key}"


def score(messages: Iterable[Mapping[str, Any]], answer: str) -> float:
    """1 when every tool result is the one asked for and the last message is the answer."""
    turn, last = 0, None
    for message in messages:
        last = message["content"]
        if message["role"] == "tool":
            if last != stored_value(f"k{turn}"):
                return 0.0
            turn += 1
    return float(last == answer)
