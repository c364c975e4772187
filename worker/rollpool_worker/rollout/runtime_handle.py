"""The `rp.Runtime` that user code is given."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rollpool_episode.api.folder import PART_BYTES, Folder
from rollpool_episode.api.runtime import Process, Result, Runtime, Sandbox, checked, in_folder
from rollpool_protocol.messages.events import Artifact
from rollpool_worker.process.excerpt import Excerpt
from rollpool_worker.runtimes.base import LocalRuntime
from rollpool_worker.usercode.loop_bridge import running_loop
from rollpool_worker.usercode.unawaited import MustAwait

if TYPE_CHECKING:
    from rollpool_worker.rollout.runtime_slot import RuntimeSlot


def _async_or_blocking(method: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    """Make a method one to await in an `async def`, and one that blocks in a `def`'s thread."""

    @functools.wraps(method)
    def call(self: RuntimeHandle | _ProcessHandle, *arguments: Any, **options: Any) -> Any:
        async def guarded_call() -> Any:
            with self._slot.catching_faults():
                return await method(self, *arguments, **options)

        if (loop := running_loop()) is self._loop:
            return MustAwait(guarded_call(), method.__name__, self._slot.fail)
        future = asyncio.run_coroutine_threadsafe(guarded_call(), self._loop)
        return future.result() if loop is None else asyncio.wrap_future(future)

    return call


@Runtime.register
class RuntimeHandle:
    """What user code holds as its `rp.Runtime`. It adds the same checks to every kind."""

    def __init__(self, slot: RuntimeSlot) -> None:
        self._slot, self._runtime = slot, slot.runtime
        self._rollpool_foreground = slot.share.foreground
        self._loop = asyncio.get_running_loop()
        for name in "fresh", "upload":  # A runtime's own methods of these names stand.
            if getattr(type(self._runtime), name) is not getattr(Runtime, name):
                setattr(self, name, self.__getattr__(name))

    @property
    def _rollpool_artifacts(self) -> dict[str, Artifact]:
        return self._slot.artifacts

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._runtime, name)
        if not inspect.iscoroutinefunction(found):
            return found
        unbound = functools.wraps(found)(lambda _, *a, **k: found(*a, **k))
        return functools.partial(_async_or_blocking(unbound), self)

    @_async_or_blocking
    async def background(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None
    ) -> Process:
        process = await self._runtime.background(self._checked(command), env=env)
        if not isinstance(self._runtime, LocalRuntime):
            self._slot.processes.append(process)
        return cast(Process, _ProcessHandle(process, self._slot))

    @_async_or_blocking
    async def run(
        self, command: Sequence[str], *, check: bool = False, cwd: str | None = None, **options: Any
    ) -> Result:
        """`check` and `cwd` are dealt with here, so a runtime's own `run` need not know them."""
        line = in_folder(self._checked(command), cwd)
        async with self._slot.share.foreground():
            with self._slot.damage.running(command):
                result: Result = await self._method("run")(line, **options)
        self._slot.note_result(command, result)
        return checked(command, result) if check else result

    @_async_or_blocking
    async def fresh(self, sandbox: Sandbox | None = None) -> Runtime:
        return await self._slot.another(sandbox).open()

    @_async_or_blocking
    async def upload(self, folder: Folder, to: str = ".") -> None:
        if not isinstance(folder, Folder):
            raise TypeError(f"upload takes an rp.Folder from a field of the task, not {folder!r}")
        async with contextlib.AsyncExitStack() as using:
            with self._slot.waiting():
                archive = await using.enter_async_context(self._slot.folders.archive(folder))
            await _unpack(self._runtime, archive, to)

    @_async_or_blocking
    async def keep(self, path: str, **options: Any) -> None:
        await Runtime.keep(cast(Runtime, self), path, **options)

    @_async_or_blocking
    async def keep_patch(self, *arguments: Any, **options: Any) -> None:
        """Git runs the filters that the agent has configured, and none may outlive it."""
        slot = self._slot
        if guarded := not slot.agent_is_playing:
            await slot.mark()
        await Runtime.keep_patch(cast(Runtime, self), *arguments, **options)
        if guarded:
            await slot.sweep()
            if (why := slot.artifacts["patch"].omitted or "").startswith("git "):
                slot.damage.note(f"the patch was not kept: {why}")

    def _method(self, name: str) -> Callable[..., Awaitable[Any]]:
        """The runtime's own method, or else the inherited one, run through this handle."""
        if getattr(type(self._runtime), name) is getattr(Runtime, name):
            return functools.partial(getattr(Runtime, name), self)
        return cast(Callable[..., Awaitable[Any]], getattr(self._runtime, name))

    def _checked(self, command: Sequence[str]) -> Sequence[str]:
        if isinstance(command, str | bytes) or not command:
            raise TypeError('a command is a list of arguments, such as ["sh", "-c", line]')
        self._slot.note_command()
        return command


async def _unpack(runtime: Runtime, archive: Path, to: str) -> None:
    """Stream an archive to the sandbox's `tar`, since it may not fit the worker's memory."""
    line = 'mkdir -p -- "$1" && tar -xof - -C "$1" >/dev/null && cat >/dev/null'
    process, errors = await runtime.background(["sh", "-c", line, "sh", to]), Excerpt(0, 2000)
    draining = asyncio.create_task(errors.drain(process.stderr))
    try:
        with archive.open("rb") as file, contextlib.suppress(ConnectionError):
            while chunk := await asyncio.to_thread(file.read, PART_BYTES):
                process.stdin.write(chunk)
                await process.stdin.drain()
        process.stdin.close()
        if status := await process.wait():
            await asyncio.wait([draining], timeout=1)
            checked(["tar", "-C", to], Result(status, "", errors.text()))
    finally:
        draining.cancel()
        await process.stop()


class _ProcessHandle:
    def __init__(self, process: Process, slot: RuntimeSlot) -> None:
        self._process, self._slot, self._loop = process, slot, asyncio.get_running_loop()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    @_async_or_blocking
    async def wait(self) -> int:
        return await self._process.wait()

    @_async_or_blocking
    async def stop(self) -> None:
        await self._process.stop()
