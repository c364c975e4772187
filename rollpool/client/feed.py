"""Drawing tasks from a taskset, off the event loop, and only as fast as they are needed."""

import asyncio
import inspect
import itertools
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

from rollpool.client.mailbox import Mailbox
from rollpool.client.packages import Package, make_package
from rollpool.client.plan import Plan
from rollpool_episode.rows import encode_task
from rollpool_episode.task import taskset_name
from rollpool_protocol.errors import UsageError

_MOST_AHEAD = 64


class Drawn(NamedTuple):
    task_index: int
    rollout_indexes: list[int]
    package: Package
    row: bytes | UsageError


class Feed:
    def __init__(
        self,
        plan: Plan,
        mailbox: Mailbox,
        is_done: Callable[[int, int, Any], bool] | None,
        on_task: Callable[[Drawn], None],
        on_end: Callable[[Exception | None], None],
    ) -> None:
        self._plan, self._mailbox, self._is_done = plan, mailbox, is_done
        self._on_task, self._on_end = on_task, on_end
        self._loop = asyncio.get_running_loop()
        self._credits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopped = False
        self._awaiting: asyncio.Future[Any] | None = None
        for _ in range(min(_MOST_AHEAD, -(-plan.concurrency // plan.rollouts))):
            self.want_another()
        threading.Thread(target=self._run, name="rollpool-tasks", daemon=True).start()

    def want_another(self) -> None:
        self._credits.put(None)

    def stop(self) -> None:
        self._stopped = True
        self.want_another()
        if self._awaiting is not None:
            self._awaiting.cancel()

    def _run(self) -> None:
        error: Exception | None = None
        try:
            self._draw()
        except Exception as raised:
            error = raised
        except BaseException as raised:
            error = RuntimeError(f"load() raised {raised!r}")
            error.__cause__ = raised
        self._mailbox.post(self._on_end, error)

    def _draw(self) -> None:
        plan, is_done = self._plan, self._is_done
        packages: dict[type, Package] = {}
        self._credits.get()
        for index, task in enumerate(itertools.islice(self._tasks(), plan.tasks)):
            if (package := packages.get(type(task))) is None:
                package = packages[type(task)] = make_package(plan.taskset, type(task), plan.agent)
            todo = [r for r in range(plan.rollouts) if not (is_done and is_done(index, r, task))]
            if todo:
                row: bytes | UsageError
                try:
                    row = encode_task(task, package.limits)
                except UsageError as error:
                    row = error
                self._mailbox.post(self._on_task, Drawn(index, todo, package, row))
                self._credits.get()
            if self._stopped:
                return

    def _tasks(self) -> Iterator[Any]:
        tasks: object = self._plan.taskset.load()
        if inspect.isawaitable(tasks):
            tasks = self._on_loop(tasks)
        if isinstance(tasks, AsyncIterable):
            return self._async_tasks(tasks)
        if not isinstance(tasks, Iterable):
            name = taskset_name(self._plan.taskset)
            raise UsageError(f"load() of {name} must return or yield tasks, not {tasks!r}")
        if isinstance(tasks, Sized) and self._plan.on_size is not None:
            self._mailbox.post(self._plan.on_size, len(tasks))
        return iter(tasks)

    def _async_tasks(self, tasks: AsyncIterable[Any]) -> Iterator[Any]:
        iterator, end = aiter(tasks), object()
        try:
            while (task := self._on_loop(anext(iterator, end))) is not end:
                yield task
        finally:
            if isinstance(iterator, AsyncGenerator) and not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(iterator.aclose(), self._loop)

    def _on_loop(self, awaitable: Any) -> Any:
        async def wait() -> Any:
            self._awaiting = asyncio.ensure_future(awaitable)
            if self._stopped:
                self._awaiting.cancel()
            return await self._awaiting

        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
