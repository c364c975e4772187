"""What the workers of a node share to run sandboxes, through files in the node's folder."""

import asyncio
import contextlib
import fcntl
import itertools
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rollpool_worker.runtimes.budget import NodeBudget
from rollpool_worker.runtimes.leftovers import SANDBOXES

if TYPE_CHECKING:
    from rollpool_worker.runtimes.engine import Engine

_STARTS_PER_CPU = 2
_RECHECK_S = 0.02


class SandboxNode:
    """One worker's handle on its node's sandbox folders, budget and turns to start."""

    def __init__(self, node_folder: Path, worker: str) -> None:
        self.folder, self.worker = node_folder, worker
        self.budget = NodeBudget(node_folder, worker)
        self.engines: dict[str, Engine] = {}  # By their programs.
        self._numbers = itertools.count()
        slots = _STARTS_PER_CPU * self.budget.whole.millicpus // 1000
        self._slots = [node_folder / f"start-{slot}.lock" for slot in range(slots)]
        self._starting = asyncio.Semaphore(slots)

    def new_folder_name(self) -> Path:
        return self.folder / SANDBOXES / f"{self.worker}.{next(self._numbers)}"

    @contextlib.asynccontextmanager
    async def turn_to_start(self) -> AsyncIterator[None]:
        """Few sandboxes start at once on a node, or a thousand would all start slowly."""
        async with self._starting, locked(self._slots):
            yield


@contextlib.asynccontextmanager
async def locked(paths: Sequence[Path]) -> AsyncIterator[None]:
    """Lock any one of these files. The lock is freed even if its holder is killed."""
    while True:
        for path in paths:
            with path.open("a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield
                return
        await asyncio.sleep(_RECHECK_S)
