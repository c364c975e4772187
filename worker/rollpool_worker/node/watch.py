"""The supervisor's view of one worker, from outside it."""

import contextlib
import os
import signal
from typing import NamedTuple

import psutil

from rollpool_protocol import log, wire
from rollpool_worker import board as boards
from rollpool_worker.board import Board, Marker
from rollpool_worker.node.settings import WorkerSpec

_WARN_STALL_S = 5.0
_SHORT_STALL_S = 1.0  # A stall shorter than this is never acted on.
_CPU_WINDOW_S = 0.5
_SPINNING_CPU_S = 0.02
# A worker retires itself at its limit. One that runs on to this multiple is past helping.
HARD_MEMORY_MULTIPLE = 1.5


class Verdict(NamedTuple):
    reason: str
    suspects: list[Marker]
    overdue: bool = False


class Watch:
    def __init__(self, spec: WorkerSpec, now: float) -> None:
        self.spec = spec
        self.board = Board(spec.board_path)
        self.cpu = self.lag_s = 0.0
        self.memory_bytes = 0
        self._process: psutil.Process | None = None
        self._unsent: list[int] = []
        self._dismissed = self._warned = False
        self._verdict: Verdict | None = None
        self._cpu_mark = now, 0.0
        self._thread_cpu: dict[int, float] | None = None  # At the start of the present stall.

    @property
    def started(self) -> bool:
        return self.board.vitals[boards.BEAT] > 0

    @property
    def leaving(self) -> bool:
        return self._dismissed or self.board.vitals[boards.LEAVING] > 0

    @property
    def in_flight(self) -> int:
        return int(self.board.vitals[boards.IN_FLIGHT])

    @property
    def capacity(self) -> int:
        return int(self.board.vitals[boards.CAPACITY])

    def forked(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
        for number in self._unsent:
            self.dismiss(number)

    def dismiss(self, number: int) -> None:
        self._dismissed = True
        if self._process is None:
            self._unsent = [*self._unsent, number]
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def inspect(self, now: float, stall_limit_s: float) -> None:
        """Measure the worker, and kill it if it is stalled or swollen beyond recovery."""
        if self._process is None or self._verdict is not None or not self.started:
            return
        with contextlib.suppress(psutil.Error):
            self._measure(self._process, now)
            limit = int(self.spec.memory_limit_bytes * HARD_MEMORY_MULTIPLE)
            if self.memory_bytes > limit:
                reason = f"outgrew its memory limit, at {self.memory_bytes:,} bytes"
                self._verdict = Verdict(reason, self.board.markers())
            else:
                self._verdict = self._judge_stall(self._process, now, stall_limit_s)
            if self._verdict is not None:
                self.dismiss(signal.SIGKILL)

    def obituary(self, status: int) -> wire.WorkerExited:
        verdict = self._verdict or Verdict(_describe_exit(status), self.board.markers())
        own_fault = self._verdict is not None or status != -signal.SIGKILL
        suspects = sorted({marker.owner for marker in verdict.suspects})
        return wire.WorkerExited(self.spec.id, verdict.reason, own_fault, suspects, verdict.overdue)

    def _measure(self, process: psutil.Process, now: float) -> None:
        self.memory_bytes = process.memory_info().rss
        vitals = self.board.vitals
        self.lag_s = max(vitals[boards.LAG], now - vitals[boards.BEAT] - boards.BEAT_S, 0.0)
        since, before = self._cpu_mark
        if now - since >= _CPU_WINDOW_S:
            used = sum(process.cpu_times()[:2])
            self.cpu, self._cpu_mark = (used - before) / (now - since), (now, used)

    def _judge_stall(self, process: psutil.Process, now: float, limit_s: float) -> Verdict | None:
        stalled_s = now - self.board.vitals[boards.BEAT]
        if stalled_s < _SHORT_STALL_S / 2:
            self._thread_cpu, self._warned = None, False
            return None
        used = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
        if self._thread_cpu is None:
            self._thread_cpu = used
            return None
        if stalled_s > _WARN_STALL_S and not self._warned:
            self._warned = True
            log.warning(f"the event loop of worker {process.pid} is blocked", worker=self.spec.id)
        if stalled_s < _SHORT_STALL_S:
            return None

        reason = f"was stalled for {stalled_s:.0f} s"
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return Verdict(reason, []) if stalled_s > limit_s else None
        spent = {thread: cpu - self._thread_cpu.get(thread, 0) for thread, cpu in used.items()}
        stallers = _stallers(self.board.markers(), spent)
        if len(stallers) == 1:
            if self.board.vitals[boards.CLOCK] + stalled_s > stallers[0].deadline:
                return Verdict(reason, stallers, overdue=True)
            if self.spec.quarantine:  # It delays none but suspects, so it may use all its time.
                return None
        return Verdict(reason, stallers) if stalled_s > limit_s else None


def _stallers(markers: list[Marker], cpu_s: dict[int, float]) -> list[Marker]:
    """A thread that holds the GIL burns CPU, and those that wait for it do not."""
    most = max(cpu_s.get(marker.thread, 0.0) for marker in markers) if markers else 0.0
    if most >= max(_SPINNING_CPU_S, max(cpu_s.values()) / 2):
        return [marker for marker in markers if cpu_s.get(marker.thread, 0.0) >= most / 2]
    return [marker for marker in markers if marker.slot == boards.LOOP] or markers


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
