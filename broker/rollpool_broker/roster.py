"""Finding the least loaded worker without looking at them all."""

import heapq
from collections.abc import Callable

from rollpool_broker.state import Readiness, Worker


class Roster:
    def __init__(self) -> None:
        self.generation = 0  # Rises when a worker joins, so that jobs are offered to it.
        self._heap: list[tuple[int, int, Worker]] = []
        self._changed: dict[str, Worker] = {}
        self._entries = 0
        self._compact_at = 64

    def touch(self, worker: Worker) -> None:
        """Call when a worker's load, capacity or connection has changed."""
        worker.entry = 0  # At once: a worker that comes back under this id is another object.
        if worker.connected and worker.exit is None:
            self._changed[worker.id] = worker
        else:
            self._changed.pop(worker.id, None)

    def lightest(
        self, job: int, allowed: Callable[[Worker], object] | None = None
    ) -> Worker | None:
        """The least loaded worker that has room and is ready for a job."""
        self._refresh()
        heap, unready, found = self._heap, [], None
        while heap and found is None:
            _, entry, worker = heap[0]
            if entry != worker.entry:
                heapq.heappop(heap)
            elif worker.jobs.get(job) is Readiness.READY and (allowed is None or allowed(worker)):
                found = worker
            else:
                unready.append(heapq.heappop(heap))
        for item in unready:
            heapq.heappush(heap, item)
        return found

    def _refresh(self) -> None:
        for worker in self._changed.values():
            worker.entry = self._entries = self._entries + 1
            load = len(worker.leases)
            if load < worker.capacity and not worker.quarantine:
                heapq.heappush(self._heap, (load, worker.entry, worker))
        self._changed.clear()
        if len(self._heap) > self._compact_at:
            self._heap = sorted(item for item in self._heap if item[1] == item[2].entry)
            self._compact_at = 64 + 4 * len(self._heap)
