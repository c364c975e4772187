"""What `run` and `batches` share: both load tasks and submit rollouts until they are closed."""

from abc import ABC, abstractmethod

from rollpool.client.connection import Connection
from rollpool.client.jobs.table import JobTerms, OpenJob
from rollpool.client.jobs.task_loader import PackedTask
from rollpool.client.submitting.rollout import OnTrace, Rollout
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import Failure


class Stream(ABC):
    """A source of rollouts whose ids start with `id_prefix`. It holds their jobs open."""

    def __init__(self, connection: Connection, id_prefix: str, terms: JobTerms) -> None:
        self._connection, self._id_prefix, self._terms = connection, id_prefix, terms
        self._jobs: dict[bytes, OpenJob] = {}  # By the key of their package.
        self._cancelled_groups: set[str] = set()
        self._closed = False
        connection.on_failure.add(self._abort)

    def cancel_group(self, group_id: str) -> None:
        """The group's rollouts that are submitted from now on are cancelled at once."""
        if group_id.startswith(f"{self._id_prefix}-"):
            self._cancelled_groups.add(group_id)

    def close(self) -> None:
        """Stop all of its work."""
        if not self._closed:
            self._closed = True
            self._connection.on_failure.discard(self._abort)
            self._let_go()
            for job in self._jobs.values():
                job.users -= 1

    @abstractmethod
    def stop_loading(self) -> None:
        """Take no more tasks, and end once the rollouts under way have."""

    @abstractmethod
    def _let_go(self) -> None:
        """Stop the task loader, and release or park every rollout."""

    @abstractmethod
    def _abort(self, error: Exception) -> None:
        """Close, and hand the error to the consumer."""

    def _new_rollout(
        self, task: PackedTask, id: str, group_id: str, rollout_index: int, on_trace: OnTrace
    ) -> Rollout:
        if (job := self._jobs.get(key := task.package.key)) is None:
            job = self._jobs[key] = self._connection.jobs.acquire(task.package, self._terms)
        row = task.row if isinstance(task.row, bytes) else b"{}"
        message = wire.WireTask(id, 0, job.id, row, group_id, task.task_index, rollout_index)
        message.fork, message.needs = task.fork, task.needs
        return Rollout(message, core=self._connection.core, job=job, on_trace=on_trace)

    def _submit(self, rollout: Rollout, task: PackedTask) -> None:
        """A task that could not be encoded ends in an error trace, without reaching the broker."""
        failure = None if isinstance(task.row, bytes) else Failure("task", str(task.row))
        rollout.core.submit(rollout, failure)
        if rollout.task.group_id in self._cancelled_groups:
            rollout.core.cancel(rollout)
