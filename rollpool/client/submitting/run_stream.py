"""One call of `run`: it keeps the pool full, and hands on traces as they finish."""

import itertools
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized

import msgspec

from rollpool.client.connection import Connection
from rollpool.client.jobs.plan import FIRST_WINDOW, Plan
from rollpool.client.jobs.resume import RunCursor
from rollpool.client.jobs.table import JobTerms
from rollpool.client.jobs.task_loader import Load, PackedTask, Packer, TaskLoader
from rollpool.client.submitting.broken_agent import BrokenAgentWatch, describe_ending
from rollpool.client.submitting.group_rewards import score_group
from rollpool.client.submitting.rollout import Rollout
from rollpool.client.submitting.stream import Stream
from rollpool_episode.api.task import Task
from rollpool_episode.trace.trace import Trace
from rollpool_protocol import log
from rollpool_protocol.errors import PoolError
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import ErrorCode, Failure

Item = Trace | Exception | None  # None ends the stream.
_MOST_TASKS_AHEAD = 64
_LOOKAHEAD = 4  # A quarter more rollouts are submitted than may run, so that the next is at hand.
# With this many rollouts in a row that found no model server, its address is taken to be wrong.
_UNREACHABLE_IN_A_ROW = 64


class _Group(msgspec.Struct):
    """The rollouts of one task that this call has to play."""

    id: str
    task: PackedTask
    unsent: list[int]  # Rollout indexes.
    # The rest is used only with group rewards, which hold traces back until the group is whole.
    size: int
    finished: list[Rollout] = []
    read: int = 0


class RunStream(Stream):
    """Submits a plan's rollouts, and passes each trace to `emit`.

    The plan's `concurrency`, or else the broker's window, bounds the rollouts that the consumer has
    not moved past, finished or not.

    `cursor_keys` are the bookmarks that this client's other calls use in a named run.
    """

    def __init__(
        self,
        connection: Connection,
        plan: Plan,
        emit: Callable[[Item], None],
        cursor_keys: set[str],
    ) -> None:
        self._core, self._plan, self._emit = connection.core, plan, emit
        self._cursor, self._cursor_keys = None, cursor_keys
        if connection.named and plan.store is None:
            self._cursor = RunCursor(self._core, plan, cursor_keys)
            cursor_keys.add(self._cursor.key)
        self._progress = self._cursor or plan.store  # It knows what earlier calls have done.
        id_prefix = self._progress.id_prefix if self._progress else secrets.token_hex(4)
        if plan.store is not None:  # It alone says what is done, even in a named run.
            self._core.discard_inherited(lambda id: id.startswith(f"{id_prefix}-"))
            self._core.announce_folder(plan.store.path)
        allowance = None
        if plan.requests_per_minute or plan.token_budget:
            rate = plan.requests_per_minute and plan.requests_per_minute / 60
            allowance = wire.Allowance(next(connection.jobs.ids), rate, plan.token_budget)
        identity = self._cursor.identity if self._cursor else None
        window = None if plan.concurrency else FIRST_WINDOW
        super().__init__(
            connection, id_prefix, JobTerms(plan.priority, allowance, identity, window)
        )
        self._most = plan.concurrency or FIRST_WINDOW
        if window and plan.agent.adaptive_concurrency:
            self._core.on_window.add(self._on_window)
            self._most += FIRST_WINDOW // _LOOKAHEAD

        self._queue: deque[_Group] = deque()  # Groups that have rollouts left to submit.
        self._scored_together: dict[str, _Group] = {}  # Groups with group rewards, until read.
        self._held: dict[str, Rollout] = {}  # Submitted, and not yet moved past.
        self._unfinished = self._unreachable_in_a_row = 0
        self._agent_watch, self._logged_endings = BrokenAgentWatch(), set[str]()
        self._loading, self._hurried = True, False
        self._error: Exception | None = None  # Raised once the rollouts in flight have been read.
        ahead = min(_MOST_TASKS_AHEAD, -(-self._most // plan.rollouts))
        mailbox = connection.mailbox
        self._loader = TaskLoader(self._groups, ahead, mailbox, self._on_group, self._on_loaded)
        if plan.tasks is not None or plan.fork or not plan.taskset.endless:
            self._core.policy.pin(self, plan.agent, self._hurry)

    def advance(self, id: str) -> None:
        """The consumer has moved past this rollout's trace."""
        if rollout := self._held.pop(id, None):
            rollout.release()
            if group := self._scored_together.get(rollout.task.group_id):
                group.read += 1
                if group.read == group.size:
                    del self._scored_together[group.id]
                    if bookmark := self._verdict_bookmark(group):
                        self._core.set_bookmark(bookmark, None)
            self._fill()

    def stop_loading(self) -> None:
        self._loading = False
        queue, self._queue = self._queue, deque()
        for group in queue:
            group.size -= len(group.unsent)
            self._score_if_whole(group)
        self._loader.stop()
        self._fill()

    def _let_go(self) -> None:
        """A named run keeps its work for a later call."""
        self._core.policy.unpin(self)
        self._core.on_window.discard(self._on_window)
        self._queue.clear()
        self._scored_together.clear()
        self.stop_loading()
        if self._cursor is not None:
            self._cursor_keys.discard(self._cursor.key)
        for rollout in self._held.values():
            if self._cursor is None:
                rollout.release()
            else:
                rollout.park()
        self._held.clear()

    def _groups(self, load: Load) -> Iterator[_Group]:
        """Runs on the task loader's thread."""
        plan, progress = self._plan, self._progress
        packer, tasks = Packer(plan.taskset, plan.agent), load(plan.taskset)
        if isinstance(tasks, Sized) and plan.on_size is not None:
            self._connection.mailbox.post(plan.on_size, len(tasks))
        numbered: Iterable[tuple[int, Task]] = enumerate(itertools.islice(tasks, plan.tasks))
        if (point := plan.fork) is not None:
            numbered = [(point.task_index, point.task_among(tasks))]
        for index, task in numbered:
            packer.package(task)  # It refuses what is no task.
            todo = list(range(plan.rollouts))
            if progress is not None:
                todo = [number for number in todo if not progress.is_done(index, number, task)]
            if todo:
                packed = packer.pack(index, task)
                packed.fork = point.fork if point else None
                yield _Group(f"{self._id_prefix}-{index}", packed, todo, len(todo))

    def _on_group(self, group: _Group) -> None:
        if self._loading:
            if group.task.package.has_group_rewards:
                self._scored_together[group.id] = group
                if self._plan.store is not None:
                    self._plan.store.keep_groups_whole()
            self._queue.append(group)
            self._fill()

    def _on_loaded(self, error: Exception | None) -> None:
        if self._loading:
            self._loading, self._error = False, error
            self._fill()

    def _on_window(self) -> None:
        window = max((self._core.windows.get(job.id, 0) for job in self._jobs.values()), default=0)
        self._most = max(self._most, window + window // _LOOKAHEAD)
        self._fill()

    def _hurry(self) -> None:
        """A weight update waits for this run, perhaps on the very thread that reads its traces."""
        self._hurried = True
        self._fill()

    def _fill(self) -> None:
        """Submit rollouts while there is room, and end the stream once nothing is left."""
        while self._queue and self._has_room():
            group = self._queue[0]
            index = group.unsent.pop(0)
            if not group.unsent:
                self._queue.popleft()
                self._loader.want_another()
            id = f"{group.id}-{index}"
            rollout = self._new_rollout(group.task, id, group.id, index, self._on_trace)
            if self._cursor is not None:
                rollout.bookmark = self._cursor.bookmark_after(group.task.task_index, index)
            self._held[id] = rollout
            if len(self._held) == 1 and self._on_window in self._core.on_window:
                # An earlier call may have widened the window of the same job.
                self._connection.mailbox.post(self._on_window)
            self._unfinished += 1
            self._agent_watch.started(id)
            self._submit(rollout, group.task)
        if not (self._loading or self._queue or self._unfinished or self._closed):
            self._core.policy.unpin(self)
            if not self._held:
                if self._error is None:
                    self._cursor = None  # Its key stays in use, so the next call starts afresh.
                self.close()
                self._emit(self._error)

    def _has_room(self) -> bool:
        if self._hurried:
            return self._unfinished < self._most
        # Rollouts that wait for the rest of their group must not keep that rest from starting.
        return len(self._held) - len(self._queue[0].finished) < self._most

    def _on_trace(self, rollout: Rollout, trace: Trace | Exception) -> None:
        if isinstance(trace, Exception):
            self._abort(trace)
            return
        self._unfinished -= 1
        if group := self._scored_together.get(rollout.task.group_id):
            group.finished.append(rollout)
            self._score_if_whole(group)
        else:
            self._emit(trace)
        if group or self._hurried:
            self._connection.mailbox.post(self._fill)
        if (allowance := self._terms.allowance) is not None:
            allowance.spent += trace.usage.prompt_tokens + trace.usage.completion_tokens
        if trace.stop_detail is not None and trace.stop_reason not in self._logged_endings:
            self._logged_endings.add(trace.stop_reason)
            log.warning(f"a failure is scored: {describe_ending(trace)}")
        if not self._agent_watch.has_worked:
            self._agent_watch.ended(trace.id, trace)
            if why := self._agent_watch.verdict():
                self._wind_down(why, cancel=self._cursor is None)
        if trace.status == "ok":
            self._unreachable_in_a_row = 0
        else:
            self._stop_if_hopeless(trace)

    def _score_if_whole(self, group: _Group) -> None:
        if group.finished and len(group.finished) == group.size:
            score_group(group.finished, self._on_scored, self._verdict_bookmark(group))

    def _on_scored(self, traces: list[Trace] | Exception) -> None:
        if isinstance(traces, Exception):
            self._abort(traces)
            return
        for trace in traces:
            if trace.error is not None:  # A judge's key may have been refused.
                self._connection.mailbox.post(self._stop_if_fatal, trace.error)
            self._emit(trace)

    def _verdict_bookmark(self, group: _Group) -> str | None:
        return f"{self._cursor.key}/verdict/{group.id}" if self._cursor else None

    def _stop_if_hopeless(self, trace: Trace) -> None:
        budget = self._plan.token_budget
        self._unreachable_in_a_row = self._unreachable_in_a_row + 1 if is_unreachable(trace) else 0
        # A user's stop condition may have this name too, and a named run may have lost its budget.
        if budget and trace.status == "cancelled" and trace.stop_reason == "budget_spent":
            self._wind_down(f"the token budget of {budget:,} is spent", cancel=False)
        elif self._unreachable_in_a_row >= min(_UNREACHABLE_IN_A_ROW, 4 * self._most):
            # A named run would never play a cancelled rollout again.
            self._wind_down(describe_unreachable(trace), cancel=self._cursor is None)
        elif trace.error is not None:
            self._stop_if_fatal(trace.error)

    def _stop_if_fatal(self, error: Failure) -> None:
        if error.code and error.code.stops_run:
            self._wind_down(f"{error.code.replace('_', ' ')}. {error.message}", cancel=True)

    def _wind_down(self, reason: str, cancel: bool) -> None:
        """End with a PoolError, once the consumer has read the rollouts that are in flight."""
        if not isinstance(self._error, PoolError):
            self._error = PoolError(f"the run was stopped: {reason}")
            self.stop_loading()
            for rollout in list(self._held.values()) if cancel else ():
                self._core.cancel(rollout)

    def _abort(self, error: Exception) -> None:
        if not self._closed:
            self.close()
            self._emit(error)


def is_unreachable(trace: Trace) -> bool:
    return trace.error is not None and trace.error.code in (
        ErrorCode.UNREACHABLE,
        ErrorCode.BACKEND_DOWN,
    )


def describe_unreachable(trace: Trace) -> str:
    if trace.error is not None and trace.error.code is ErrorCode.BACKEND_DOWN:
        return trace.error.message
    seat = next((name for name, side in trace.seats.items() if side.stop_reason == "error"), None)
    server = f"the model server of the seat {seat!r}" if seat else "the model server"
    setting = "that agent's base_url" if seat else "--base-url (base_url in Python)"
    return f"{server} cannot be reached. Check {setting}, and that the server is up."
