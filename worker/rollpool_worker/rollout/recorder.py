"""Writing a rollout's log, and finding in it what earlier attempts already did."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rollpool_episode.history import History
from rollpool_episode.settings import Limits, over_limit
from rollpool_protocol.events import (
    Call,
    Event,
    Node,
    Replayed,
    Sampled,
    ToolIntent,
    ToolRun,
    decode_log,
)
from rollpool_worker.faults import Fault
from rollpool_worker.models.api import Earlier, Prompt
from rollpool_worker.models.chat_api import is_unusual

if TYPE_CHECKING:
    from rollpool_worker.tokens.reading import Exact

_EVENT_BYTES = 64  # Allowed for each event, besides its message.


class Recorder:
    __slots__ = (
        "_emit",
        "_limits",
        "_nodes",
        "_runs",
        "_sampled",
        "_size",
        "_unplayed",
        "_unusual",
        "earlier_nodes",
        "earlier_runs",
        "history",
        "owed",
    )

    def __init__(self, log: list[bytes], limits: Limits, emit: Callable[[Event], None]) -> None:
        self.history = history = History(decode_log(log)) if log else History()
        self._emit, self._limits = emit, limits
        self._size = sum(map(len, log))
        self._nodes: dict[tuple[int, bytes], int] = {}
        self._runs: dict[tuple[int, int], int] = {}
        self._unplayed: dict[tuple[int, int, bool], list[int]] = {}
        self._sampled: dict[int, int] = {}  # From a reply to this attempt's call with its tokens.
        self._unusual: set[int] = set()
        self.earlier_nodes, self.earlier_runs = len(history.parents), len(history.tool_runs)
        self.owed: set[tuple[int, int]] = set()
        """Unrepeatable tool calls of earlier attempts, which this one has not come to yet."""
        if log:
            history.begin_attempt()
            keys = zip(history.parents, history.bodies, strict=True)
            self._nodes = {key: node for node, key in enumerate(keys)}
            self._unusual = {node for node, body in enumerate(history.bodies) if is_unusual(body)}
            self._runs = {(run.call, run.position): n for n, run in enumerate(history.tool_runs)}
            self.owed = {(intent.call, intent.position) for intent in history.intents}
            for index, call in enumerate(history.calls):
                request = history.parents[call.reply], call.options, call.helper
                self._unplayed.setdefault(request, []).append(index)

    def node(
        self, parent: int, body: bytes, tool_run: int | None = None, helper: bool = False
    ) -> int:
        """The node for a message, which is logged only the first time it follows this parent."""
        history = self.history
        node = self._nodes.get((parent, body))
        if node is None:
            event = Node(parent, body if tool_run is None else tool_run, helper)
            self._add(event, len(body) if tool_run is None else 0)
            node = self._nodes[parent, body] = len(history.parents) - 1
            if is_unusual(body):
                self._unusual.add(node)
        elif history.tip == parent and not helper:
            history.tip = node
        return node

    def prompt(self, node: int) -> Prompt:
        path, bodies, unusual = self.history.path(node), self.history.bodies, self._unusual
        places = [place for place, step in enumerate(path) if step in unusual] if unusual else []
        earlier = None
        if self._sampled and (found := self._last_sampled(path)):
            index, messages_after = found
            if sampled := self._tokens_of(index):
                earlier = Earlier(sampled, messages_after, self._tokens_of)
        return Prompt([bodies[step] for step in path], places, earlier)

    def sampled(self, prompt: int, exact: "Exact") -> Sampled:
        """A reply's tokens for the log. A rewritten history is most like the latest call's."""
        from rollpool_worker.tokens.storing import stored

        found = self._last_sampled(self.history.path(prompt))
        candidates = [*(found or ())[:1], *self.history.played[-1:]]
        return stored(exact, dict.fromkeys(candidates), self._tokens_of)

    def replay(self, prompt: int, options: int, helper: bool) -> int | None:
        """The next recorded call with this very request, if there is one."""
        if not (calls := self._unplayed.get((prompt, options, helper))):
            return None
        self._add(Replayed(calls[0]))
        if (call := self.history.calls[calls[0]]).sampled:
            self._sampled[call.reply] = calls[0]
        return calls.pop(0)

    def call(self, call: Call) -> int:
        if (tokens := call.sampled) is None:
            self._add(call)
        else:
            size = len(tokens.added) + len(tokens.ids) + len(tokens.logprobs)
            self._add(call, size + (len(tokens.experts.rows) if tokens.experts else 0))
            self._sampled[call.reply] = len(self.history.calls) - 1
        return len(self.history.calls) - 1

    def recorded_run(self, call: int, position: int) -> int | None:
        return self._runs.get((call, position))

    def intend(self, call: int, position: int) -> None:
        self._add(ToolIntent(call, position))

    def tool_run(self, run: ToolRun) -> int:
        self._add(run, len(run.body))
        index = self._runs[run.call, run.position] = len(self.history.tool_runs) - 1
        return index

    def require_nothing_owed(self) -> None:
        """Call before going live: an episode cannot be replayed around a deed that was done."""
        if self.owed:
            raise Fault(
                "tool",
                "an earlier attempt ran an unrepeatable tool, and this one went another way "
                "before that call",
                "unrepeatable",
            )

    def _last_sampled(self, path: list[int]) -> tuple[int, int] | None:
        """The call that made the last reply on a path, and how many messages follow that."""
        for after, node in enumerate(reversed(path)):
            if node in self._sampled:
                return self._sampled[node], after
        return None

    def _tokens_of(self, call: int) -> Sampled | None:
        return self.history.calls[call].sampled

    def _add(self, event: Event, size: int = 0) -> None:
        size += self._size + _EVENT_BYTES
        if size > self._limits.trace_bytes:
            raise Fault("harness", over_limit("the trace", size, self._limits, "trace_bytes"))
        self._size = size
        self.history.apply(event)
        self._emit(event)
