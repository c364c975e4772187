"""The `modal` and `daytona` runtimes: the init runs at the provider, behind a relay."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import importlib.util
import itertools
import logging
import math
import os
import random
import re
import secrets
import shlex
import socket
import sys
import tarfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from rollpool_episode.api.runtime import Sandbox
from rollpool_episode.api.sandbox import is_wide_open
from rollpool_episode.errors import InfrastructureError, describe
from rollpool_episode.secrets import Secrets
from rollpool_protocol import log
from rollpool_protocol.errors import UsageError
from rollpool_worker.runtimes import leftovers
from rollpool_worker.runtimes.base import LocalRuntime, needs_image
from rollpool_worker.runtimes.hosted import providers, relay
from rollpool_worker.runtimes.hosted.link import Link, LinkGateway
from rollpool_worker.runtimes.node_files import SandboxNode, locked
from rollpool_worker.runtimes.portable_python import COMMAND, INSIDE, provide

_RELAY, _ARCHIVE = [*COMMAND[:-1], f"{INSIDE}/relay.py"], f"{INSIDE}.tgz"
_STARTS_AT_ONCE, _TRIES = 32, 5
_PATIENCE_S, _COMMAND_S = 3600, 120
_INLINE_BYTES = 40_000  # Modal takes commands of up to 64 KiB.
_OVERHEAD_MIB = 128  # For the init and the relay, beside the sandbox's own limits.
# Harbor logs the provider's errors as they come, and those may echo a key.
logging.getLogger("harbor").addHandler(logging.NullHandler())
logging.getLogger("harbor").propagate = False


class Hosted(LocalRuntime):
    isolated, has_users, is_on_node = True, True, False
    writable = (".", "/tmp")
    _environment: Any = None  # Harbor's.
    _relaying: asyncio.Task[None] | None = None

    def check(self, sandbox: Sandbox) -> None:
        if not (importlib.util.find_spec("harbor") and importlib.util.find_spec(self.name)):
            raise UsageError(
                f"the runtime {self.name!r} needs Python 3.12 or later on the workers, with "
                "`pip install 'rollpool[hosted]'`."
            )
        self.check_mounts(sandbox.mounts)

    def shares_network(self, sandbox: Sandbox) -> bool:
        return False

    def new_gateway(self) -> LinkGateway:
        return LinkGateway(self.channel, self._link)

    async def rent(self, name: str, sandbox: Sandbox) -> None:
        if sandbox.image is None:
            raise UsageError(needs_image(self.name))
        files = {INSIDE: str(await provide(self.node)), _RELAY[-1]: relay.__file__}
        files |= {inside: path for path, inside in self.program_mounts()}
        archive = await _pack(self.node, files | {path: path for path in sandbox.mounts})
        label, turn = _account(self.node, self.name)
        labels = {providers.WORKER_LABEL: label, providers.ROLLOUT_LABEL: name}

        async def create() -> None:
            if self._environment is not None:
                await self._environment.stop(delete=True)
            self._environment = await asyncio.to_thread(self._describe, labels, sandbox)
            await self._environment.start(force_build=False)

        async with turn:  # Held through a rate limit, so that other starts queue behind it.
            await self._request(create, tries=1)
        await self._request(lambda: self._environment.upload_file(archive, _ARCHIVE))
        await self._execute(["tar", "-xozf", _ARCHIVE, "-C", "/"])
        await self._execute([*_RELAY, "serve", *COMMAND])

    async def launch(self, name: str, sandbox: Sandbox) -> socket.socket:
        ours, theirs = socket.socketpair()
        (self.folder / "log").touch()
        self._link = Link(ours, self.folder)
        self._relaying = asyncio.create_task(self._relay(self._link))
        await asyncio.sleep(0)  # Once it has begun, it closes the link however it ends.
        return theirs

    async def stop(self) -> None:
        try:
            if self._relaying is not None:
                self._relaying.cancel()
                await asyncio.wait([self._relaying])
            if self._environment is not None:
                await self._request(lambda: self._environment.stop(delete=True))
        finally:
            await super().stop()

    def _describe(self, labels: dict[str, str], sandbox: Sandbox) -> Any:
        """Harbor's environment, not yet started. Importing Harbor takes seconds."""
        from harbor.environments.factory import EnvironmentFactory
        from harbor.models.environment_type import EnvironmentType
        from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
        from harbor.models.trial.paths import TrialPaths

        kind, provider = EnvironmentType(self.name), providers.PROVIDERS[self.name]
        try:
            EnvironmentFactory.run_preflight(kind)
        except SystemExit as refusal:
            raise UsageError(str(refusal)) from None
        unit = 1024 if provider.whole_units else 1
        memory, disk = (
            size and math.ceil((size / 2**20 + _OVERHEAD_MIB) / unit) * unit
            for size in (sandbox.memory_bytes, sandbox.disk_bytes)
        )
        cpus = math.ceil(sandbox.cpus) if sandbox.cpus and provider.whole_units else sandbox.cpus
        is_open = is_wide_open(sandbox)
        return EnvironmentFactory.create_environment(
            kind,
            self.folder / "environment",
            "rollpool",
            f"rollpool-{secrets.token_hex(12)}",
            TrialPaths(self.folder),
            EnvironmentConfig(
                docker_image=sandbox.image, cpus=cpus, memory_mb=memory, storage_mb=disk
            ),
            network_policy=NetworkPolicy(network_mode="public" if is_open else "no-network"),
            labels=labels,
            **provider.options,
        )

    async def _request(self, send: Callable[[], Awaitable[Any]], tries: int = _TRIES) -> Any:
        """Ask the provider for something. A rate limit is waited out, and uses up no try."""
        why = "it did not answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                for failures in itertools.count():
                    try:
                        return await send()
                    except UsageError:
                        raise
                    except Exception as error:
                        why = _redacted(describe(error))
                        if not providers.PROVIDERS[self.name].is_rate_limit(error):
                            tries -= 1
                    if not tries:
                        break
                    await asyncio.sleep(2 ** min(failures, 6) * random.uniform(0.25, 0.5))
        raise InfrastructureError(f"a request to {self.name} failed: {why}")

    async def _execute(self, command: list[str]) -> str:
        line = shlex.join(command)
        done = await self._request(
            lambda: asyncio.wait_for(self._environment.exec(line), _COMMAND_S)
        )
        if done.return_code:
            output = _redacted(f"{done.stdout or ''}{done.stderr or ''}"[-2000:])
            raise InfrastructureError(f"{command[0]} failed in the {self.name} sandbox: {output}")
        return str(done.stdout)

    async def _relay(self, link: Link) -> None:
        loop = asyncio.get_running_loop()

        async def put(position: int = 0) -> None:
            while await link.has_frames.wait():
                await asyncio.sleep(0.005)  # A command's request and its input then go together.
                link.has_frames.clear()
                data, link.outbox = link.outbox, bytearray()
                if is_long := len(data) > _INLINE_BYTES:
                    (file := self.folder / "upload").write_bytes(data)
                    upload = self._environment.upload_file
                    await self._request(functools.partial(upload, file, relay.UPLOAD))
                text = relay.UPLOAD if is_long else base64.b64encode(data).decode()
                await self._execute([*_RELAY, "put", str(position), text])
                position += len(data)

        async def get(position: int = 0) -> None:
            while True:
                output = await self._execute([*_RELAY, "get", str(position), ""])
                text = output.rpartition("<")[2].rpartition(">")[0]  # A shell's profile may print.
                link.receive(data := base64.b64decode(text))
                position += len(data)

        loop.add_reader(link.poll.fileno(), link.step, 0)
        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(put())
                both.create_task(get())
        except* Exception as errors:
            (self.folder / "log").write_text(why := describe(errors.exceptions[0]))
            log.warning("a hosted sandbox is lost", reason=why)
        finally:
            loop.remove_reader(link.poll.fileno())
            link.close()


class Modal(Hosted):
    name = "modal"


class Daytona(Hosted):
    name = "daytona"


@functools.cache
def _account(node: SandboxNode, provider: str) -> tuple[str, asyncio.Semaphore]:
    """This worker's label and its turns to start. The node removes by label once it has ended."""
    label = f"{node.worker}-{secrets.token_hex(4)}"
    (folder := node.new_folder_name()).mkdir(parents=True)
    leftovers.note_undo(folder, [sys.executable, "-P", providers.__file__, provider, label])
    return label, asyncio.Semaphore(_STARTS_AT_ONCE)


async def _pack(node: SandboxNode, files: dict[str, str]) -> Path:
    """An archive of these files, by their paths inside. A node makes it anew when they change."""

    def state() -> bytes:
        paths = [path for top in map(Path, files.values()) for path in (top, *top.rglob("*"))]
        return repr(sorted((str(path), path.lstat().st_mtime_ns) for path in paths)).encode()

    def pack(draft: Path) -> None:
        with tarfile.open(draft, "w:gz", compresslevel=3) as tar:
            for inside, source in files.items():
                tar.add(os.path.realpath(source), inside)
        draft.rename(archive)

    archive = node.folder / f"{hashlib.sha256(await asyncio.to_thread(state)).hexdigest()}.tgz"
    async with locked([archive.with_suffix(".lock")]):
        if not archive.exists():
            await asyncio.to_thread(pack, node.new_folder_name())
    return archive


def _redacted(text: str) -> str:
    """Without credentials. Modal's may come from its own file, so they go by their form."""
    keys = {name: key for name, key in os.environ.items() if name.startswith(("MODAL", "DAYTONA"))}
    return re.sub(r"\ba[ks]-\w{8,}", "[secret]", Secrets(keys).redact(text))
