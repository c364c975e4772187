"""What the built-in runtimes share: each starts `sandbox_init.py`, and sends it requests."""

import asyncio
import contextlib
import errno
import os
import shutil
import socket
import subprocess
import sys
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from rollpool_episode.api.runtime import Process, Runtime, Sandbox
from rollpool_episode.api.sandbox import is_wide_open
from rollpool_episode.errors import InfrastructureError
from rollpool_protocol.errors import UsageError
from rollpool_protocol.text import shorten
from rollpool_worker.process.child import CHANNEL, Child
from rollpool_worker.process.reaping import kill_tree
from rollpool_worker.runtimes import leftovers, sandbox_init
from rollpool_worker.runtimes.images import ImageConfig
from rollpool_worker.runtimes.init_channel import InitChannel
from rollpool_worker.runtimes.network import Gateway, Policy
from rollpool_worker.runtimes.node_files import SandboxNode

if TYPE_CHECKING:
    from rollpool_worker.runtimes.folders import Folders

INIT_SCRIPT = os.path.realpath(sandbox_init.__file__)
PYTHON_FLAGS = ["-I", "-S", "-B", "-X", "utf8"]
THREADS_PER_PROCESS = 16  # For limits that the kernel counts in threads.
# In a user namespace: to ignore modes as root does, and for the init to take another user's id.
ROOTS_CAPABILITIES = ["CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_SETFCAP"]
AGENTS_INSIDE = "/.rollpool-agents"
UNMOVABLE = "unmovable"  # In a snapshot: its files work only at the path where they were made.
_EXIT_S = 10.0
_ONE_USER = "it has only the image's own user. Use the runtime 'docker'"


class LocalRuntime(Runtime):
    """One sandbox, by default on this machine. A subclass says how to launch its init process.

    The init runs every command and file operation, so all runtimes behave alike from then on.
    """

    name: ClassVar[str]
    is_on_node: ClassVar[bool] = True
    """If not, `rent` admits it, and it takes nothing from the node's budget."""
    writable: tuple[str, ...] = (".",)
    """The folders inside that count towards the disk limit."""
    folder: Path
    """This sandbox's folder, inside the node's. It is removed even if the worker is killed."""
    folders: "Folders"
    """The way to the task's data files."""
    image = ImageConfig()
    """The settings of its image."""
    has_users: ClassVar[bool] = False
    """Whether it tells users apart. Otherwise it has one, who owns every file."""
    programs: Mapping[str, Path] = {}
    """Installed agents, by name. A sandbox shows each read-only, under `AGENTS_INSIDE`."""
    has_snapshots: ClassVar[bool] = False
    """Whether it can `freeze` its files, and start from them."""
    snapshot: Path | None = None
    """What `freeze` has made of another sandbox, for this one to start from."""

    def __init__(self, node: SandboxNode) -> None:
        self.node, self.began = node, time.time()
        self.is_retry = self._has_own_home = False
        self.folder = node.new_folder_name()
        self._launcher: Child | None = None
        self._channel: InitChannel | None = None
        self._gateway: Gateway | None = None

    def hide(self, packages: frozenset[str]) -> None:
        """Keep these packages out of sight, if this runtime is one that shows the worker's."""

    async def provide(self, sandbox: Sandbox) -> None:
        """Do slow work that sandboxes share, such as a pull. It takes no turn to start."""

    async def rent(self, name: str, sandbox: Sandbox) -> None:
        """Get a sandbox from a provider. The wait counts towards no deadline of the rollout's."""

    @abstractmethod
    async def launch(self, name: str, sandbox: Sandbox) -> socket.socket:
        """Start the init with `spawn`, and return the connection to it."""

    def environment(self, sandbox: Sandbox) -> dict[str, str]:
        return {"LANG": "C.UTF-8"} | self.image.variables

    def limits(self, sandbox: Sandbox) -> dict[str, int]:
        asked = {
            "memory": sandbox.memory_bytes,
            "disk": sandbox.disk_bytes,
            "processes": sandbox.processes,
        }
        return {name: limit for name, limit in asked.items() if limit}

    def shares_network(self, sandbox: Sandbox) -> bool:
        return not self.isolated or is_wide_open(sandbox)

    def new_gateway(self) -> Gateway:
        return Gateway(self.channel)

    def program_mounts(self) -> list[tuple[str, str]]:
        """Each installed agent's folder, and its path inside."""
        return [(str(path), f"{AGENTS_INSIDE}/{name}") for name, path in self.programs.items()]

    def check_mounts(self, paths: Sequence[str]) -> None:
        for path in paths:
            if not os.path.exists(path):
                raise UsageError(f"the mount {path} does not exist on {socket.gethostname()}")
            if self.node.folder.resolve().is_relative_to(os.path.realpath(path)):
                raise UsageError(
                    f"showing {path} in the sandbox would expose the pool's own folder, "
                    f"{self.node.folder}. Mount less, or give the pool a TMPDIR elsewhere."
                )

    async def start(self, name: str, sandbox: Sandbox) -> None:
        self._channel = channel = InitChannel(await self.launch(name, sandbox))
        ours, theirs = os.pipe()
        try:
            if self.image.working_dir:
                await channel.ask("enter", _encoded(self.image.working_dir))
            settings = self.environment(sandbox), self.limits(sandbox), not self.isolated
            await channel.ask("configure", *settings, self.writable, files=[theirs])
            os.set_blocking(ours, False)
            self.workdir = os.fsdecode(os.read(ours, 4096))
        except InfrastructureError:
            raise await self.failure_to_start() from None
        finally:
            os.close(ours)
        if sandbox.image:
            self._has_own_home = "HOME" in self.image.variables
            await self._set_user("become" if self.has_users else "pose_as", None)
        if not self.shares_network(sandbox):
            self._gateway = self.new_gateway()
            if sandbox.network != "closed" and (sandbox.allow or sandbox.block):
                await channel.ask("setenv", await self._gateway.open_proxy(Policy(sandbox)))

    async def freeze(self, into: Path) -> int:
        """Make its files a snapshot in `into`. Returns how many bytes of it lie elsewhere."""
        raise NotImplementedError

    async def has_lost(self, snapshot: Path) -> bool:
        """Whether the part that lies elsewhere has gone. `freeze` is then called on it again."""
        return False

    async def halt(self) -> None:
        """End the sandbox, and leave its files."""
        if self._gateway is not None:
            self._gateway.close()
        if self._channel is not None:
            self._channel.close()  # The init ends all its processes, and then itself.
        if (launcher := self._launcher) is not None:
            if not await launcher.exited(_EXIT_S if self._channel else 0):
                kill_tree(launcher.pid)
                await launcher.exited(_EXIT_S)
            if launcher.returncode == 0:
                leftovers.drop_undo(self.folder)  # It has cleared up after itself.

    async def stop(self) -> None:
        try:
            await self.halt()
        finally:
            await asyncio.to_thread(leftovers.clear, self.folder)

    async def copy(self, source: Path | str, target: Path) -> None:
        """Copy a folder's files. They share their blocks, where the file system can do that."""
        options = ["--reflink=auto"] if sys.platform == "linux" else []
        command = ["cp", "-a", *options, f"{source}/.", str(target)]
        if failure := await run_program(command, self.folder / "log"):
            raise InfrastructureError(f"cannot copy {source}: {failure}")

    async def background(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None
    ) -> Process:
        variables = {_encoded(key): _encoded(value) for key, value in (env or {}).items()}
        return self.channel.start("run", [_encoded(word) for word in command], variables)

    async def read(self, path: str, *, max_bytes: int = 64 << 20) -> bytes:
        command = self.channel.start("read", _encoded(path), max_bytes)
        try:
            data = bytearray()
            while len(data) <= max_bytes and (chunk := await command.stdout.read(1 << 20)):
                data += chunk
            status = errno.EFBIG if len(data) > max_bytes else await command.wait()
        finally:
            command.close()
        if status == errno.EFBIG:
            raise OSError(status, f"It is over the limit of {max_bytes:,} bytes", path)
        _require_success(status, path)
        return bytes(data)

    async def write(self, path: str, data: bytes | str) -> None:
        data = data.encode() if isinstance(data, str) else data
        command = self.channel.start("write", _encoded(path))
        try:
            command.stdin.write(data)
            command.stdin.close()
            _require_success(await command.wait(), path)
        finally:
            command.close()

    async def reach(self, port: int) -> str:
        return f"http://127.0.0.1:{await self._gateway.forward(port) if self._gateway else port}"

    async def enter(self, folder: str | None, env: Mapping[str, str]) -> None:
        """Give all later commands this working folder and these variables, as an image would."""
        for name, value in env.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"{name!r} cannot be set as a variable")
        await self.channel.ask("setenv", dict(env))
        self._has_own_home |= "HOME" in env
        if folder is not None:
            folder = os.path.normpath(os.path.join(self.workdir, folder))
            _require_success(await self.channel.ask("enter", _encoded(folder)), folder)
            self.workdir = folder

    async def become(self, user: str | None) -> None:
        """Run all later commands, reads and writes as this user. None is the image's own."""
        await self._set_user("become", user)

    async def _set_user(self, request: str, user: str | None) -> None:
        user = user or self.image.user or "0"
        if failure := await self.channel.ask(request, user, self._has_own_home):
            why = {errno.ENOENT: "the image has no such user", errno.EUSERS: _ONE_USER}
            why.setdefault(failure, os.strerror(failure))
            raise UsageError(f"{self.name} cannot run commands as {user!r}: {why[failure]}.")

    async def expose(self, port: int) -> str | None:
        """A Unix socket that leads to this port inside, or None if the network is the worker's."""
        return await self._gateway.expose(port, self.folder) if self._gateway else None

    async def spare(self, which: Literal["none", "servers", "all"]) -> None:
        """Choose which processes `sweep` leaves running. A server is one that listens."""
        await self.channel.ask("spare", which)

    async def mark(self) -> None:
        """Note the processes that run now, so that `sweep` spares them."""
        await self.channel.ask("mark")

    async def sweep(self) -> None:
        """End every process that has started since `mark`."""
        if await self.channel.ask("sweep"):
            raise InfrastructureError("some of the agent's processes could not be ended")

    async def reclaim(self) -> None:
        """From now on, have `write` move aside whatever the agent has left in its way."""
        await self.channel.ask("reclaim")

    @property
    def channel(self) -> InitChannel:
        if self._channel is None:
            raise InfrastructureError("the sandbox has not started")
        return self._channel

    def spawn(
        self, command: list[str], env: Mapping[str, str], cwd: str | None = None
    ) -> socket.socket:
        """Start the program that runs the init, and return the other end of its standard input."""
        with (self.folder / "log").open("wb") as log:
            streams = {"stdin": CHANNEL, "stdout": subprocess.DEVNULL, "stderr": log}
            self._launcher = Child(command, env=env, cwd=cwd, start_new_session=True, **streams)
        return self._launcher.channel.socket

    async def failure_to_start(self) -> InfrastructureError:
        if self._launcher is not None:
            await self._launcher.exited(2)
        log = (self.folder / "log").read_text(errors="replace").strip()[-2000:]
        return InfrastructureError(f"{self.name} could not start a sandbox: {log or 'no message'}")


def python_environment() -> dict[str, str]:
    """What Python itself may need in order to start, as on many clusters."""
    return {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}


def no_images(runtime: str, image: str) -> str:
    return (
        f"the task needs the image {image!r}, which the runtime {runtime!r} cannot run. "
        "Use the runtime 'docker' or 'apptainer'."
    )


def needs_image(runtime: str) -> str:
    return (
        f"the runtime {runtime!r} needs an image. Give the task or the agent "
        "sandbox=rp.Sandbox(image=...)."
    )


def find_program(runtime: str, names: Sequence[str], way_out: str) -> str:
    for name in names:
        if path := shutil.which(name):
            return path
    raise UsageError(
        f"the runtime {runtime!r} needs {' or '.join(names)}, which is not on the PATH of the "
        f"worker on {socket.gethostname()}. {way_out}"
    )


async def run_program(
    command: list[str], log: Path, env: Mapping[str, str] | None = None
) -> str | None:
    """Run a program on this machine. Returns None, or the end of its output if it failed."""
    with log.open("w+b") as file:
        child = Child(command, stdout=file, stderr=file, env=env)
        try:
            await child.exited()
        finally:
            if child.returncode is None:
                kill_tree(child.pid)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(1)
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2000))
        output = file.read().decode(errors="replace").strip()
    return (output or f"exit status {child.returncode}") if child.returncode else None


def _encoded(text: str) -> bytes:
    if b"\0" in (data := os.fsencode(text)):
        raise ValueError(f"{shorten(repr(text), 100)} holds a NUL character")
    return data


def _require_success(status: int, path: str) -> None:
    if status == errno.EXDEV:
        raise PermissionError(errno.EACCES, "It is outside the rollout's folder", path)
    if status == errno.EINVAL:
        raise OSError(status, "It is not a regular file", path)
    if status >= 126:  # The process that did it was killed, or could not start.
        raise OSError(errno.EAGAIN, "The sandbox is at one of its limits", path)
    if status:
        raise OSError(status, os.strerror(status), path)
