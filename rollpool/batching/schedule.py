"""When a group may start, and which groups make the next batch. No I/O.

A group that starts at version v must be in a batch by version v + max_staleness. It starts only if
one of those batches has a seat for it, and a batch waits for a slow group rather than let it miss
the last such seat. Seats go by order of starting, never by speed, so length decides only when a
group is trained on, and not whether.
"""

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

G = TypeVar("G")


@dataclass(slots=True)
class _Standing:
    started_at: int
    finished: bool = False


class Schedule(Generic[G]):
    def __init__(self, size: int, max_staleness: int | None, ahead: int, version: int) -> None:
        self.version = version
        self.groups: dict[G, _Standing] = {}  # In order of starting.
        self._size, self._max_staleness, self._ahead = size, max_staleness, ahead
        self._wanted = True
        self._last_taken_at: int | None = None
        self._stride = 1  # How far the version last moved between two batches.

    def room(self) -> int:
        """How many more groups may start now."""
        seats = self._seats(self.version)
        if seats and self._max_staleness is not None:
            seats += max(0, self._ahead - self._size * (self._max_staleness + 1))  # Spares.
        return max(0, int(min(seats, self._ahead)) - len(self.groups))

    def start(self, group: G) -> None:
        self.groups[group] = _Standing(self.version)

    def finish(self, group: G) -> None:
        self.groups[group].finished = True

    def remove(self, group: G) -> None:
        del self.groups[group]

    def is_stale(self, version: int) -> bool:
        return self._max_staleness is not None and self.version - version > self._max_staleness

    def move_to(self, version: int, rolled_back: bool) -> list[G]:
        """Returns the groups that can no longer be used."""
        self.version = version
        if rolled_back:
            self._last_taken_at = None
        return [g for g, at in self.groups.items() if rolled_back or self.is_stale(at.started_at)]

    def want(self) -> None:
        """The trainer asks for a batch, so this is the version that it will train it at."""
        self._wanted = True
        if self._last_taken_at is not None and self.version > self._last_taken_at:
            self._stride = self.version - self._last_taken_at

    def choose(self, no_more: bool) -> list[G]:
        """The next batch, or [] if it must wait. It is short only if `no_more` groups will come."""
        size = min(self._size, len(self.groups)) if no_more else self._size
        chosen: list[G] = []
        left = 0
        for group, standing in self.groups.items():
            seats = self._seats(standing.started_at)
            if len(chosen) + left >= seats:
                continue  # A spare. It gets a seat if a group before it is dropped.
            if standing.finished and len(chosen) < size:
                chosen.append(group)
            elif (left := left + 1) > seats - self._size:
                return []
        return chosen if len(chosen) == size else []

    def take(self, groups: list[G]) -> None:
        for group in groups:
            self.remove(group)
        self._wanted, self._last_taken_at = False, self.version

    def _seats(self, started_at: int) -> float:
        """Seats in the coming batches that a group which started at this version may have."""
        if self._max_staleness is None:
            return math.inf
        next_at = self.version
        if not self._wanted and self._last_taken_at is not None:
            next_at = max(next_at, self._last_taken_at + self._stride)
        return self._size * max(0, (started_at + self._max_staleness - next_at) // self._stride + 1)
