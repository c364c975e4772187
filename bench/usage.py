"""The CPU time and memory of this process and all its descendants (Linux only)."""

import ctypes
import os
import runpy
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# By path, since a peer's environment has no rollpool.
_PROCESSES = runpy.run_path(str(Path(__file__).parents[1] / "rollpool/bench/processes.py"))


def adopt_orphans() -> None:
    """A process that detaches from its parent then stays in this tree, and so on the bill."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(pid: int) -> None:
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def memory_mb() -> float:
    me = psutil.Process()
    return float(_PROCESSES["memory_bytes"]([me, *me.children(recursive=True)])) / 1e6


class CpuClock:
    """Seconds of CPU since it was made, by role. Its own readings are left out."""

    def __init__(self, roles: Mapping[int, str]) -> None:
        self._roles = {**roles, os.getpid(): "other"}
        self._before = self._descendants()
        self._client_before = time.process_time()

    def read(self) -> dict[str, float]:
        client_s = time.process_time() - self._client_before
        used = self._descendants()
        return {"client": client_s} | {role: used[role] - self._before[role] for role in used}

    def _descendants(self) -> dict[str, float]:
        used = dict.fromkeys(self._roles.values(), 0.0)
        for root, tree in _PROCESSES["trees"](self._roles).items():
            for process in tree:
                with suppress(psutil.Error, OSError):
                    own_s = 0 if process.pid == os.getpid() else _own_cpu_s(process.pid)
                    used[self._roles[root]] += own_s + sum(process.cpu_times()[2:4])
        return used


def _own_cpu_s(pid: int) -> float:
    """From the clock that `clock_getcpuclockid` names. /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)
