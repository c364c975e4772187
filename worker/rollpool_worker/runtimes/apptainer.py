"""The `apptainer` runtime: containers with no daemon, as HPC clusters have them."""

import asyncio
import hashlib
import os
import re
import socket
from pathlib import Path

import msgspec

from rollpool_episode.api.runtime import Sandbox
from rollpool_episode.errors import InfrastructureError
from rollpool_protocol.errors import UsageError
from rollpool_worker.runtimes import leftovers, portable_python
from rollpool_worker.runtimes.base import (
    ROOTS_CAPABILITIES,
    LocalRuntime,
    find_program,
    needs_image,
    run_program,
)
from rollpool_worker.runtimes.images import ImageConfig, turn_to_make
from rollpool_worker.runtimes.node_files import locked

_TRANSPORT = re.compile(r"[a-z-]+://|(docker-archive|docker-daemon|oci-archive|oci):")
_MOUNT = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec"]
_MOUNT += ['mount -t overlay -o "userxattr,$1" overlay "$2"; shift 2; exec "$@"', "sh"]
_ALWAYS_MOUNTED = "/dev", "/proc", "/sys", "/etc/resolv.conf"
_mounts_overlay: dict[int, bool] = {}  # By an image's device: whether `_MOUNT` works over it.


class Apptainer(LocalRuntime):
    name = "apptainer"
    isolated = has_snapshots = True
    writable = (".", "/tmp", "/var/tmp", "/root", "/home", "/dev/shm")

    def check(self, sandbox: Sandbox) -> None:
        self._program = find_program(
            self.name, ["apptainer"], "Install it, or load its module before the worker starts."
        )
        self.check_mounts(sandbox.mounts)

    async def provide(self, sandbox: Sandbox) -> None:
        """Fetch the image. It is kept unpacked, so a start needs neither FUSE nor unpacking."""
        if sandbox.image is None:
            raise UsageError(needs_image(self.name))
        self._python = await portable_python.provide(self.node)
        source = sandbox.image
        if source.startswith(f"{self.node.folder}/"):  # It was built, and is unpacked.
            self._image = Path(source)
            return
        if not (source.endswith(".sif") or _TRANSPORT.match(source)):
            source = f"docker://{source}"
        cache = Path(os.environ.get("ROLLPOOL_IMAGE_CACHE") or self.node.folder / "images")
        self._image = cache.absolute() / hashlib.sha256(source.encode()).hexdigest()[:32]
        if not self._image.exists():
            cache.mkdir(parents=True, exist_ok=True)
            # Other nodes may share the cache.
            async with turn_to_make(self.node, source), locked([self._image.with_suffix(".lock")]):
                if not self._image.exists():
                    await self._unpack(source)
        self.image = ImageConfig.beside(self._image)

    async def _unpack(self, source: str) -> None:
        scratch = self._image.with_suffix(".draft")
        await asyncio.to_thread(leftovers.remove_tree, scratch)  # A dead worker may have left it.
        scratch.mkdir()
        try:
            env = {"APPTAINER_CACHEDIR": str(scratch), "APPTAINER_DISABLE_CACHE": "false"}
            env["APPTAINER_TMPDIR"] = os.environ.get("APPTAINER_TMPDIR", str(scratch))
            command = [self._program, "--quiet", "build", "--sandbox", f"{scratch}/image", source]
            if failure := await run_program(command, self.folder / "log", {**os.environ, **env}):
                raise InfrastructureError(f"apptainer cannot get {source!r}: {failure}")
            _config_in(scratch / "cache/blob").save_beside(self._image)
            (scratch / "image").rename(self._image)
        finally:
            await asyncio.to_thread(leftovers.remove_tree, scratch)

    async def launch(self, name: str, sandbox: Sandbox) -> socket.socket:
        # None of the worker's variables: APPTAINER_BIND and its like would widen the sandbox.
        env = {"PATH": os.environ.get("PATH", os.defpath), "APPTAINER_CONFIGDIR": str(self.folder)}
        if (device := self._image.stat().st_dev) not in _mounts_overlay:
            trial = self._command(sandbox, self.folder / "trial", mounts_overlay=True)
            failure = await run_program([*trial[:-1], "-c", ""], self.folder / "log", env)
            _mounts_overlay.setdefault(device, not failure)
        command = self._command(sandbox, self.folder, _mounts_overlay[device])
        return self.spawn(command, env, str(self.folder))

    def _command(self, sandbox: Sandbox, folder: Path, mounts_overlay: bool) -> list[str]:
        """Under Apptainer's own kernel overlay, folders can be neither moved nor removed, which
        breaks dpkg. So we mount a sound one. Where we cannot, Apptainer uses FUSE, which is sound.
        """
        for part in "overlay/upper", "overlay/work", "scratch", "root":
            (folder / part).mkdir(parents=True)
        binds = [(str(self._python), portable_python.INSIDE), *self.program_mounts()]
        binds += [(path, path) for path in sandbox.mounts]
        if mounts_overlay:
            for source, inside in [*binds, *((path, path) for path in _ALWAYS_MOUNTED)]:
                (point := folder / "overlay/upper" / inside[1:]).parent.mkdir(
                    parents=True, exist_ok=True
                )
                point.mkdir(exist_ok=True) if os.path.isdir(source) else point.touch()
            lower = f"{self.snapshot}/overlay/upper:" * bool(self.snapshot) + str(self._image)
            layers = (
                f"lowerdir={lower},upperdir={folder}/overlay/upper,workdir={folder}/overlay/work"
            )
            before, root = [*_MOUNT, layers, f"{folder}/root"], ["--writable", f"{folder}/root"]
        else:
            frozen = [f"--overlay={self.snapshot}/overlay:ro"] if self.snapshot else []
            before, root = [], [*frozen, f"--overlay={folder}/overlay", str(self._image)]
        is_root = mounts_overlay or not os.geteuid()
        return [
            *(*before, self._program, "--quiet", "exec", "--userns", "--containall", "--no-init"),
            *("--no-eval", "--no-privs", "--no-mount=hostfs,bind-paths,cwd,home,tmp", "--cwd=/"),
            *([f"--add-caps={','.join(ROOTS_CAPABILITIES)}"] if is_root else []),
            *([] if self.shares_network(sandbox) else ["--net", "--network=none"]),
            *(f"--workdir={folder}/scratch", "--hostname=sandbox"),
            *(f"--bind={source}:{inside}:ro" for source, inside in binds),
            *(*root, *portable_python.COMMAND),
        ]

    async def freeze(self, into: Path) -> int:
        await self.halt()
        (self.folder / "overlay").rename(into / "overlay")
        return 0


def _config_in(layout: Path) -> ImageConfig:
    """The settings of the image in an OCI layout. Apptainer's own format drops most of them."""
    if not (layout / "index.json").exists():  # The source was in that format.
        return ImageConfig()

    def blob(entry: dict[str, str]) -> bytes:
        return (layout / "blobs" / entry["digest"].replace(":", "/")).read_bytes()

    found = msgspec.json.decode((layout / "index.json").read_bytes())
    while "manifests" in found:
        found = msgspec.json.decode(blob(found["manifests"][0]))
    config = msgspec.json.decode(blob(found["config"])).get("config")
    return msgspec.convert(config or {}, ImageConfig)
