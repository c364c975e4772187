"""Running a file of tests where only loopback exists, and where nothing can outlive them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATIENCE_S = 300
TIMEOUT_S = 1200
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The shell stays as process 1, to reap orphans.
_INSIDE = ["bash", "-c", 'ip link set lo up && "$@"; exit $?', "inside"]


def run_isolated(file, folder, needs="true", python=sys.executable, **env):
    """It is skipped unless the shell command `needs` succeeds in such namespaces."""
    trial = ["sh", "-c", '"$@"', "sh", *_UNSHARE, *_INSIDE, "sh", "-c", needs]
    if (tried := subprocess.run(trial, capture_output=True, text=True)).returncode:
        pytest.skip(f"needs Linux, root and .ci/install-network: {tried.stderr.strip()}")
    files = file if isinstance(file, list) else [file]
    tests = [python, "-P", "-m", "pytest", *files, "-qx", "--tb=short", "--durations=0"]
    flags = [f"--basetemp={folder / 'in'}", "--timeout=0", "-p", "no:cacheprovider"]
    path = f"{Path(python).parent}:{os.environ['PATH']}"
    # Not through a pipe, which a daemon would hold open.
    with (folder / "output").open("w+") as output:
        try:
            done = subprocess.run(
                [*_UNSHARE, *_INSIDE, *tests, *flags],
                env=os.environ | {"PATH": path} | env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=TIMEOUT_S - 30,
            )
        finally:
            output.seek(0)
            print(output.read())
    assert done.returncode == 0


def call(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def until(condition, what):
    """Like `wait_until`, where each look starts a program or asks a server."""
    start = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - start
        assert waited_s < PATIENCE_S, f"gave up waiting for {what}"
        time.sleep(min(2, 0.1 + waited_s / 10))  # Looking often would slow a busy machine further.
    return value
