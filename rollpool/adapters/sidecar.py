"""A program that one worker's rollouts share, and that is started again when it dies."""

import asyncio
import contextlib
import hashlib
import signal
import subprocess
import threading
from collections.abc import AsyncIterator
from typing import IO, Any, ClassVar, Self, cast

from rollpool_episode.api.toolset import Toolset
from rollpool_protocol.errors import UsageError
from rollpool_worker.process import reaping
from rollpool_worker.process.child import Child, describe_exit
from rollpool_worker.process.excerpt import Excerpt

_POLL_S, _EXIT_S = 0.05, 5.0
_OUTPUT_BYTES = 2000


class Sidecar(Toolset):
    """A shared program, as a toolset with no tools, so that the worker starts and stops it.

    A task names it by `key`, a hash that keeps its settings out of traces.
    """

    _running: ClassVar[dict[str, "Sidecar"]] = {}

    def __init__(self, label: str, *settings: object) -> None:
        self.label = label
        self.key = key_of(*settings)
        self._child: Child | None = None
        self._lock = asyncio.Lock()
        self._is_ready, self._users = False, 0

    @classmethod
    def find(cls, key: str) -> Self:
        if key not in cls._running:
            raise UsageError("this task comes from a taskset with other settings.")
        return cast(Self, cls._running[key])

    def launch(self) -> None:
        """Start the program with `spawn`."""
        raise NotImplementedError

    async def is_up(self) -> bool:
        raise NotImplementedError

    async def setup(self) -> None:
        shared = self._running.setdefault(self.key, self)
        shared._users += 1
        await shared.make_ready()

    async def teardown(self) -> None:
        shared = self._running[self.key]
        shared._users -= 1
        if not shared._users:
            del self._running[self.key]
            await asyncio.to_thread(shared.stop)

    @contextlib.asynccontextmanager
    async def running(self, seconds: float = 600) -> AsyncIterator[None]:
        """Run the program for one block, as a client does to load its tasks."""
        try:
            async with asyncio.timeout(seconds):
                await self.make_ready()
                yield
        except TimeoutError:
            raise UsageError(f"{self.label} gave no answer in {seconds:g} s.") from None
        finally:
            self.stop()

    async def make_ready(self) -> None:
        async with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._is_ready = False
                self.stop()
                self.launch()
            while not self._is_ready:
                assert self._child is not None
                self._is_ready = await self.is_up()
                if (status := self._child.poll()) is not None:
                    await asyncio.to_thread(self._reader.join, 1)
                    output = self._output.text().strip()
                    raise UsageError(f"{self.label} {describe_exit(status)}: {output}")
                await asyncio.sleep(0 if self._is_ready else _POLL_S)

    def spawn(self, command: list[str], **options: Any) -> Child:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
        try:
            self._child = child = Child(command, process_group=0, **pipes, **options)
        except OSError as error:
            raise UsageError(f"{self.label} cannot start: {error}") from None
        self._output = Excerpt(0, _OUTPUT_BYTES)
        arguments = child.stdout, self._output
        self._reader = threading.Thread(target=_drain, args=arguments, daemon=True)
        self._reader.start()
        return child

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is None:
            return
        if child.poll() is None:
            tree = reaping.process_tree(child.pid)
            reaping.kill_group(child.pid, signal.SIGTERM)  # It may have a container to remove.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_S)
            for member in filter(lambda member: member.is_running(), tree):
                reaping.kill_tree(member.pid)
        child.close()


def key_of(*settings: object) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


def _drain(pipe: IO[bytes], output: Excerpt) -> None:
    with pipe:
        while data := pipe.read(_OUTPUT_BYTES):
            output.add(data)
