"""Building the image of a sandbox's Dockerfile, once for its content on a node."""

import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from rollpool_episode.api.folder import Folder
from rollpool_episode.errors import InfrastructureError
from rollpool_protocol.errors import UsageError
from rollpool_worker.runtimes import leftovers
from rollpool_worker.runtimes.base import LocalRuntime, run_program
from rollpool_worker.runtimes.engine import PROXIES, SHORT_NAME, Engine
from rollpool_worker.runtimes.images import ImageConfig, turn_to_make
from rollpool_worker.runtimes.node_cache import EVICT, cached

_FROM = re.compile(r"(?im)^\s*FROM\s+(?:--\S+\s+)*(\S+)(?:\s+AS\s+(\S+))?")
# Podman and Buildah would read these from the worker's own files, as in `FROM dir:/path`.
_LOCAL_TRANSPORTS = "dir docker-archive docker-daemon oci oci-archive ostree sif tarball"
_POLICIES = "~/.config/containers/policy.json", "/etc/containers/policy.json"


def builder(runtime: LocalRuntime) -> Engine:
    """The program that builds for this runtime. Raises UsageError if there is none."""
    names = ["docker", "podman", *(["buildah"] if runtime.name != "docker" else [])]
    return Engine.find(runtime.node, runtime.name, names)


@contextlib.asynccontextmanager
async def built(runtime: LocalRuntime, context: Folder) -> AsyncIterator[str]:
    """The image, in the form that the runtime takes: a name for `docker`, or else a root folder."""
    engine, log = builder(runtime), runtime.folder / "log"
    digest = context.digest.removeprefix("sha256:")[:32]
    tag = f"localhost/rollpool-build:{digest}"

    async def build() -> ImageConfig:
        if (config := await engine.inspect(tag)) is not None:  # As an earlier run may have left it.
            return config
        async with runtime.folders.unpacked(context) as files, turn_to_make(runtime.node, tag):
            if await engine.inspect(tag) is None:
                await _build(engine, files, tag, runtime.folder)
        return await engine.inspect(tag) or ImageConfig()

    async def make(into: Path) -> int:
        config = await build()
        (into / EVICT).write_text(json.dumps([engine.program, "rmi", tag]))
        if runtime.name != "docker":
            await _unpack(engine, tag, into, log)
            config.save_beside(into / "root")
        return await engine.size_of(tag)

    async with cached(runtime.node, f"image-{runtime.name}-{digest}", make) as entry:
        if runtime.name == "docker":
            await build()  # It may have been pruned.
            yield tag
        else:
            runtime.image = ImageConfig.beside(entry / "root")
            yield str(entry / "root")


async def _build(engine: Engine, files: Path, tag: str, scratch: Path) -> None:
    if not (dockerfile := files / "Dockerfile").is_file():
        raise UsageError("the folder in the sandbox's `build` has no Dockerfile.")
    options = ["--force-rm", "--label=rollpool.build=1", f"--tag={tag}", f"--file={dockerfile}"]
    for name in PROXIES:  # The steps are given these, and could keep a password in the image.
        if "@" in (value := os.environ.get(name, "")) or engine.kind == "docker":
            options.append(f"--build-arg={name}={'' if '@' in value else value}")
    if engine.kind != "docker":
        (policy := scratch / "policy.json").write_text(_without_local_transports())
        options += ["--layers", "--format=docker", f"--signature-policy={policy}"]
        for base in _short_names(dockerfile.read_text(errors="replace")):
            with contextlib.suppress(InfrastructureError):  # The build may know it by an alias.
                await engine.pull(base, scratch / "log")
    await engine.do("build the task's Dockerfile", scratch / "log", "build", *options, str(files))


def _short_names(dockerfile: str) -> Iterator[str]:
    """The base images that Docker would take from its hub, and Podman might refuse."""
    stages = {"scratch"}
    for base, stage in _FROM.findall(dockerfile):
        if base.lower() not in stages and SHORT_NAME.fullmatch(base):
            yield base
        stages.add(stage.lower())


def _without_local_transports() -> str:
    """The machine's own policy for images, made stricter."""
    found = [path for path in map(os.path.expanduser, _POLICIES) if os.path.exists(path)]
    if not found:
        raise UsageError(f"building with Podman or Buildah needs {_POLICIES[1]}.")
    policy = json.loads(Path(found[0]).read_text())
    refused = {name: {"": [{"type": "reject"}]} for name in _LOCAL_TRANSPORTS.split()}
    return json.dumps(policy | {"transports": policy.get("transports", {}) | refused})


async def _unpack(engine: Engine, tag: str, into: Path, log: Path) -> None:
    archive, root, what = into / "root.tar", into / "root", "unpack the task's image"
    root.mkdir()
    if engine.kind == "buildah":
        (file := into / "Dockerfile").write_text(f"FROM {tag}\n")
        options = "--layers", "--force-rm", f"--file={file}", f"--output=type=tar,dest={archive}"
        await engine.do(what, log, "build", *options, str(root))
    else:
        name = f"rollpool-{into.name}"
        leftovers.note_undo(into, [engine.program, *(remove := ["rm", "--volumes", name])])
        await engine.do(what, log, "create", f"--name={name}", "--entrypoint=none", tag)
        await engine.do(what, log, "export", f"--output={archive}", name)
        await engine.do(what, log, *remove)
        leftovers.drop_undo(into)
    command = ["tar", "-xpof", str(archive), "-C", str(root), "--anchored", "--exclude=dev/*"]
    if failure := await run_program(command, log):
        raise InfrastructureError(f"cannot {what}: {failure}")
    archive.unlink()
