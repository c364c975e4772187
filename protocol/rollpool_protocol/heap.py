"""Giving freed memory back to the operating system."""

import ctypes
import os
from collections.abc import Callable
from functools import cache

# By glibc's variable, which overrides ours: the number of the `mallopt` parameter, and its value.
_SETTINGS = {
    "MALLOC_ARENA_MAX": (-8, 2),
    "MALLOC_TRIM_THRESHOLD_": (-1, 1 << 20),
    "MALLOC_MMAP_THRESHOLD_": (-3, 4 << 20),
}


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """glibc keeps freed pages unless asked; elsewhere this does nothing. It releases the GIL."""
    if trim := _malloc_trim():
        trim(0)


def keep_heap_trimmable() -> None:
    """Left alone, each thread's arena comes to keep tens of megabytes that no trim reaches."""
    if _malloc_trim() is not None:
        for variable, (parameter, value) in _SETTINGS.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(parameter, value)
