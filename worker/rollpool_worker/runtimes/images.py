"""An image's own settings, and making an image once for all the workers of a node."""

import contextlib
import hashlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from rollpool_episode.errors import InfrastructureError
from rollpool_worker.runtimes.node_files import SandboxNode, locked

_PAUSE_S = 30  # After a failure, before the next try.


class ImageConfig(msgspec.Struct, frozen=True, rename="pascal"):
    """The settings that an image carries, under their names in the OCI image format."""

    env: list[str] | None = None
    working_dir: str | None = None
    user: str | None = None
    entrypoint: list[str] | None = None
    id: str | None = None  # The engine's, which changes when a name is given to another image.

    @property
    def variables(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self.env or ())

    @classmethod
    def beside(cls, root: Path) -> "ImageConfig":
        """The settings of an image that was unpacked in `root`, which holds only its files."""
        file = root.with_suffix(".json")
        return msgspec.json.decode(file.read_bytes(), type=cls) if file.exists() else cls()

    def save_beside(self, root: Path) -> None:
        root.with_suffix(".json").write_bytes(msgspec.json.encode(self))


@contextlib.asynccontextmanager
async def turn_to_make(node: SandboxNode, image: str) -> AsyncIterator[None]:
    """Let one rollout of the node fetch or build an image. Those behind it share its failure."""
    lock = node.folder / f"{hashlib.sha256(image.encode()).hexdigest()}.lock"
    failure = lock.with_suffix(".failed")
    async with locked([lock]):
        if failure.exists() and time.time() < failure.stat().st_mtime + _PAUSE_S:
            raise InfrastructureError(failure.read_text())
        try:
            yield
        except InfrastructureError as error:
            failure.write_text(str(error))
            raise
