"""The `subprocess` runtime: a folder and a clean environment, and no sandbox."""

import asyncio
import contextlib
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from rollpool_episode.api.runtime import Process, Sandbox
from rollpool_episode.errors import InfrastructureError
from rollpool_protocol.errors import UsageError
from rollpool_worker.process.reaping import kill_tree
from rollpool_worker.runtimes import leftovers
from rollpool_worker.runtimes.base import (
    INIT_SCRIPT,
    PYTHON_FLAGS,
    UNMOVABLE,
    LocalRuntime,
    no_images,
    python_environment,
    run_program,
)

_ATTEMPT_VARIABLE = "ROLLPOOL_ATTEMPT"
_NAMES_NO_PATH = '! grep -rqF --exclude="*.pyc" "$1" "$1" && [ -z "$(find "$1" -lname "$1*")" ]'


class Subprocess(LocalRuntime):
    """Runs commands directly on the worker's machine, in a temporary working folder.

    That folder's path depends on the rollout alone, so a replay sees the same paths. A link beside
    it names the attempt that holds it, and a later attempt takes the folder from an earlier one.
    """

    name = "subprocess"
    has_snapshots = True

    def check(self, sandbox: Sandbox) -> None:
        if sandbox.image is not None:
            raise UsageError(no_images(self.name, sandbox.image))

    def environment(self, sandbox: Sandbox) -> dict[str, str]:
        temporary = self._path / ".tmp"
        return super().environment(sandbox) | {
            "PATH": os.pathsep.join(
                [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
            ),
            "HOME": str(temporary / "home"),
            "TMPDIR": str(temporary),
        }

    async def launch(self, name: str, sandbox: Sandbox) -> socket.socket:
        self._token = f"{self.began:020.6f}@{self.folder}"
        self._path = Path(tempfile.gettempdir()).resolve() / f"rollpool-work-{name}"
        if not self._take():
            if self.is_retry:
                await self._evict()
            else:  # Another run has the same rollout, under the same id.
                self._path = Path(f"{self._path}-{secrets.token_hex(4)}")
            if not self._take():
                raise InfrastructureError(f"another attempt or user holds {self._path}")
        if self.snapshot is not None:
            await self.copy(self.snapshot / "files", self._path)
        (self._path / ".tmp/home").mkdir(parents=True, exist_ok=True)
        (self._path / ".tmp/.gitignore").write_text("*\n")
        command = [sys.executable, *PYTHON_FLAGS, INIT_SCRIPT]
        env = python_environment() | {_ATTEMPT_VARIABLE: self._token}
        return self.spawn(command, env, str(self._path))

    async def background(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None
    ) -> Process:
        if leftovers.holder(self._path) != self._token:
            raise InfrastructureError("a later attempt has taken over this rollout's folder")
        return await super().background(command, env=env)

    async def freeze(self, into: Path) -> int:
        """A copy has another path, which would break files that name this one, as a venv's do."""
        command = ["sh", "-c", _NAMES_NO_PATH, "sh", str(self._path)]
        if await run_program(command, self.folder / "search"):
            (into / UNMOVABLE).touch()
        else:
            await self.copy(self._path, into / "files")
        return 0

    async def stop(self) -> None:
        if self._channel is not None and self._channel.closed:  # A killed init has ended nothing.
            await asyncio.to_thread(_kill_attempt, self._token)
        await super().stop()

    def _take(self) -> bool:
        leftovers.note_workdir(self.folder, self._path)
        try:
            leftovers.holder_link(self._path).symlink_to(self._token)
        except FileExistsError:
            return False
        self._path.mkdir(0o700)
        return True

    async def _evict(self) -> None:
        holder = leftovers.holder(self._path)
        if holder is not None and holder < self._token:
            await asyncio.to_thread(_kill_attempt, holder)
            await asyncio.to_thread(leftovers.release, self._path, holder.partition("@")[2])


def _kill_attempt(token: str) -> None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(_ATTEMPT_VARIABLE) == token:
                kill_tree(process.pid)
