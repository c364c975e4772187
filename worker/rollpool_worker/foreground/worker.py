"""A worker for one caller, who hands it live objects and waits for each outcome."""

import itertools
import secrets
import signal
import sys
import time
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec

from rollpool_episode.api.agent import Agent
from rollpool_episode.api.folder import read_part
from rollpool_episode.api.seats import seats_of
from rollpool_episode.api.task import Task, Taskset
from rollpool_episode.shipping import importing, packing
from rollpool_protocol import log
from rollpool_protocol.errors import UsageError
from rollpool_protocol.link.endpoints import Dialer
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import Event
from rollpool_worker.foreground.local_rollout import LocalRollout
from rollpool_worker.foreground.stub_model import StubModel
from rollpool_worker.link.core import Attempt, WorkerCore
from rollpool_worker.process.folder import make_private_folder
from rollpool_worker.rollout.jobs import Job, Jobs
from rollpool_worker.rollout.services import Services
from rollpool_worker.runtimes import leftovers
from rollpool_worker.usercode.clock import TICK_S
from rollpool_worker.usercode.shared_status import SharedStatus

_STALL_S = 30.0
_TICKS_PER_UPKEEP = 3


class LiveJob(NamedTuple):
    """The caller's own objects, which a pool's worker would unpack from the job."""

    taskset: Taskset[Task]
    task_class: type[Task]
    agent: Agent


class _Core(WorkerCore):
    """A core with no broker, so an event counts as stored once it is recorded."""

    def __init__(self, watch: Callable[[Event], None] | None) -> None:
        super().__init__(Dialer(lambda: None), cast(Any, None), cast(Any, None))
        self._watch = watch

    def notify(self, job: int, text: str) -> None:
        log.warning(text)

    def record(self, attempt: Attempt, event: Event) -> None:
        super().record(attempt, event)
        if self._watch is not None:
            self._watch(event)

    def when_stored(self, attempt: Attempt, then: Callable[[], object]) -> None:
        then()

    def ask_for_folder(
        self, attempt: Attempt, digest: str, offset: int, then: Callable[[wire.FolderPart], object]
    ) -> None:
        then(wire.FolderPart(wire.FolderWanted(0, digest, offset), *read_part(digest, offset)))

    def _mark_changed(self, attempt: Attempt) -> None:
        attempt.sent = len(attempt.events)


class _Jobs(Jobs):
    """Jobs made of the caller's own objects, so that its breakpoints and patches apply."""

    def __init__(self, services: Services, playing: dict[int, LocalRollout]) -> None:
        super().__init__(services)
        self.live: dict[bytes, LiveJob] = {}
        self._playing = playing

    def _live(self, parcel: packing.Parcel) -> LiveJob:
        return self.live[parcel.code + parcel.agent]

    def _unpack_agent(self, parcel: packing.Parcel, seat: str | None) -> Agent:
        taskset, _, agent = self._live(parcel)
        if seat is None:
            return agent.model_copy(update={"retries": {}})  # There is no second attempt.
        return seats_of(taskset, agent)[seat]

    def _unpack_code(self, parcel: packing.Parcel) -> tuple[Taskset[Task], type[Task]]:
        importing.remember(parcel.modules)
        return self._live(parcel)[:2]

    def _client(self, job: Job, main: Agent) -> StubModel:
        return StubModel(self._services, job, self._playing)


class Foreground:
    """Runs `LocalRollout`s on the caller's loop, with the same services as a pool's worker."""

    def __init__(self, folder: str, watch: Callable[[Event], None] | None) -> None:
        status = SharedStatus(Path(folder, "status"))
        name = secrets.token_hex(8)  # Its containers and images are named after it.
        self._services = services = Services(status, log.warning, folder, name)
        services.core = _Core(watch)
        self._playing: dict[int, LocalRollout] = {}
        self._jobs = _Jobs(services, self._playing)
        # Processes are tagged with their lease, and other foregrounds may be our siblings.
        self._numbers = itertools.count(secrets.randbits(48) + 1)
        self._breaks_stalls = False
        self._tick(time.monotonic(), 1)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, watch: Callable[[Event], None] | None = None
    ) -> AsyncIterator["Foreground"]:
        """Take over the running loop for as long as this is open. `watch` is told of each event."""
        folder = make_private_folder()
        try:
            foreground = cls(folder, watch)
            try:
                yield foreground
            finally:
                await foreground._close()
        finally:
            leftovers.sweep(folder)
            leftovers.remove_tree(Path(folder))

    def break_stalls(self) -> None:
        """Raise in user code that blocks the loop, since no supervisor can replace this worker."""

        def interrupt(*_: object) -> None:
            if self._services.user.caller() is not None and not _is_debugging():
                raise TimeoutError(f"an async def blocked the event loop for {_STALL_S:g} s")

        signal.signal(signal.SIGALRM, interrupt)
        self._breaks_stalls = True

    async def load(self, parcel: packing.Parcel, live: LiveJob) -> Job:
        """Start a job. Raises UsageError if its toolsets, seats or runtime cannot start."""
        self._jobs.live[parcel.code + parcel.agent] = live
        self._jobs.load(
            wire.WireJob(id := next(self._numbers), msgspec.msgpack.encode(parcel), 1, 1)
        )
        job = self._jobs.open[id]
        await job.loaded.wait()
        if job.failure is not None:
            raise UsageError(job.failure)
        return job

    async def play(self, rollout: LocalRollout) -> None:
        lease, services = next(self._numbers), self._services
        self._playing[lease] = rollout
        services.subprocesses.admit(lease)
        rollout.start(services, lease, self._ended)
        await rollout.over.wait()

    def _ended(self, lease: int) -> None:
        self._services.subprocesses.release(lease)
        self._playing.pop(lease).over.set()

    def _tick(self, last: float, count: int) -> None:
        now, services = time.monotonic(), self._services
        self._timer = services.clock.loop.call_later(TICK_S, self._tick, now, count + 1)
        if self._breaks_stalls:
            signal.setitimer(signal.ITIMER_REAL, _STALL_S, _STALL_S)
        services.clock.advance(0 if _is_debugging() else now - last)
        if not count % _TICKS_PER_UPKEEP:
            services.fleet.tend()
            services.subprocesses.sweep()
            services.user.threads.sweep()

    async def _close(self) -> None:
        try:
            for rollout in (playing := list(self._playing.values())):
                rollout.cancel()
            for rollout in playing:
                await rollout.over.wait()
            await self._jobs.close_all()
        finally:
            self._timer.cancel()
            if self._breaks_stalls:
                signal.setitimer(signal.ITIMER_REAL, 0)
            await self._services.close()


def _is_debugging() -> bool:
    """Whether a thread stands at a debugger's prompt."""
    return "bdb" in sys.modules and any(
        frame.f_globals.get("__name__") in ("bdb", "pdb")
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    )
