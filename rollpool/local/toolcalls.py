"""Tool calls as text: a JSON object between `<tool_call>` tags, as Hermes and Qwen write them."""

import json
from dataclasses import dataclass
from typing import Any

from rollpool.local.text import split_before

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_decoder = json.JSONDecoder()


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON, as in the API.


def write_call(call: Call) -> str:
    return f"{call_opening(call.name)} {call.arguments}}}\n{CLOSE}"


def call_opening(name: str | None) -> str:
    """The start of a call, of `name` or of any tool, for a model to complete."""
    if name is None:
        return f'{OPEN}\n{{"name":'
    return f'{OPEN}\n{{"name": {json.dumps(name)}, "arguments":'


def read_calls(text: str) -> tuple[str, list[Call]]:
    """Split text into what is not a call, and the calls.

    A malformed call stays in the text: it is the model's mistake, to be seen and scored.
    """
    rest: list[str] = []
    calls: list[Call] = []
    while OPEN in text:
        before, _, text = text.partition(OPEN)
        rest.append(before)
        try:
            # The JSON says where a call ends, since its strings may hold the closing tag.
            value, end = _decoder.raw_decode(text, len(text) - len(text.lstrip()))
            items = value if isinstance(value, list) and value else [value]
            calls += [_as_call(item) for item in items]
        except (ValueError, RecursionError):
            rest.append(OPEN)
        else:
            text = text[end:].lstrip().removeprefix(CLOSE).lstrip()
    return "".join([*rest, text]), calls


def _as_call(item: Any) -> Call:
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        raise ValueError("not a call")
    arguments = item.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    (item["name"] + arguments).encode()  # Raises on a lone surrogate, which no client could decode.
    return Call(item["name"], arguments)


class CallReader:
    """`read_calls` for a stream: passes content on, and holds all from the first call onwards."""

    def __init__(self, opening: str = "") -> None:
        self._held = opening

    def feed(self, text: str) -> str:
        text = self._held + text
        content, _ = split_before(text, [OPEN])
        content = content.rstrip()  # Space before a call is layout, so it waits too.
        self._held = text[len(content) :]
        return content

    def has_whole_call(self) -> bool:
        return self._held.rstrip().endswith(CLOSE) and bool(read_calls(self._held)[1])

    def finish(self) -> tuple[str, list[Call]]:
        content, calls = read_calls(self._held)
        return content.rstrip() if calls else content, calls
