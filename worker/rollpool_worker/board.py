"""A page of memory that a worker writes and its supervisor reads.

It stays readable when the worker is stalled or dead, which is when it matters: it tells whose
code each thread was running.
"""

import mmap
from pathlib import Path
from typing import NamedTuple

BEAT_S = 0.1
THREADS = 1024
LOOP = 0  # The event loop's slot. The others belong to threads.

# Places in `vitals`.
BEAT, GIL_BEAT, CLOCK, LAG, IN_FLIGHT, CAPACITY, LEAVING, SELF_KILLED = range(8)
_VITALS_BYTES = 64
_COLUMN_BYTES = 8 * (THREADS + 1)


class Marker(NamedTuple):
    slot: int
    owner: int  # A lease, or the negative of a job.
    deadline: float  # On the worker's own clock.
    thread: int


class Board:
    def __init__(self, path: Path) -> None:
        size = _VITALS_BYTES + 3 * _COLUMN_BYTES
        with path.open("a+b") as file:
            file.truncate(size)
            page = memoryview(mmap.mmap(file.fileno(), size))
        owners, deadlines, threads = (
            page[start : start + _COLUMN_BYTES]
            for start in range(_VITALS_BYTES, size, _COLUMN_BYTES)
        )
        self.vitals = page[:_VITALS_BYTES].cast("d")
        self.owners = owners.cast("q")
        self.deadlines = deadlines.cast("d")
        self.threads = threads.cast("q")

    def markers(self) -> list[Marker]:
        return [
            Marker(slot, owner, self.deadlines[slot], self.threads[slot])
            for slot, owner in enumerate(self.owners)
            if owner
        ]
