"""A rollout's log, folded into a tree of messages and the calls that made them."""

from collections.abc import Iterable
from typing import Any

from rollpool_episode import jsontext
from rollpool_protocol.events import (
    ROOT,
    SEAT_SHIFT,
    Call,
    Event,
    Interrupted,
    Node,
    Outcome,
    Overrun,
    Replayed,
    Seated,
    ToolIntent,
    ToolRun,
)

Message = dict[str, Any]


class History:
    __slots__ = (
        "aside",
        "bodies",
        "calls",
        "earlier_calls",
        "intents",
        "interruptions",
        "last_turn",
        "overruns",
        "parents",
        "played",
        "tip",
        "tool_runs",
    )

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.parents: list[int] = []
        self.bodies: list[bytes] = []
        self.calls: list[Call] = []
        self.tool_runs: list[ToolRun] = []
        self.intents: list[ToolIntent] = []
        self.interruptions: list[Interrupted] = []
        self.overruns: list[Overrun] = []
        self.aside: list[Seated | Interrupted] = []  # What the other seats' logs are made from.
        self.played: list[int] = []  # The calls of the last attempt, in order.
        self.earlier_calls = 0  # Calls numbered below this were made by earlier attempts.
        self.last_turn: Call | None = None  # The last of `played` that is no helper call.
        self.tip = ROOT

        # An attempt that did nothing leaves the last one's conversation standing.
        interrupted = False
        for event in events:
            begins = isinstance(event, Call | Replayed)
            if interrupted and (begins or (isinstance(event, Outcome) and event.tip is not None)):
                interrupted = False
                self.begin_attempt()
            interrupted |= isinstance(event, Interrupted)
            self.apply(event)

    def begin_attempt(self) -> None:
        self.played, self.earlier_calls, self.tip = [], len(self.calls), ROOT
        self.last_turn = None

    def apply(self, event: Event) -> None:
        if isinstance(event, Node):
            body = event.body
            if event.parent == self.tip and not event.helper:
                self.tip = len(self.parents)
            self.parents.append(event.parent)
            self.bodies.append(self.tool_runs[body].body if isinstance(body, int) else body)
        elif isinstance(event, Call):
            self.calls.append(event)
            self._play(len(self.calls) - 1)
        elif isinstance(event, ToolRun):
            self.tool_runs.append(event)
        elif isinstance(event, Outcome):
            if event.tip is not None:
                self.tip = event.tip
        elif isinstance(event, Replayed):
            self._play(event.call)
        elif isinstance(event, ToolIntent):
            self.intents.append(event)
        elif isinstance(event, Seated):
            self.aside.append(event)
        else:
            self.aside.append(event)
            self.interruptions.append(event)
            # If its reply was lost with the worker, the call's number will go to another.
            overrun = event.overrun
            if overrun and not overrun.position >> SEAT_SHIFT and overrun.call < len(self.calls):
                self.overruns.append(overrun)

    def path(self, node: int) -> list[int]:
        """The nodes from the root down to this one."""
        nodes, parents = [], self.parents
        while node != ROOT:
            nodes.append(node)
            node = parents[node]
        nodes.reverse()
        return nodes

    def conversation(self, node: int) -> bytes:
        """The messages down to a node, as a JSON array."""
        bodies = self.bodies
        return b"[%b]" % b",".join([bodies[step] for step in self.path(node)])

    def message(self, node: int) -> Message:
        message: Message = jsontext.decode(self.bodies[node])
        return message

    def _play(self, index: int) -> None:
        self.played.append(index)
        if not (call := self.calls[index]).helper:
            self.last_turn, self.tip = call, call.reply


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""
