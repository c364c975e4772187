"""Giving freed memory back to the operating system."""

import ctypes
from collections.abc import Callable
from functools import cache


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """glibc keeps freed pages unless asked; elsewhere this does nothing. It releases the GIL."""
    if trim := _malloc_trim():
        trim(0)
