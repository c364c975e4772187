"""`pytest --jitter SEED` finds tests that pass only because one process outruns another.

It pauses each test between its lines, and freezes the processes that the test has started.
"""

import contextlib
import os
import random
import sys
import threading
import time

import psutil
import pytest

_LONGEST_PAUSE_S = 0.8
_PAUSES = 6  # In one test.


class Jitter:
    def __init__(self, seed):
        self._seed = seed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        seed = f"{self._seed}:{item.nodeid}"
        with contextlib.ExitStack() as stack:
            stack.enter_context(_pausing_lines_of(str(item.path), random.Random(seed)))
            if "SIGSTOP" not in item.path.read_text():  # We would thaw what such a test froze.
                stack.enter_context(_freezing_descendants(random.Random(seed)))
            return (yield)


def _has_children():
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


@contextlib.contextmanager
def _pausing_lines_of(path, chance):
    seen, pauses = set(), 0

    def trace(frame, event, _):
        nonlocal pauses
        if frame.f_code.co_filename != path:
            return None
        if event == "line" and frame.f_lineno not in seen and pauses < _PAUSES:
            seen.add(frame.f_lineno)
            if chance.random() < 0.3 and _has_children():
                pauses += 1
                time.sleep(chance.uniform(0, _LONGEST_PAUSE_S))
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@contextlib.contextmanager
def _freezing_descendants(chance):
    over = threading.Event()

    def freeze():
        while not over.wait(chance.uniform(0.05, 1)):
            with contextlib.suppress(psutil.Error, IndexError):
                victim = chance.choice(psutil.Process().children(recursive=True))
                victim.suspend()
                over.wait(chance.uniform(0, _LONGEST_PAUSE_S))
                victim.resume()

    thread = threading.Thread(target=freeze, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
