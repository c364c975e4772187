"""CPU and memory of trees of processes.

The comparisons in `bench/` load this file in their peers' environments, so it imports no rollpool.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

import psutil


def trees(roots: Collection[int]) -> dict[int, list[psutil.Process]]:
    """Each root with its descendants. A root that lies under another is left out of that one."""
    everyone = {process.pid: process for process in psutil.process_iter()}
    children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
    for pid, process in everyone.items():
        if pid and pid not in roots:
            with suppress(psutil.Error):
                children[process.ppid()].append(process)
    found = {root: [everyone[root]] if root in everyone else [] for root in roots}
    for tree in found.values():
        for process in tree:
            tree.extend(children.pop(process.pid, ()))
    return found


def cpu_s(processes: Iterable[psutil.Process]) -> float:
    """User and system time, with that of children which have already exited."""
    return _total(processes, lambda process: sum(process.cpu_times()[:4]))


def memory_bytes(processes: Iterable[psutil.Process]) -> float:
    """Proportional set size, which counts a shared page once, or else resident size."""
    return _total(processes, _memory_of)


def _memory_of(process: psutil.Process) -> float:
    if sys.platform == "linux":
        with suppress(psutil.AccessDenied):
            return process.memory_full_info().pss
    return process.memory_info().rss


def _total(processes: Iterable[psutil.Process], read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += read(process)
    return total
