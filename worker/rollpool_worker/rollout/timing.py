"""Which stage a rollout is in, and where its time has gone."""

import time

from rollpool_worker.usercode.clock import Clock


class Timing:
    """The counters of one attempt, for all its seats. The runner sets `stage` and `seconds`."""

    def __init__(self, clock: Clock) -> None:
        self.stage = "setup"  # "over" once the teardown has ended.
        self.seconds: dict[str, float] = {}  # By finished stage. This becomes `trace.timing`.
        self.sandbox_waits: dict[str, float] = {}  # By stage: the time without room on the node.
        self.load_at_start = clock.load
        self.calls_in_flight = self.tokens_written = 0
        self._model_s = self._calling_since = 0.0

    @property
    def model_s(self) -> float:
        """The seconds in which at least one model call of the rollout stage was in flight."""
        running_s = time.monotonic() - self._calling_since if self.calls_in_flight else 0.0
        return self._model_s + running_s

    def begin_call(self, now: float) -> None:
        if not self.calls_in_flight:
            self._calling_since = now
        self.calls_in_flight += 1

    def end_call(self) -> None:
        self.calls_in_flight -= 1
        if not self.calls_in_flight:
            self._model_s += time.monotonic() - self._calling_since
