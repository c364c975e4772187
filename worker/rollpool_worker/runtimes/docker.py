"""The `docker` runtime: a container for each rollout, through the Docker or Podman CLI."""

import asyncio
import os
import socket
from pathlib import Path

from rollpool_episode.api.runtime import Sandbox
from rollpool_episode.api.sandbox import is_wide_open
from rollpool_protocol.errors import UsageError
from rollpool_worker.runtimes import leftovers, portable_python
from rollpool_worker.runtimes.base import THREADS_PER_PROCESS, LocalRuntime, needs_image
from rollpool_worker.runtimes.engine import PROXIES, Engine

_SOCKET_FOLDER = "/.rollpool-link"
_INIT_BYTES = 32 << 20


class Docker(LocalRuntime):
    name = "docker"
    isolated = has_users = has_snapshots = True
    writable = (".", "/tmp", "/var/tmp", "/root", "/home", "/dev/shm")

    def check(self, sandbox: Sandbox) -> None:
        self._engine = Engine.find(self.node, self.name, ["docker", "podman"])
        self.check_mounts(sandbox.mounts)

    def shares_network(self, sandbox: Sandbox) -> bool:
        return False  # An open network is the engine's bridge, with a loopback of its own.

    async def provide(self, sandbox: Sandbox) -> None:
        if (image := sandbox.image) is None:
            raise UsageError(needs_image(self.name))
        self._python = await portable_python.provide(self.node)
        self.image = await self._engine.pull(image, self.folder / "log")

    async def launch(self, name: str, sandbox: Sandbox) -> socket.socket:
        self._container = container = f"rollpool-{self.folder.name}"
        image = (self.snapshot / "image").read_text() if self.snapshot else str(sandbox.image)
        (socket_folder := self.folder / "link").mkdir()
        socket_folder.chmod(0o755)
        mounts = {portable_python.INSIDE: self._python, _SOCKET_FOLDER: socket_folder}
        command = [
            *(*self._engine.cli, "run", "--rm", "--pull=never", f"--name={container}"),
            *(f"--label=rollpool.worker={self.node.worker}", f"--label=rollpool.rollout={name}"),
            # The init is root, and starts commands as the image's user. Under SELinux, a
            # labelled container could use neither the worker's socket nor its pipes.
            *(
                "--user=0:0",
                "--security-opt=label=disable",
                "--cap-add=NET_RAW",
                "--cap-drop=MKNOD",
            ),
            *("--no-healthcheck", "--log-driver=none", "--stop-timeout=0", "--hostname=sandbox"),
            *([] if is_wide_open(sandbox) else ["--network=none"]),
            # Docker fills these from its config file, password and all, unless they are named.
            *(f"--env={proxy}" for proxy in PROXIES),
            *_resources(sandbox, self._engine.controllers),
            *(f"--volume={source}:{inside}:ro" for inside, source in mounts.items()),
            *(f"--volume={source}:{inside}:ro" for source, inside in self.program_mounts()),
            *(f"--volume={path}:{path}:ro" for path in sandbox.mounts),
            *(f"--entrypoint={portable_python.COMMAND[0]}", image, *portable_python.COMMAND[1:]),
            f"{_SOCKET_FOLDER}/socket",
        ]
        undo = [self._engine.program, "rm", "--force", "--volumes", container]
        leftovers.note_undo(self.folder, undo)
        # Podman would hand the proxy's variables, password and all, to the container.
        env = {key: value for key, value in os.environ.items() if key.lower()[-6:] != "_proxy"}
        with socket.socket(socket.AF_UNIX) as listener:
            place = os.open(socket_folder, os.O_RDONLY)
            try:
                listener.bind(f"/proc/self/fd/{place}/socket")  # The real path may be too long.
            finally:
                os.close(place)
            (socket_folder / "socket").chmod(0o666)
            listener.listen(1)
            listener.setblocking(False)
            self.spawn(command, env).close()
            return await self._accept(listener)

    async def freeze(self, into: Path) -> int:
        if not (into / "image").exists():
            (into / "image").write_text(f"localhost/rollpool-snapshot:{into.name}")
        image, engine = (into / "image").read_text(), self._engine
        leftovers.note_undo(into, [engine.program, "rmi", image])
        commit = "commit", "--pause=false", self._container, image  # Only the init still runs.
        await engine.do("keep the prepared files", self.folder / "log", *commit)
        size = "container", "inspect", "--size", "--format={{.SizeRw}}", self._container
        return int(await engine.query(*size) or 0)

    async def has_lost(self, snapshot: Path) -> bool:
        return await self._engine.inspect((snapshot / "image").read_text()) is None

    async def _accept(self, listener: socket.socket) -> socket.socket:
        assert self._launcher is not None
        while True:
            try:
                return listener.accept()[0]
            except BlockingIOError:
                if self._launcher.poll() is not None:
                    raise await self.failure_to_start() from None
                await asyncio.sleep(0.02)


def _resources(sandbox: Sandbox, controllers: list[str]) -> list[str]:
    """Flags for the kernel's limits. The init enforces lower ones, and can say why it kills."""
    flags = [f"--cpus={sandbox.cpus:.3f}"] if sandbox.cpus and "cpu" in controllers else []
    if sandbox.memory_bytes and "memory" in controllers:
        flags += [f"--{f}={sandbox.memory_bytes + _INIT_BYTES}" for f in ("memory", "memory-swap")]
    if sandbox.processes and "pids" in controllers:
        flags.append(f"--pids-limit={sandbox.processes * THREADS_PER_PROCESS}")
    return flags
