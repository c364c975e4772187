"""Deadlines that cost no timer, can be paused, and do not run while the event loop is stalled.

One rollout's blocking code must not use up the time of the others.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

TICK_S = 0.1
# Which limit a tool call would meet first.
NO_CALL, CALL_LIMIT, TIME_BUDGET = range(3)
_MOST_PER_TICK_S = 3 * TICK_S
_PATIENCE_S = 5.0  # For code that was cancelled and has not finished.
_CANCELS_BEFORE_ABANDONING = 2
_LAST_CHANCE_S = 1.0


def seconds_since(started: float) -> float:
    """Elapsed time, to the microsecond. `round` goes through text, at several times the cost."""
    return (time.monotonic() - started) * 1e6 // 1 / 1e6


class Expired(Exception):
    """Raised from a scope that ran out, or was ended early."""

    def __init__(self, scope: "Scope") -> None:
        self.scope = scope


class Clock:
    """The worker's own time, which its ticks advance, and the scopes that are open."""

    def __init__(self) -> None:
        self.now = 0.0
        self.loop = asyncio.get_running_loop()  # Kept, since asking for it is a system call.
        self.scopes: set[Scope] = set()
        self.soonest = math.inf  # No scope is due before this, so most ticks look at none.
        self.load = self._earlier_load = (0.0, 0.0)  # Seconds passed, and how many were busy.
        self._cpu_s = time.process_time()
        self._paused: list[int] = []  # Leases.

    def busy_since(self, load: tuple[float, float]) -> float:
        """The share of the time that the worker had work to do, over one tick at least."""
        (then, was), (now, busy) = self._earlier_load if load is self.load else load, self.load
        return (busy - was) / (now - then) if now > then else 0.0

    @contextmanager
    def paused(self, lease: int) -> Iterator[None]:
        """Stop all the deadlines of one attempt, and also those that begin meanwhile."""
        self._paused.append(lease)
        try:
            yield
        finally:
            self._paused.remove(lease)

    def advance(self, elapsed: float) -> None:
        # A late tick shows a worker that wants more CPU than the machine gives it.
        before, self._cpu_s = self._cpu_s, time.process_time()
        busy = min(elapsed, max(self._cpu_s - before, elapsed - TICK_S))
        self._earlier_load, self.load = self.load, (self.load[0] + elapsed, self.load[1] + busy)
        self.now = now = self.now + (step := min(elapsed, _MOST_PER_TICK_S))
        if paused := set(self._paused):
            for scope in self.scopes:
                if scope.lease in paused and not scope.expired:
                    scope.at += step
        if self.soonest <= now:
            for scope in [scope for scope in self.scopes if scope.at <= now]:
                scope.expire()
            self.soonest = min([scope.at for scope in self.scopes], default=math.inf)


class Scope:
    """A deadline like `asyncio.timeout`, which raises even if the cancellation is swallowed."""

    __slots__ = (
        *("at", "lease", "open", "_cancels", "_clock", "_left"),
        *("_on_stuck", "_outer_cancels", "_pauses", "_task"),
    )
    place: tuple[int, int] | None = None  # A tool call's place in the log.
    keeps_processes = False  # Processes started inside outlive the rollout: they serve others too.

    def __init__(
        self, clock: Clock, seconds: float = math.inf, on_stuck: Callable[[], None] | None = None
    ) -> None:
        self._clock, self._on_stuck = clock, on_stuck
        self._cancels = self._pauses = self.lease = 0
        self._left, self.open = 0.0, False
        self._task: asyncio.Task[object] | None = None
        self.at = clock.now + seconds + TICK_S  # The clock may be a tick behind.

    def restart(self, seconds: float) -> None:
        if not self._cancels:
            self._move(self._clock.now + seconds + TICK_S)

    def spend(self, seconds: float) -> None:
        if self._cancels:
            return
        if self._pauses:
            self._left -= seconds
        else:
            self._move(self.at - seconds)

    def due(self) -> tuple[float, int]:
        """The deadline by which a stall inside is judged, and which limit that is."""
        return self.at, NO_CALL

    def __enter__(self) -> Self:
        clock = self._clock
        task = self._task = asyncio.current_task(clock.loop)
        assert task is not None
        self._outer_cancels, self.open = task.cancelling(), True
        clock.scopes.add(self)
        if self.at < clock.soonest:
            clock.soonest = self.at
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        task, self._task, self._on_stuck, self.open = self._task, None, None, False
        self._clock.scopes.discard(self)
        if self._cancels and task is not None:
            for _cancel in range(self._cancels):
                task.uncancel()
            if task.cancelling() <= self._outer_cancels:
                raise Expired(self) from None

    @property
    def expired(self) -> bool:
        return self._cancels > 0

    @property
    def abandoned(self) -> bool:
        """The user code inside has ignored two cancellations, and is not to be resumed."""
        return self._cancels > _CANCELS_BEFORE_ABANDONING

    def expire(self) -> None:
        """Cancel the code inside. If it lingers: cancel again, abandon it, then call `on_stuck`."""
        if self._task is None:
            return
        if not self.abandoned:
            self._cancels += 1
            self._move(self._clock.now + (_LAST_CHANCE_S if self.abandoned else _PATIENCE_S))
            self._task.cancel()
        else:
            self.at = math.inf
            if self._on_stuck is not None:
                self._on_stuck()

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1 and not self._cancels:
            self._left, self.at = self.at - self._clock.now, math.inf

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses and not self._cancels:
            self._move(self._clock.now + self._left)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def _move(self, at: float) -> None:
        self.at = at
        if at < self._clock.soonest:
            self._clock.soonest = at


class CallScope(Scope):
    """The deadline of one tool call, within the scope of its stage."""

    __slots__ = ("_stage", "keeps_processes", "place")
    place: tuple[int, int]

    def __init__(self, clock: Clock, seconds: float, stage: Scope, place: tuple[int, int]) -> None:
        Scope.__init__(self, clock, seconds)
        self._stage, self.place, self.keeps_processes = stage, place, False
        self.lease = stage.lease

    def due(self) -> tuple[float, int]:
        stage = self._stage
        if stage.at < self.at or stage._cancels:
            return stage.at, TIME_BUDGET
        return self.at, CALL_LIMIT

    @property
    def abandoned(self) -> bool:
        return super().abandoned or self._stage.abandoned
