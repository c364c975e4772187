"""`pool.submit`: rollouts that the caller starts one by one."""

import itertools
import secrets
from collections.abc import Callable

import msgspec

from rollpool.client.arguments import Positive, check
from rollpool.client.connection import Connection
from rollpool.client.core import Stage
from rollpool.client.jobs.packages import Package, PackageCache
from rollpool.client.jobs.table import JobTerms
from rollpool.client.submitting.group_rewards import score_group
from rollpool.client.submitting.rollout import Rollout
from rollpool_episode.api.agent import Agent
from rollpool_episode.api.preparing import sandbox_needs
from rollpool_episode.api.task import Task, Taskset
from rollpool_episode.shipping.rows import encode_task
from rollpool_episode.trace.trace import Trace
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages import wire

_LONGEST_ID = 256
_USUAL_TERMS = JobTerms()
Listener = Callable[[Trace | Exception], None]


class Submission(msgspec.Struct, eq=False):
    """One call of `submit`. Calls that give the same id while it is held share one rollout."""

    task: wire.WireTask
    agent: Agent
    package: Package
    terms: JobTerms
    has_chosen_id: bool  # Only then can it be asked for again, so it is held until it is read.
    listeners: list[Listener]
    rollout: Rollout | None = None
    result: Trace | Exception | None = None


class Submissions:
    """A pool's submissions that are unfinished or unread. Only `prepare` is thread-safe."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._core = connection, connection.core
        self._packages = PackageCache()
        self._id_prefix = secrets.token_hex(4)
        self._count = itertools.count()
        self._held: dict[str, Submission] = {}

    def prepare(
        self,
        taskset: Taskset[Task],
        task: Task,
        agent: Agent,
        id: str | None,
        group_id: str | None,
        priority: float,
    ) -> Submission:
        """Check and encode the arguments of `submit`."""
        if self._connection.error is not None:
            raise self._connection.error
        for name in (id, group_id):
            if name is not None and not (
                isinstance(name, str) and 0 < len(name) <= _LONGEST_ID and name.isprintable()
            ):
                raise UsageError(f"an id is 1 to {_LONGEST_ID} printable characters, not {name!r}")
        terms = _USUAL_TERMS
        if priority != terms.priority:
            check(Positive, priority=priority)
            terms = JobTerms(priority)
        package = self._packages.get(taskset, type(task), agent)
        if package.has_group_rewards and group_id is not None:
            raise UsageError(
                f"{type(task).__name__} has a @group_reward, and submit cannot know when a group "
                "is whole. Use pool.run or pool.batches, or leave out group_id for a group of one."
            )
        row, index = encode_task(task, package.limits), next(self._count)
        name = id or f"{self._id_prefix}-{index}"
        message = wire.WireTask(name, 0, 0, row, group_id or name, index, 0)
        message.needs = sandbox_needs(task, row, agent)
        return Submission(message, agent, package, terms, id is not None, [])

    def start(self, submission: Submission, listener: Listener) -> None:
        task, core = submission.task, self._core
        entry = core.entries.get(task.id)
        if self._connection.error is not None:
            listener(self._connection.error)
        elif entry is None or entry.stage is Stage.PARKED:
            job = self._connection.jobs.acquire(submission.package, submission.terms)
            task.job = job.id
            submission.listeners.append(listener)
            submission.rollout = Rollout(task, core=core, job=job, on_trace=self._on_trace)
            self._held[task.id] = submission
            core.policy.pin(submission, submission.agent)
            core.submit(submission.rollout)
        elif (first := self._held.get(task.id)) and _same(first, submission):
            submission.rollout = first.rollout
            if first.result is None:
                first.listeners.append(listener)
            else:
                listener(first.result)
        else:
            listener(UsageError(wire.id_in_use(task.id)))

    def cancel(self, submission: Submission) -> None:
        if (rollout := submission.rollout) is not None:
            self._core.cancel(rollout.group_step or rollout)

    def release(self, submission: Submission) -> None:
        """The caller has read the trace, so its id is free again."""
        if (rollout := submission.rollout) and self._core.entries.get(rollout.task.id) is rollout:
            self._held.pop(rollout.task.id, None)
            rollout.release()

    def _on_trace(self, rollout: Rollout, result: Trace | Exception) -> None:
        if rollout.job.package.has_group_rewards and isinstance(result, Trace):
            self._score_alone(rollout)
        else:
            self._finish(rollout, result)

    def _score_alone(self, rollout: Rollout) -> None:
        def on_scored(traces: list[Trace] | Exception) -> None:
            self._finish(rollout, traces if isinstance(traces, Exception) else traces[0])

        score_group([rollout], on_scored)

    def _finish(self, rollout: Rollout, result: Trace | Exception) -> None:
        submission = self._held[rollout.task.id]
        rollout.job.users -= 1
        self._core.policy.unpin(submission)
        if submission.has_chosen_id and isinstance(result, Trace):
            submission.result = result
        else:
            del self._held[rollout.task.id]
            if not (submission.has_chosen_id and self._connection.named):
                rollout.release()
            elif self._connection.error is None:
                rollout.park()
        listeners, submission.listeners = submission.listeners, []
        for listener in listeners:
            listener(result)


def _same(first: Submission, second: Submission) -> bool:
    return first.task.row == second.task.row and first.package.labels == second.package.labels
