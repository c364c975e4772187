"""Loading a taskset's tasks, off the event loop, and only as fast as they are needed."""

import asyncio
import inspect
import queue
import sys
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sized,
)
from typing import Any, Generic, TypeVar

import msgspec

from rollpool.client.jobs.packages import Package, make_package
from rollpool.client.loop_thread import LoopThread
from rollpool.client.mailbox import Mailbox
from rollpool_episode.api.agent import Agent
from rollpool_episode.api.preparing import sandbox_needs
from rollpool_episode.api.task import Task, Taskset, taskset_name
from rollpool_episode.shipping.rows import encode_task
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages.wire import NO_NEEDS, Fork, SandboxNeeds

T = TypeVar("T")
Load = Callable[[Taskset[Task]], Iterable[Any]]
"""Gives a taskset's tasks, whether its `load` is plain or async. A collection keeps its length."""


class _Stopped(Exception):
    pass


class PackedTask(msgspec.Struct):
    """A task that is ready for the wire."""

    task_index: int
    package: Package
    row: bytes | UsageError  # The task as JSON, or why it cannot be encoded.
    needs: SandboxNeeds = NO_NEEDS
    fork: Fork | None = None


class Packer:
    """Encodes one taskset's tasks, and makes one package for each class of task."""

    def __init__(self, taskset: Taskset[Task], agent: Agent) -> None:
        self._taskset, self._agent = taskset, agent
        self._packages: dict[type, Package] = {}

    def package(self, task: Task) -> Package:
        cls = type(task)
        if (package := self._packages.get(cls)) is None:
            package = self._packages[cls] = make_package(self._taskset, cls, self._agent)
        return package

    def row(self, task: Task) -> bytes | UsageError:
        limits = self.package(task).limits
        try:
            return encode_task(task, limits)
        except UsageError as error:
            return error

    def pack(self, index: int, task: Task) -> PackedTask:
        row = self.row(task)
        needs = sandbox_needs(task, row, self._agent) if isinstance(row, bytes) else NO_NEEDS
        return PackedTask(index, self.package(task), row, needs)


class TaskLoader(Generic[T]):
    """Runs `make_items` on a thread, and posts each item that it yields to the event loop.

    It makes `ahead` items at first, and then one for each call of `want_another`.
    """

    def __init__(
        self,
        make_items: Callable[[Load], Iterable[T]],
        ahead: int,
        mailbox: Mailbox,
        on_item: Callable[[T], None],
        on_end: Callable[[Exception | None], None],
    ) -> None:
        self._make_items, self._mailbox, self._on_item, self._on_end = (
            make_items,
            mailbox,
            on_item,
            on_end,
        )
        self._loop = asyncio.get_running_loop()
        self._credits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopped = False
        self._awaiting: asyncio.Future[Any] | None = None
        for _ in range(ahead):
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
            self._credits.get()
            for item in () if self._stopped else self._make_items(self._load):
                self._mailbox.post(self._on_item, item)
                self._credits.get()
                if self._stopped:
                    break
        except _Stopped:
            pass
        except Exception as raised:
            error = raised
        except BaseException as raised:
            error = RuntimeError(f"load() raised {raised!r}")
            error.__cause__ = raised
        self._mailbox.post(self._on_end, error)

    def _load(self, taskset: Taskset[Task]) -> Iterable[Any]:
        tasks: object = taskset.load()
        if inspect.isawaitable(tasks):
            tasks = self._on_loop(tasks)
        if isinstance(tasks, AsyncIterable):
            tasks = self._async_tasks(tasks)
        if not isinstance(tasks, Iterable):
            name = taskset_name(taskset)
            raise UsageError(f"load() of {name} must return or yield tasks, not {tasks!r}")
        return tasks if isinstance(tasks, Sized) else self._until_stopped(tasks)

    def _until_stopped(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """`make_items` may pass over many tasks for each one that it yields."""
        for task in tasks:
            yield task
            if self._stopped:
                raise _Stopped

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


def iter_tasks(taskset: Taskset[Task]) -> Iterator[Task]:
    """A taskset's tasks outside any pool, whether its `load` is plain or async."""
    loaded: Any = taskset.load()
    if not (inspect.isawaitable(loaded) or isinstance(loaded, AsyncIterable)):
        yield from loaded
        return
    thread = LoopThread()  # The caller's thread may be running a loop already.

    def wait(awaitable: Awaitable[Any]) -> Any:
        return thread.call(lambda: asyncio.wait_for(awaitable, None))

    try:
        loaded = wait(loaded) if inspect.isawaitable(loaded) else loaded
        if isinstance(loaded, AsyncIterable):
            tasks = aiter(loaded)
            loaded = iter(lambda: wait(anext(tasks, None)), None)
        yield from loaded
    finally:
        if not sys.is_finalizing():  # By then the thread no longer runs.
            thread.stop()
