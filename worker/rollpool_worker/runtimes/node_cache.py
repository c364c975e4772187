"""What a node makes once and keeps for all its workers: snapshots, and tasks' folders."""

import asyncio
import contextlib
import fcntl
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from rollpool_protocol.errors import UsageError
from rollpool_worker.runtimes import leftovers
from rollpool_worker.runtimes.node_files import SandboxNode, locked
from rollpool_worker.runtimes.sandbox_init import disk_usage

Make = Callable[[Path], Awaitable[int | None]]
"""Fills a folder. It may return how many bytes it keeps elsewhere, such as in an image."""

EVICT = "evict"  # In an entry: like its `undo`, but not run when the node stops.
_LIMIT_VARIABLE = "ROLLPOOL_CACHE_SIZE"


@contextlib.asynccontextmanager
async def cached(node: SandboxNode, key: str, make: Make) -> AsyncIterator[Path]:
    """The folder with this key, which stays while it is in use. One worker at a time makes it.

    A user holds a shared lock on the folder, which the kernel frees if its worker is killed.
    """
    entry = node.folder / leftovers.CACHE / key
    with contextlib.ExitStack() as using:
        while not _hold(entry, using):
            entry.parent.mkdir(exist_ok=True)
            async with locked([lock := entry.with_suffix(".lock")]):
                if not entry.exists():
                    await _make(node, entry, make, using)
                lock.unlink(missing_ok=True)
            await asyncio.sleep(0)  # If it is being evicted, that must get its turn.
        yield entry


def _hold(entry: Path, using: contextlib.ExitStack, how: int = fcntl.LOCK_SH) -> bool:
    try:
        file = os.open(entry, os.O_RDONLY)
    except FileNotFoundError:
        return False
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, how | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file), entry.stat()):  # It was not removed meanwhile.
            os.utime(file)
            using.callback(os.close, file)
            return True
    os.close(file)
    return False


async def _make(node: SandboxNode, entry: Path, make: Make, using: contextlib.ExitStack) -> None:
    limit = _chosen_limit()
    (draft := node.new_folder_name()).mkdir(parents=True)  # Removed if this worker is killed.
    try:
        size = (await make(draft) or 0) + await asyncio.to_thread(disk_usage, [str(draft)])
        (draft / "size").write_text(str(size))
        _hold(draft, using)
        draft.rename(entry)
    finally:
        await asyncio.to_thread(leftovers.clear, draft)
    await asyncio.to_thread(_evict, node, entry.parent, limit)


def _chosen_limit() -> int | None:
    try:
        given = os.environ.get(_LIMIT_VARIABLE) or None
        return TypeAdapter[int | None](ByteSize | None).validate_python(given)
    except ValidationError:
        raise UsageError(f"{_LIMIT_VARIABLE} must be a size, such as 200GB") from None


def _evict(node: SandboxNode, cache: Path, limit: int | None) -> None:
    """Remove the entries that were used longest ago, until the rest are within the limit."""
    entries = []
    for note in cache.glob("*/size"):
        with contextlib.suppress(FileNotFoundError):
            entries.append((note.parent.stat().st_mtime, int(note.read_text()), note.parent))
    total = sum(size for _, size, _ in entries)
    limit = (shutil.disk_usage(cache).free + total) // 2 if limit is None else limit
    for _, size, entry in sorted(entries):
        if total <= limit:
            return
        with contextlib.ExitStack() as alone:
            if _hold(entry, alone, fcntl.LOCK_EX):
                with contextlib.suppress(FileNotFoundError):
                    (entry / EVICT).rename(entry / "undo")
                leftovers.clear(entry.rename(node.new_folder_name()))
                total -= size
