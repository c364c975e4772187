"""Getting a task's `rp.Folder` from its client, once for the node."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from rollpool_episode.api.folder import PART_BYTES, Folder
from rollpool_episode.errors import InfrastructureError
from rollpool_protocol.messages import wire
from rollpool_worker.runtimes.base import run_program
from rollpool_worker.runtimes.node_cache import cached
from rollpool_worker.runtimes.node_files import SandboxNode

Ask = Callable[[str, int, Callable[[wire.FolderPart], object]], None]
_ASK_AGAIN_S, _MOST_ASKS = 10.0, 12  # A request is lost with any connection on its way.


class Folders:
    """One rollout's way to the folders in the node's cache."""

    def __init__(self, node: SandboxNode, ask: Ask) -> None:
        self._node, self._ask = node, ask

    @contextlib.asynccontextmanager
    async def archive(self, folder: Folder) -> AsyncIterator[Path]:
        """The path of its tar archive."""
        key = folder.digest.replace("sha256:", "archive-")
        async with cached(self._node, key, partial(self._download, folder.digest)) as entry:
            yield entry / "tar"

    @contextlib.asynccontextmanager
    async def unpacked(self, folder: Folder) -> AsyncIterator[Path]:
        """The path of its files, which must not be changed."""

        async def unpack(into: Path) -> None:
            (into / "files").mkdir()
            async with self.archive(folder) as archive:
                command = ["tar", "-xof", str(archive), "-C", str(into / "files")]
                if failure := await run_program(command, into / "log"):
                    raise InfrastructureError(f"cannot unpack the task's folder: {failure}")

        async with cached(self._node, folder.digest.replace("sha256:", "files-"), unpack) as entry:
            yield entry / "files"

    async def _download(self, digest: str, into: Path) -> None:
        total, data = hashlib.sha256(), None
        try:
            with (into / "tar").open("wb") as file:
                while data is None or len(data) == PART_BYTES:
                    total.update(data := await self._part(digest, file.tell()))
                    await asyncio.to_thread(file.write, data)
        except OSError as error:
            raise InfrastructureError(f"cannot store the task's folder: {error}") from None
        if digest != f"sha256:{total.hexdigest()}":
            raise InfrastructureError("the files of an rp.Folder have changed during the run")

    async def _part(self, digest: str, offset: int) -> bytes:
        parts = asyncio.Queue[wire.FolderPart]()
        for _ in range(_MOST_ASKS):
            self._ask(digest, offset, parts.put_nowait)
            with contextlib.suppress(TimeoutError):
                part = await asyncio.wait_for(parts.get(), _ASK_AGAIN_S)
                if part.error:
                    raise InfrastructureError(f"cannot get the task's folder: {part.error}")
                return part.data
        raise InfrastructureError("the client does not send the task's folder")
