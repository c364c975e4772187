"""The `bubblewrap` runtime: this machine's programs, with private files, processes and network."""

import functools
import glob
import importlib.util
import os
import re
import socket
import subprocess
import sys
from itertools import filterfalse
from pathlib import Path

from rollpool_episode.api.runtime import Sandbox
from rollpool_protocol.errors import UsageError
from rollpool_worker.process.child import worker_owned
from rollpool_worker.runtimes import hidden_files, portable_python
from rollpool_worker.runtimes.base import (
    INIT_SCRIPT,
    PYTHON_FLAGS,
    ROOTS_CAPABILITIES,
    THREADS_PER_PROCESS,
    LocalRuntime,
    find_program,
    no_images,
    python_environment,
    run_program,
)

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"]
# Only what programs need to run. The rest of /etc may hold secrets.
_ETC = [
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "hosts", "resolv.conf"),
    *("localtime", "os-release", "protocols", "services", "mime.types", "terminfo", "fonts"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "java*", "python3*", "perl"),
]
_OUR_PACKAGES = ["rollpool", "rollpool_episode", "rollpool_protocol", "rollpool_worker"]
_ISOLATION = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL"]
_OTHER_RUNTIMES = (
    "Or name another with --runtime or Agent(runtime=...): 'docker', 'apptainer', or "
    "'subprocess', which is no sandbox."
)
_overlays: dict[int, bool] = {}  # By the device of a layer: whether it can lie under an overlay.


class Bubblewrap(LocalRuntime):
    name = "bubblewrap"
    isolated = has_snapshots = True
    writable: tuple[str, ...] = ("/", "/dev/shm")
    hidden_packages: frozenset[str] = frozenset()

    def hide(self, packages: frozenset[str]) -> None:
        self.hidden_packages = packages

    def check(self, sandbox: Sandbox) -> None:
        if (root := sandbox.image) is not None:
            if not root.startswith("/"):
                way_out = " Or unpack it, and give that folder's absolute path as the image."
                raise UsageError(no_images(self.name, root) + way_out)
            if not any(os.path.lexists(f"{root}/{place}/sh") for place in ("bin", "usr/bin")):
                raise UsageError(f"{root} is no root folder on {socket.gethostname()}: no bin/sh")
            self.check_mounts([root])
        if sandbox.image or sandbox.build:
            self.writable = (".", "/tmp", "/var/tmp", "/root", "/home", "/dev/shm")
        self._program = find_bubblewrap()
        self.check_mounts([*_shown_paths(), *sandbox.mounts])

    async def provide(self, sandbox: Sandbox) -> None:
        if sandbox.image is not None:
            self._python = await portable_python.provide(self.node)

    async def freeze(self, into: Path) -> int:
        await self.halt()
        part = "upper" if (self.folder / "upper").exists() else "root"
        (self.folder / part).rename(into / part)
        for link in filter(os.path.islink, () if self._has_image else _SYSTEM):
            Path(f"{into / part}{link}").unlink(missing_ok=True)  # `bwrap` makes them again.
        return 0

    def environment(self, sandbox: Sandbox) -> dict[str, str]:
        if sandbox.image is not None:
            return super().environment(sandbox)
        shown = [*_SYSTEM, *_shown_paths(), *sandbox.mounts]
        path = [os.path.dirname(sys.executable), *os.get_exec_path(), "/usr/bin", "/bin"]
        visible = [entry for entry in path if any(map(Path(entry).is_relative_to, shown))]
        return super().environment(sandbox) | {
            "PATH": os.pathsep.join(dict.fromkeys(visible)),
            "HOME": "/home/agent",
            "TMPDIR": "/tmp",
        }

    def limits(self, sandbox: Sandbox) -> dict[str, int]:
        limits = super().limits(sandbox)
        # The kernel counts threads, and only from 5.14 on does it count this sandbox's alone.
        kernel = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
        if sandbox.processes and kernel >= [5, 14]:
            limits["threads"] = sandbox.processes * THREADS_PER_PROCESS
        return limits

    async def launch(self, name: str, sandbox: Sandbox) -> socket.socket:
        (shm := self.folder / "shm").mkdir()
        self._has_image = sandbox.image is not None
        root = await self._root(sandbox.image)
        rest, init = self._in_image(sandbox.image) if sandbox.image else self._on_host()
        shown = [] if sandbox.image else [*filterfalse(os.path.islink, _SYSTEM), *_shown_paths()]
        command = [
            *(self._program, *_ISOLATION),
            *(["--share-net"] if self.shares_network(sandbox) else []),
            *("--die-with-parent", "--as-pid-1", "--hostname", "sandbox"),
            *(*root, "--proc", "/proc", "--dev", "/dev"),
            *("--bind", str(shm), "/dev/shm", "--remount-ro", "/dev"),
            *rest,
            *(word for pair in self.program_mounts() for word in ("--ro-bind", *pair)),
            *hidden_files.bubblewrap_mounts(self.hidden_packages, shown, sandbox.mounts),
            *init,
        ]
        return self.spawn(command, {} if sandbox.image else python_environment())

    async def _root(self, image: str | None) -> list[str]:
        """The arguments for a root that is private, and starts as the snapshot or the image."""
        own, layers = self.folder / "root", [image] if image else []
        if self.snapshot is not None and (self.snapshot / "upper").exists():
            return _overlay([*layers, str(self.snapshot / "upper")], self.folder, "/")
        if self.snapshot is not None:
            layers = [str(self.snapshot / "root")]
        if not layers:
            for folder in (own / "workspace", own / "tmp", own / "home/agent"):
                folder.mkdir(parents=True)
        elif await self._can_overlay(layers[0]):
            return _overlay(layers, self.folder, "/")
        else:
            await self.copy(layers[0], own)
        return ["--bind", str(own), "/"]

    async def _can_overlay(self, layer: str) -> bool:
        """It takes a recent bwrap and kernel, and a TMPDIR that is not an overlay itself."""
        if (device := os.stat(layer).st_dev) not in _overlays:
            (trial := self.folder / "trial").mkdir()
            command = [self._program, "--unshare-user", "--ro-bind", "/", "/"]
            command += [*_overlay([layer], trial, str(trial)), "true"]
            _overlays[device] = not await run_program(command, self.folder / "log")
        return _overlays[device]

    def _on_host(self) -> tuple[list[str], list[str]]:
        """The arguments for what is shown in the root, and for the init."""
        init = ["--ro-bind", INIT_SCRIPT, "/.rollpool/sandbox_init.py", "--chdir", "/workspace"]
        init += [os.path.realpath(sys.executable), *PYTHON_FLAGS, "/.rollpool/sandbox_init.py"]
        return _system_arguments(), init

    def _in_image(self, image: str) -> tuple[list[str], list[str]]:
        rest = ["--uid", "0", "--gid", "0", "--dir", "/tmp"]
        rest += [word for name in ROOTS_CAPABILITIES for word in ("--cap-add", name)]
        for path in "/etc/hosts", "/etc/resolv.conf":  # Images leave these to the container engine.
            rest += [] if os.path.islink(image + path) else ["--ro-bind-try", path, path]
        init = [
            "--ro-bind",
            str(self._python),
            portable_python.INSIDE,
            "--chdir",
            "/",
            *portable_python.COMMAND,
        ]
        return rest, init


def confining(paths: list[str]) -> list[str]:
    """The start of a command that sees only the system and these paths, and has no network."""
    command = [find_bubblewrap(), *_ISOLATION, "--die-with-parent", "--new-session"]
    command += ["--dev", "/dev", "--tmpfs", "/tmp", *_system_arguments()]
    command += [word for path in paths for word in ("--ro-bind-try", path, path)]
    return [*command, "--remount-ro", "/", "--remount-ro", "/dev", "--chdir", "/tmp"]


def find_bubblewrap() -> str:
    """The path of a `bwrap` that works on this machine. Raises UsageError."""
    advice = f"Install it, as with `apt-get install bubblewrap` on Linux. {_OTHER_RUNTIMES}"
    _try_out(program := find_program(Bubblewrap.name, ["bwrap"], advice))
    return program


@functools.cache
@worker_owned()
def _try_out(program: str) -> None:
    """Many containers, and some distributions, forbid the namespaces that it needs."""
    command = [program, *_ISOLATION, "--ro-bind", "/", "/", "--proc", "/proc", "/bin/sh", "-c", ":"]
    tried = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    if tried.returncode:
        raise UsageError(
            f"the runtime 'bubblewrap' cannot work on {socket.gethostname()}: "
            f"{tried.stderr.strip()[-500:]}. Allow user namespaces there. {_OTHER_RUNTIMES}"
        )


def _overlay(layers: list[str], folder: Path, target: str) -> list[str]:
    for part in "upper", "work":
        (folder / part).mkdir()
    sources = [word for layer in layers for word in ("--overlay-src", layer)]
    return [*sources, "--overlay", f"{folder}/upper", f"{folder}/work", target]


@functools.cache
def _shown_paths() -> list[str]:
    """The folders of the worker's Python, which are mounted so that it works inside."""
    paths = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
    paths.update(p for p in sys.path if p.endswith("-packages") and os.path.isdir(p))
    for package in _OUR_PACKAGES:  # An editable install keeps them elsewhere.
        if spec := importlib.util.find_spec(package):
            paths.update(spec.submodule_search_locations or ())
    shown: list[str] = []
    for path in sorted(paths - {"/"}):
        if not any(map(Path(path).is_relative_to, [*_SYSTEM, *shown])):
            shown.append(path)
    return shown


@functools.cache
def _system_arguments() -> list[str]:
    arguments: list[str] = []
    for path in _SYSTEM:
        is_link = os.path.islink(path)
        arguments += ["--symlink", os.readlink(path)] if is_link else ["--ro-bind-try", path]
        arguments.append(path)
    etc = [path for pattern in _ETC for path in glob.glob(f"/etc/{pattern}")]
    for path in [*etc, *_shown_paths()]:
        arguments += ["--ro-bind-try", path, path]
    return arguments
