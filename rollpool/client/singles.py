"""Rollouts that are submitted one by one."""

import itertools
import secrets
from collections.abc import Callable

from rollpool.client.connection import Connection
from rollpool.client.core import Entry, Stage
from rollpool.client.delivery import make_trace
from rollpool.client.jobs import OpenJob
from rollpool.client.packages import Package, PackageCache
from rollpool.client.plan import check_priority
from rollpool_episode.agent import Agent
from rollpool_episode.rows import encode_task
from rollpool_episode.task import Task, Taskset
from rollpool_episode.trace import Trace
from rollpool_protocol import wire
from rollpool_protocol.errors import UsageError

_LONGEST_ID = 256
Listener = Callable[[Trace | Exception], None]


class Single:
    """One id. All who submit it while it is held share its one trace."""

    __slots__ = ("chosen_id", "entry", "job", "listeners", "package", "priority", "result", "task")
    job: OpenJob

    def __init__(
        self, task: wire.WireTask, package: Package, priority: float, chosen_id: bool
    ) -> None:
        self.task, self.package, self.priority, self.chosen_id = task, package, priority, chosen_id
        self.entry: Entry | None = None
        self.listeners: list[Listener] = []
        self.result: Trace | Exception | None = None


class Singles:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._core = connection, connection.core
        self._packages = PackageCache()
        self._prefix = secrets.token_hex(4)
        self._count = itertools.count()
        self._held: dict[str, Single] = {}

    def prepare(
        self,
        taskset: Taskset[Task],
        task: Task,
        agent: Agent,
        id: str | None,
        group_id: str | None,
        priority: float,
    ) -> Single:
        """Any thread may call this. Raises UsageError."""
        if self._connection.error is not None:
            raise self._connection.error
        for name in (id, group_id):
            if name is not None and not (
                isinstance(name, str) and 0 < len(name) <= _LONGEST_ID and name.isprintable()
            ):
                raise UsageError(f"an id is 1 to {_LONGEST_ID} printable characters, not {name!r}")
        check_priority(priority)
        package = self._packages.get(taskset, type(task), agent)
        row, index = encode_task(task, package.limits), next(self._count)
        name = id or f"{self._prefix}-{index}"
        described = wire.WireTask(name, 0, 0, row, group_id or name, index, 0)
        return Single(described, package, priority, id is not None)

    def start(self, single: Single, listener: Listener) -> None:
        task, core = single.task, self._core
        held = core.entries.get(task.id)
        if self._connection.error is not None:
            listener(self._connection.error)
        elif held is None or held.stage is Stage.PARKED:
            single.listeners.append(listener)
            single.job = self._connection.jobs.acquire(single.package, single.priority)
            task.job = single.job.id
            single.entry = Entry(task, self._on_done)
            self._held[task.id] = single
            core.submit(single.entry)
        elif (first := self._held.get(task.id)) and _same(first, single):
            single.entry = first.entry
            if first.result is None:
                first.listeners.append(listener)
            else:
                listener(first.result)
        else:
            listener(UsageError(wire.id_in_use(task.id)))

    def cancel(self, single: Single) -> None:
        if single.entry is not None:
            self._core.cancel(single.entry)

    def release(self, single: Single) -> None:
        if (entry := single.entry) and self._core.entries.get(entry.task.id) is entry:
            self._held.pop(entry.task.id, None)
            self._core.release(entry)

    def _on_done(self, entry: Entry, delivered: wire.WireTrace | Exception) -> None:
        single = self._held[entry.task.id]
        single.job.users -= 1
        result: Trace | Exception
        if isinstance(delivered, Exception):
            result = delivered
        else:
            result = make_trace(entry.task, single.job.labels, delivered)
        if single.chosen_id and isinstance(result, Trace):
            single.result = result  # Held until it is read.
        else:
            del self._held[entry.task.id]
            # Only an id that the user chose can be asked for again.
            keep = single.chosen_id and self._connection.named
            if not keep:
                self._core.release(entry)
            elif self._connection.error is None:
                self._core.park(entry)
        listeners, single.listeners = single.listeners, []
        for listener in listeners:
            listener(result)


def _same(first: Single, second: Single) -> bool:
    return first.task.row == second.task.row and first.package.labels == second.package.labels
