"""Giving freed memory back to the operating system."""

import ctypes
import os
from collections.abc import Callable
from functools import cache

# glibc's variables, which override us, and the numbers of the same parameters for `mallopt`.
_PARAMETERS = {"MALLOC_ARENA_MAX": -8, "MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
_THRIFTY, _BUFFERING = (2, 1 << 20, 4 << 20), (1, 32 << 20, 16 << 20)


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """glibc keeps freed pages unless asked; elsewhere this does nothing. It releases the GIL."""
    if trim := _malloc_trim():
        trim(0)


def keep_heap_trimmable(buffering: bool = False) -> None:
    """Left alone, each thread's arena comes to keep tens of megabytes that no trim reaches.

    A process that is `buffering` keeps what it frees until `trim_heap`. Else every large frame
    that it passes on would fault its pages in anew.
    """
    if _malloc_trim() is not None:
        values = _BUFFERING if buffering else _THRIFTY
        for (variable, parameter), value in zip(_PARAMETERS.items(), values, strict=True):
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(parameter, value)
