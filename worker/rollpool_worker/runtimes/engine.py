"""The command line of Docker, Podman or Buildah, as far as images go."""

import asyncio
import json
import os
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from rollpool_episode.errors import InfrastructureError
from rollpool_worker.process.child import worker_owned
from rollpool_worker.process.reaping import without_worker_pid
from rollpool_worker.runtimes.base import find_program, run_program
from rollpool_worker.runtimes.images import ImageConfig, turn_to_make
from rollpool_worker.runtimes.node_files import SandboxNode

PROXIES = [f"{kind}_proxy" for kind in ("http", "https", "ftp", "all", "no")]
PROXIES += [name.upper() for name in PROXIES]
SHORT_NAME = re.compile(r"(?!localhost/)[\w-]+(/[\w./-]+)?(:[\w.-]+)?(@sha256:\w+)?")
_QUERY_S = 120


class Engine:
    """One such program, for one worker. `log` arguments name a file for its output."""

    def __init__(self, node: SandboxNode, program: str) -> None:
        self.node, self.program = node, program
        # Podman starts helpers that other workers' containers need, so they must outlive this one.
        self.cli = without_worker_pid([program])
        self.kind = ""  # What it is, since `docker` is often Podman under another name.
        self.controllers = ["cpu", "memory", "pids"]
        self._seen: dict[str, tuple[float, asyncio.Future[ImageConfig | None]]] = {}

    @classmethod
    def find(cls, node: SandboxNode, runtime: str, names: Sequence[str]) -> "Engine":
        chosen = os.environ.get("ROLLPOOL_DOCKER")
        advice = "Install Docker or Podman, or name the program in ROLLPOOL_DOCKER."
        program = find_program(runtime, [chosen] if chosen else names, advice)
        return node.engines.setdefault(program, cls(node, program))

    async def identify(self) -> None:
        if not self.kind:
            kind = (await self.query("--version")).lower().partition(" ")[0]
            if kind == "podman":  # Without root, it fails on a limit that it was not delegated.
                found = await self.query("info", "--format={{json .Host.CgroupControllers}}")
                self.controllers = json.loads(found or "null") or []
            self.kind = kind if kind in ("podman", "buildah") else "docker"

    async def inspect(self, image: str) -> ImageConfig | None:
        """An image's settings, or None if it is not here. It may have been pruned at any time."""
        asked_at = time.monotonic()
        while (seen := self._seen.get(image)) and seen[0] < asked_at and not seen[1].done():
            await asyncio.wait([seen[1]])
        if not seen or seen[0] < asked_at:  # All who have waited share the next look.
            seen = self._seen[image] = time.monotonic(), asyncio.ensure_future(self._look(image))
        return await asyncio.shield(seen[1])

    async def pull(self, image: str, log: Path) -> ImageConfig:
        """Have the image here, and return its settings."""
        if (config := await self.inspect(image)) is not None:
            return config
        async with turn_to_make(self.node, image):
            if await self.inspect(image) is None:
                # Podman will not guess that a short name is one of Docker Hub's.
                source = f"docker.io/{image}" if SHORT_NAME.fullmatch(image) else image
                await self.do(f"get {image!r}", log, "pull", source)
        return await self.inspect(image) or ImageConfig()

    async def size_of(self, image: str) -> int:
        """Its bytes, with those of the layers that it shares. Buildah does not say."""
        text = (await self.query("inspect", "--type=image", "--format={{.Size}}", image)).strip()
        return int(text) if text.isdecimal() else 0

    async def do(self, what: str, log: Path, *arguments: str) -> None:
        if failure := await run_program([*self.cli, *arguments], log, os.environ):
            raise InfrastructureError(f"{self.kind} cannot {what}: {failure}")

    async def _look(self, image: str) -> ImageConfig | None:
        await self.identify()
        if not (text := await self.query("inspect", "--type=image", image)):
            return None
        found: Any = json.loads(text)
        config = found["OCIv1"]["config"] if self.kind == "buildah" else found[0].get("Config")
        id = found.get("FromImageID") if self.kind == "buildah" else found[0].get("Id")
        return msgspec.convert((config or {}) | {"Id": id}, ImageConfig)

    async def query(self, *arguments: str) -> str:
        """What the program prints, or "" if it fails."""

        @worker_owned()
        def ask() -> str:
            command = [*self.cli, *arguments]
            done = subprocess.run(command, input=b"", capture_output=True, timeout=_QUERY_S)
            return "" if done.returncode else done.stdout.decode(errors="replace")

        return await asyncio.to_thread(ask)
