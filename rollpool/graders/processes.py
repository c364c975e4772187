"""Checks that can spin, run in reusable processes that are killed at a deadline.

Every check first gets a short turn in the quick lane. One that needs more starts again in the slow
lane, so answers that spin queue behind each other, not in front of ordinary ones. Deadlines count
CPU time, so a busy machine does not turn a right answer into a wrong one.
"""

import asyncio
import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import Any

from rollpool.graders.grade import Grade

LANE_WIDTH = 4
_QUICK_S = 0.3
_START_S = 120.0


class Checker:
    """Calls `check` of a module. Safe to use from any number of threads."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._control: socket.socket | None = None
        self._idle: list[socket.socket] = []
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._forget()
        self._lock = threading.Lock()
        self._waiter: threading.Thread | None = None
        self._quick, self._slow = (threading.Semaphore(LANE_WIDTH) for _ in range(2))

    def close(self) -> None:
        """End the processes now, and not when this one exits. They start again when needed."""
        with self._lock:
            self._forget()
            if self._waiter is not None:
                self._waiter.join(_START_S)

    def grade(self, *arguments: str, timeout: float) -> Grade:
        with self._quick:
            result = self._run(arguments, min(timeout, _QUICK_S))
        if result is None and timeout > _QUICK_S:
            with self._slow:
                result = self._run(arguments, timeout)
        return Grade(bool(result), timed_out=result is None)

    def _run(self, arguments: tuple[str, ...], seconds: float) -> bool | None:
        """None if it ran out of time or memory."""
        request = json.dumps([seconds, arguments]).encode() + b"\n"
        for fresh in False, True:  # An idle process, or its parent, may have been killed.
            line = self._take(fresh)
            try:
                line.settimeout(60 + 30 * seconds)
                line.sendall(request)
                reply = _receive(line)
            except OSError as error:
                reply = {"exit": repr(error)}
            except BaseException:
                line.close()
                raise
            if "result" in reply:
                self._idle.append(line)
                result: bool | None = reply["result"]
                return result
            line.close()
            if "error" in reply:
                raise RuntimeError(f"the grader failed:\n{reply['error']}")
            if reply["exit"] == -signal.SIGPROF:
                return None
        raise RuntimeError(f"the grader's process was lost twice, last with {reply['exit']}")

    def _take(self, fresh: bool) -> socket.socket:
        with self._lock:
            if self._idle and not fresh:
                return self._idle.pop()
            ours, theirs = socket.socketpair()
            with theirs:
                if self._control is not None:
                    with contextlib.suppress(OSError):
                        socket.send_fds(self._control, [b"+"], [theirs.fileno()])
                        return ours
                self._forget()
                self._control = self._start()
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
                return ours

    def _forget(self) -> None:
        for line in filter(None, [self._control, *self._idle]):
            line.close()
        self._control, self._idle = None, []

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()

        def run() -> None:
            server = [sys.executable, "-P", "-m", "rollpool.graders.forkserver", self._module]
            with theirs:
                process = subprocess.Popen(
                    [*server, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            process.wait()

        # On its own thread, or a worker would take it for one rollout's process and end it.
        self._waiter = threading.Thread(target=run, name="rollpool-grader", daemon=True)
        self._waiter.start()
        try:
            ours.settimeout(_START_S)
            if "result" not in (reply := _receive(ours)):
                raise RuntimeError(f"the grader could not start: {reply.get('error', 'it exited')}")
        except BaseException:
            ours.close()
            raise
        return ours


def _receive(line: socket.socket) -> dict[str, Any]:
    data = b""
    while b"\n" not in data:
        if not (chunk := line.recv(1 << 16)):
            return {"exit": "no exit status"}
        data += chunk
    reply: dict[str, Any] = json.loads(data.partition(b"\n")[0])
    return reply


def check_call(grader: str, timeout: float) -> None:
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return
    if type(loop).__module__ == "uvloop":  # A worker's. A notebook's loop may well wait.
        raise RuntimeError(
            f"graders.{grader} blocks, and here it would hold up every other rollout. Call it from "
            f"a plain def, or as: await asyncio.to_thread(graders.{grader}, ...)"
        )
