"""Calls from other threads onto an event loop, with one wake-up for each burst."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._woken = False

    def post(self, function: Callable[..., object], *args: object) -> None:
        self._calls.append((function, args))
        if not self._woken:
            self._woken = True
            # A closed loop has nothing left to tell, and a Ctrl-C must not lose the wake-up.
            try:
                with contextlib.suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(self.drain)
            except BaseException:
                self._woken = False
                raise

    def drain(self) -> None:
        self._woken = False
        for _ in range(len(self._calls)):
            function, args = self._calls.popleft()
            function(*args)
