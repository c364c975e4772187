"""Making sure that nothing a pool started outlives it."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Container

import psutil

WORKER_VARIABLE = "ROLLPOOL_WORKER"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """Daemons that our descendants start become our children. Linux only."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_leftovers(pid: int, worker: str, spare: Container[int]) -> None:
    """Kill what a dead worker started: its process group, and the daemons it left to us."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error, OSError):
            if child.pid not in spare and (
                os.getsid(child.pid) == pid or child.environ().get(WORKER_VARIABLE) == worker
            ):
                _kill([child, *child.children(recursive=True)])


def kill_descendants(spare: Container[int] = ()) -> None:
    """Kill and reap every descendant, however fast they fork."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        children = [child for child in psutil.Process().children() if child.pid not in spare]
        if not children:
            return
        for child in children:
            with contextlib.suppress(psutil.Error):
                _kill([child, *child.children(recursive=True)])
        psutil.wait_procs(children, timeout=0.5)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
