import subprocess
import sys

import pytest

# The C library's own exit handler holds the process for a while after Python has shut down.
PROGRAM = """
import atexit, ctypes
atexit.register(lambda: print(len(pool.status()["workers"])))
import rollpool as rp
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.sleep, ctypes.c_void_p(2), None)
pool = rp.Pool(workers=1)
loop = pool.__enter__()._thread._loop
loop.call_soon_threadsafe(loop.call_later, 1.5, int)
"""


@pytest.mark.slow
def test_a_program_that_leaves_its_pool_open_exits_cleanly_and_may_use_it_at_exit():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"1\n"), done.stderr
