"""A bound on the calls in flight to one server, found as TCP finds its window. No I/O.

Every worker keeps its own. Growing by steps and shrinking by shares brings them to a fair split.
"""

import math

_FIRST = 8.0
_CUT_WHEN_REFUSED, _CUT_WHEN_SLOW = 0.5, 0.8
# A server that batches slows each reply down well before its throughput stops rising.
_TOLERATED_SLOWDOWN = 3.0
_NOTICEABLE_S = 0.05
_PROMPT_TOKENS_PER_SAMPLED = 50
_SMOOTHING, _FEWEST_SAMPLES = 0.1, 8
_FORGETTING = 1.02  # For each round of calls: the work may have become heavier.


class Limiter:
    def __init__(self) -> None:
        self.cuts = 0
        """A call that began before the latest cut says nothing about the present limit."""
        self._limit = _FIRST
        self._seconds = self._work = 0.0
        self._samples = 0
        self._best_pace = math.inf

    @property
    def limit(self) -> int:
        return int(self._limit)

    def refused(self, cuts: int) -> None:
        if cuts == self.cuts:
            self._cut(_CUT_WHEN_REFUSED)

    def served(self, cuts: int, in_flight: int, seconds: float, read: int, written: int) -> None:
        if cuts != self.cuts:
            return
        # Time is taken per token, so that a long reply does not pass for a slow server.
        work = 1 + written + read / _PROMPT_TOKENS_PER_SAMPLED
        self._samples += 1
        weight = max(_SMOOTHING, 1 / self._samples)
        self._seconds += weight * (seconds - self._seconds)
        self._work += weight * (work - self._work)
        if self._samples >= _FEWEST_SAMPLES:
            pace = self._seconds / self._work
            self._best_pace = min(pace, self._best_pace * _FORGETTING ** (1 / self._limit))
            if pace > _TOLERATED_SLOWDOWN * self._best_pace and self._seconds > _NOTICEABLE_S:
                if self.limit == 1:  # Then the load is not of this worker's making.
                    self._best_pace = pace
                self._cut(_CUT_WHEN_SLOW)
                return
        if 2 * in_flight >= self._limit:  # A limit that is not used has not been tested.
            self._limit += 1 / self._limit if self.cuts else 1

    def _cut(self, share: float) -> None:
        self._limit = max(1.0, self._limit * share)
        self.cuts += 1
        self._samples = 0
