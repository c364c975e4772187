"""One call of `batches`, on the event loop that holds the connection."""

import asyncio
import itertools
import re
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from rollpool.batching.batch import Batch
from rollpool.batching.core import BatchCore, Group
from rollpool.batching.settings import Settings
from rollpool.batching.state import State
from rollpool.batching.task_order import ScheduledTask, task_order
from rollpool.client.connection import Connection
from rollpool.client.jobs.packages import Package, make_package
from rollpool.client.jobs.plan import FIRST_WINDOW
from rollpool.client.jobs.table import JobTerms
from rollpool.client.jobs.task_loader import TaskLoader
from rollpool.client.long_waits import explained
from rollpool.client.submitting.group_rewards import score_group
from rollpool.client.submitting.rollout import Rollout
from rollpool.client.submitting.stream import Stream
from rollpool.runs.training_folder import TrainingFolder
from rollpool_episode.trace.trace import Trace
from rollpool_protocol import log
from rollpool_protocol.errors import PoolError, UsageError
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import ErrorCode

_OUR_IDS = re.compile(r"batches\.[0-9a-f]{8}-")


@dataclass(slots=True)
class _Work:
    """The rollouts of one group, by id."""

    id: str
    running: dict[str, Rollout] = field(default_factory=dict)
    finished: dict[str, Rollout] = field(default_factory=dict)  # Kept only for group rewards.


class BatchStream(Stream):
    """The `Executor` of a `BatchCore`: it submits its rollouts, and tells it what happens."""

    def __init__(
        self,
        connection: Connection,
        settings: Settings,
        state: State,
        folder: TrainingFolder | None,
    ) -> None:
        """The stream takes `state` and `folder` over. It changes the one, and closes the other."""
        self._folder = folder
        if settings.out is not None:
            connection.core.announce_folder(settings.out)
        self._settings, self._policy = settings, connection.core.policy
        self._loop = asyncio.get_running_loop()
        # A dead trainer's rollouts were sampled by weights that died with it.
        connection.core.discard_inherited(_OUR_IDS.match)
        self._resume_version(state.version)
        terms = JobTerms(settings.priority, window=None if settings.concurrency else FIRST_WINDOW)
        super().__init__(connection, f"batches.{secrets.token_hex(4)}", terms)
        self._work: dict[Group, _Work] = {}
        self._queued: deque[tuple[Group, int]] = deque()  # Rollouts held back by `concurrency`.
        self._preparations: dict[bytes, Rollout] = {}  # Of tasks with no group yet, by their key.
        self._preparation_numbers = itertools.count()
        self._in_flight = 0
        self._changed = asyncio.Event()
        self._error: Exception | None = None
        self._weights_lost: tuple[int, str] | None = None  # After how many updates, and why.
        self._core = BatchCore(settings, state, self._policy.version, self)
        self._repacked: dict[tuple[int, type], Package] = {}  # By taskset and class of task.
        self._wanted: deque[int] = deque()  # The taskset of each task that the loader is asked for.
        self._loader = TaskLoader(
            partial(task_order, settings, state.copy(), self._wanted.popleft),
            0,
            connection.mailbox,
            partial(self._tell, self._on_task),
            self._on_loaded,
        )
        self._policy.listeners.add(self._on_policy)
        self._on_policy()
        self._core.start()

    def change(self, settings: Settings) -> None:
        """Take new weights and agents, for the groups that start from now on."""
        pairs = enumerate(zip(self._settings.sources, settings.sources, strict=True))
        changed = {n for n, (old, new) in pairs if old.agent is not new.agent}
        self._repacked = {key: p for key, p in self._repacked.items() if key[0] not in changed}
        self._settings = settings
        self._tell(self._core.mix.set_weights, [source.weight for source in settings.sources])
        if changed:
            self._close_idle_jobs()

    async def until_ready(self, caller: object) -> None:
        """Giving up this wait loses nothing. `caller` is the thread or task that waits."""
        with explained(self._connection, "the next batch"):
            while not self.is_ready():
                self._require_weights(caller)
                self._changed.clear()
                await self._changed.wait()

    def _require_weights(self, caller: object) -> None:
        if not self._policy.known and not self._policy.held:
            if self._weights_lost and self._weights_lost[0] == self._policy.updates:
                raise PoolError(f"no usable group can come: {self._weights_lost[1]}")
            raise PoolError(
                "no usable group can come: the last update failed, so nobody knows which "
                "weights are served. Load them again in pool.updating(...)."
            )
        if self._policy.held and self._policy.holder == caller:
            raise UsageError("no batch can come inside pool.updating. Leave the block first.")

    def is_ready(self) -> bool:
        if self._error is not None:
            raise self._error
        if self._closed:
            return True
        try:
            return self._core.is_ready()
        finally:
            self._submit_queued()

    def take(self) -> tuple[Batch | None, State]:
        """The next batch, and the state as of that batch. Call it straight after `is_ready`."""
        batch = None if self._closed else self._core.take()
        if batch is None:
            self.close()
        self._submit_queued()
        return batch, self._core.state.copy()

    def stop_loading(self) -> None:
        self._cancelled_groups.update(work.id for work in self._work.values())
        self._loader.stop()
        self._tell(self._core.stop)

    def _let_go(self) -> None:
        self._changed.set()
        self._loader.stop()
        self._policy.listeners.discard(self._on_policy)
        self._stop_preparing()
        for group in list(self._work):
            self.forget(group)
        if self._folder is not None:
            self._core.close()
            self._folder.close()

    # For the core.

    def load_another(self, source: int) -> None:
        self._wanted.append(source)
        self._loader.want_another()

    def up_to_date(self, task: ScheduledTask) -> ScheduledTask:
        """The task with its taskset's present agent."""
        source, key = self._settings.sources[task.source], (task.source, task.task_class)
        if task.agent is source.agent:
            return task
        if key not in self._repacked:
            self._repacked[key] = make_package(source.taskset, task.task_class, source.agent)
        packed = replace(task.packed, package=self._repacked[key])
        return task._replace(packed=packed, agent=source.agent)

    def play(self, group: Group, rollout_index: int) -> None:
        if group not in self._work:
            self._work[group] = _Work(f"{self._id_prefix}-{group.serial}")
        if group.tries[rollout_index] > 1:  # A replacement's group is older than those queued.
            self._queued.appendleft((group, rollout_index))
        else:
            self._queued.append((group, rollout_index))

    def score(self, group: Group) -> None:
        work = self._work[group]
        members = [work.finished[trace.id] for trace in group.traces]
        # One member stands for the group step, which ends when that member is released.
        work.running[members[0].task.id] = members[0]
        self._in_flight += 1
        score_group(members, partial(self._later, self._on_scored, group))

    def forget(self, group: Group) -> None:
        if work := self._work.pop(group, None):
            self._in_flight -= len(work.running)
            for rollout in work.running.values():
                rollout.release()

    def record(self, step: int, traces: list[Trace]) -> None:
        if self._folder is not None:
            self._folder.add(step, traces)

    def warn(self, text: str) -> None:
        log.warning(text)

    def _close_idle_jobs(self) -> None:
        """Each agent is a job of its own. The next ones start with the room that these found."""
        self._stop_preparing()
        windows = self._connection.core.windows
        if self._terms.window is not None:
            found = (windows.get(job.id, 0) for job in self._jobs.values())
            self._terms = self._terms._replace(window=max([FIRST_WINDOW, *found]))
        for key in self._jobs.keys() - {group.task.packed.package.key for group in self._work}:
            self._jobs.pop(key).users -= 1

    def _resume_version(self, saved: int | None) -> None:
        """Take the version from a saved state, unless the trainer has made an update since."""
        policy = self._policy
        if saved is None or policy.held or policy.version == saved:
            return
        if policy.updated:
            if saved <= policy.previous_version < policy.version:
                self.warn(
                    f"this state was saved at version {saved}, and the servers have gone on to "
                    f"{policy.version}. If the trainer has discarded those weights, first load "
                    f"the restored ones, in pool.updating(version={saved})."
                )
            return
        if policy.version or not policy.known:
            raise UsageError(
                f"this state was saved at version {saved}, and the run's servers were last given "
                f"version {policy.version}. First load the restored weights into them, in "
                f"pool.updating(version={saved})."
            )
        policy.declare(saved)

    def _submit_queued(self) -> None:
        most = self._settings.concurrency
        while self._queued and (most is None or self._in_flight < most):
            group, index = self._queued.popleft()
            if work := self._work.get(group):
                self._start(group, work, index)

    def _start(self, group: Group, work: _Work, index: int) -> None:
        task, tries = group.task.packed, group.tries[index]
        id = f"{work.id}-{index}" if tries == 1 else f"{work.id}-{index}.{tries}"
        on_trace = partial(self._later, self._on_trace, group, self._policy.updates)
        rollout = work.running[id] = self._new_rollout(task, id, work.id, index, on_trace)
        rollout.task.due, rollout.task.expected_tokens = group.due, group.expected_tokens
        rollout.task.draw = f"{group.task.source}.{group.task.position.epoch}.{tries}"
        self._in_flight += 1
        self._submit(rollout, task)

    def _on_task(self, loaded: ScheduledTask | int) -> None:
        """Tasks are loaded a batch ahead, so the nodes can prepare them while the trainer steps."""
        self._core.on_task(loaded)
        self._submit_queued()
        if isinstance(loaded, int) or not self._settings.sources[loaded.source].weight:
            return
        if (key := loaded.packed.needs.key) and key not in self._preparations:
            task, id = self.up_to_date(loaded).packed, f"{self._id_prefix}-prepare"
            id += f"-{next(self._preparation_numbers)}"
            step = self._new_rollout(task, id, id, wire.PREPARATION, self._on_prepared)
            self._preparations[key], step.task.due = step, 1
            self._submit(step, task)

    def _on_prepared(self, step: Rollout, _: Trace | Exception) -> None:
        """A failure needs no notice, since the task's rollouts will meet it too."""
        if found := self._preparations.pop(step.task.needs.key, None):
            found.release()

    def _stop_preparing(self) -> None:
        while self._preparations:
            self._preparations.popitem()[1].release()

    def _on_trace(
        self, group: Group, updates: int, rollout: Rollout, trace: Trace | Exception
    ) -> None:
        """`updates` is how many the policy had had when the rollout was submitted."""
        if isinstance(trace, Exception):
            raise trace
        self._on_prepared(rollout, trace)  # Or steps would pile up on nodes that never have room.
        if work := self._work.get(group):
            del work.running[trace.id]
            self._in_flight -= 1
            rollout.release()
            if rollout.job.package.has_group_rewards:
                work.finished[trace.id] = rollout
            if (error := trace.error) and error.code is ErrorCode.WEIGHTS_LOST:
                self._on_weights_lost(error.message, updates)
            if group in self._work:
                self._core.on_trace(group, trace)

    def _on_weights_lost(self, text: str, updates: int) -> None:
        """As after a failed update, nothing is played until the trainer has loaded them again."""
        policy = self._policy
        if policy.updates == updates and policy.known and not policy.held:
            self._weights_lost = updates, text
            policy.abandon(begun=True)

    def _on_scored(self, group: Group, traces: list[Trace] | Exception) -> None:
        if isinstance(traces, Exception):
            raise traces
        if group in self._work:
            self.forget(group)
            self._core.on_scored(group, traces)

    def _on_loaded(self, error: Exception | None) -> None:
        if error is not None:
            self._abort(error)

    def _on_policy(self) -> None:
        policy = self._policy
        self._tell(self._core.on_policy, policy.version, policy.held, policy.known)

    def _later(self, handle: Callable[..., None], *args: Any) -> None:
        """Tell the core soon. A trace can come from within `submit`, with the core in mid-step."""
        self._loop.call_soon(self._tell, handle, *args)

    def _tell(self, handle: Callable[..., None], *args: Any) -> None:
        if self._closed:
            return
        try:
            handle(*args)
            self._submit_queued()
        except Exception as error:
            self._abort(error)
        self._changed.set()

    def _abort(self, error: Exception) -> None:
        if not self._closed:
            self._error = error
            self.close()
