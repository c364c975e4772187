"""Where an agent's program and its commands run."""

import asyncio
import contextlib
import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

from rollpool_episode.api import artifacts
from rollpool_episode.api.folder import Folder
from rollpool_episode.api.sandbox import Sandbox
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages.events import Artifact
from rollpool_protocol.text import shorten

__all__ = ["Process", "Result", "Runtime", "Sandbox"]

_QUIET_S, _MOST_LINGER_ROUNDS = 0.1, 10
_SHOWN_CHARACTERS = 2000  # From the end of each output of a command that has failed.
_pumps: set[asyncio.Task[None]] = set()


@dataclass(frozen=True)
class Result:
    """A command that has ended. A limit that it ran into is part of the result, not an error."""

    exit_code: int
    """As in a shell: 127 for a program that is not there, and 128 + N for signal N."""
    stdout: str
    stderr: str
    timed_out: bool = False
    truncated: bool = False
    """It printed more than `max_output_bytes`, and was stopped."""


class Process(Protocol):
    """A command that is running. Both of its outputs must be read, or it may block."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    async def wait(self) -> int: ...

    async def stop(self) -> None:
        """End it, and whatever it has started. May be called again, and after it has exited."""


class Runtime(ABC):
    """A place to run commands. Each rollout gets a copy of the agent's, which it starts and stops.

    A command is a list of arguments, never a shell line. A relative path starts at `workdir`.
    A fault of the runtime itself raises `rp.InfrastructureError`. A file that cannot be read or
    written raises `OSError`, since that may be the agent's doing.
    """

    isolated: ClassVar[bool] = False
    """Whether it keeps commands away from the worker's files, processes and network."""
    workdir: str
    """Set by `start`. The same for every attempt of a rollout."""

    def check(self, sandbox: Sandbox) -> None:
        """Raise `rp.UsageError` for what this runtime cannot give. Called before `start`.

        Override it to accept images or network policies, which this one refuses.
        """
        if sandbox.image or sandbox.network == "closed" or sandbox.allow or sandbox.block:
            what = f"the image {sandbox.image!r}" if sandbox.image else "a network policy"
            raise UsageError(
                f"the task needs {what}, which the runtime {type(self).__name__!r} cannot give. "
                "If it can, override its check()."
            )

    @abstractmethod
    async def start(self, name: str, sandbox: Sandbox) -> None:
        """`name` is safe in a path, and the same for every attempt of one rollout."""

    @abstractmethod
    async def stop(self) -> None:
        """Leave nothing behind. Also called when `start` has failed or was cancelled."""

    @abstractmethod
    async def background(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None
    ) -> Process: ...

    @abstractmethod
    async def read(self, path: str, *, max_bytes: int = 64 << 20) -> bytes:
        """A longer file raises `OSError`."""

    @abstractmethod
    async def write(self, path: str, data: bytes | str) -> None:
        """Folders on the way are made."""

    @abstractmethod
    async def reach(self, port: int) -> str:
        """The origin, such as `http://127.0.0.1:8000`, of the worker's port as seen from inside."""

    async def run(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        input: bytes | str = b"",
        timeout: float | None = None,
        max_output_bytes: int = 8 << 20,
        check: bool = False,
        cwd: str | None = None,
    ) -> Result:
        """Run a command to its end. What it leaves running in the background stays.

        With `check`, one that fails raises `ChildProcessError`, with the end of its output.
        """
        data = input.encode() if isinstance(input, str) else input
        process = await self.background(in_folder(command, cwd), env=env)
        output = _Output(process, max_output_bytes)
        timed_out = False
        try:
            process.stdin.write(data)
            process.stdin.close()
            try:
                async with asyncio.timeout(timeout):
                    exit_code = await process.wait()
            except TimeoutError:
                timed_out = True
                await process.stop()
                exit_code = await process.wait()
            await output.settle()
        except BaseException:
            with contextlib.suppress(Exception):
                await process.stop()
            raise
        finally:
            stdout, stderr = output.take()
        result = Result(exit_code, stdout, stderr, timed_out, output.overflowed)
        return checked(command, result) if check else result

    async def fresh(self, sandbox: Sandbox | None = None) -> "Runtime":
        """Another sandbox, which the agent has not touched. It is stopped with the rollout.

        It starts as this one did before `setup`, or else as `sandbox` describes.
        """
        raise UsageError("only the runtime that a pool gives to a task can start another")

    async def upload(self, folder: Folder, to: str = ".") -> None:
        """Put the files of a task's folder into the folder `to`, which is made if need be."""
        raise UsageError("only the runtime that a pool gives to a task can reach its folders")

    async def keep(self, path: str, *, max_bytes: int = 1 << 20) -> None:
        """Put a file in `trace.artifacts`. One that is missing or too long is noted as such."""
        await artifacts.keep_file(self, self._rollpool_artifacts, path, path, max_bytes)

    async def keep_patch(
        self, repo: str = ".", *, base: str = "HEAD", max_bytes: int = 1 << 20
    ) -> None:
        """Put all changes since `base`, new files included, in `trace.artifacts["patch"]`."""
        await artifacts.keep_patch(self, self._rollpool_artifacts, repo, base, max_bytes)

    @cached_property
    def _rollpool_artifacts(self) -> dict[str, Artifact]:
        return {}


def in_folder(command: Sequence[str], folder: str | None) -> Sequence[str]:
    if folder is None:
        return command
    return ["sh", "-c", 'CDPATH= cd -- "$1" && shift && exec "$@"', "sh", str(folder), *command]


def checked(command: Sequence[str], result: Result) -> Result:
    if not (result.exit_code or result.timed_out or result.truncated):
        return result
    how = "printed too much" if result.truncated else f"exited with status {result.exit_code}"
    line = shorten(shlex.join(map(str, command)), 200)
    tails = [text.strip()[-_SHOWN_CHARACTERS:] for text in (result.stdout, result.stderr)]
    head = f"{line} {'timed out' if result.timed_out else how}"
    raise ChildProcessError("\n".join(filter(None, [head, *tails])))


class _Output:
    """Reads both streams to their ends, so that a daemon which inherits them never blocks."""

    def __init__(self, process: Process, limit: int) -> None:
        self.overflowed = False
        self._process, self._limit = process, limit
        self._kept = bytearray(), bytearray()
        self._taken = False
        streams = zip((process.stdout, process.stderr), self._kept, strict=True)
        self._pumps = [asyncio.create_task(self._pump(*pair)) for pair in streams]
        for pump in self._pumps:
            _pumps.add(pump)
            pump.add_done_callback(_pumps.discard)

    async def settle(self) -> None:
        """Wait for the streams to end or, as a daemon may hold them open, to fall quiet."""
        for _ in range(_MOST_LINGER_ROUNDS):
            before = self._size
            _, unfinished = await asyncio.wait(self._pumps, timeout=_QUIET_S)
            if not unfinished or self._size == before:
                return

    def take(self) -> list[str]:
        self._taken = True
        texts = [kept.decode(errors="replace") for kept in self._kept]
        for kept in self._kept:
            kept.clear()
        return texts

    @property
    def _size(self) -> int:
        return sum(map(len, self._kept))

    async def _pump(self, stream: asyncio.StreamReader, kept: bytearray) -> None:
        with contextlib.suppress(Exception):  # `wait` reports a runtime that has failed.
            while chunk := await stream.read(1 << 16):
                if self._taken:
                    await asyncio.sleep(0.01)  # A daemon's flood must not keep the worker busy.
                    continue
                room = self._limit - self._size
                kept += chunk[:room]
                if len(chunk) > room and not self.overflowed:
                    self.overflowed = True
                    await self._process.stop()
