"""Running a file of tests where only loopback exists, and where nothing can outlive them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The shell stays as process 1, to reap orphans.
_INSIDE = ["bash", "-c", 'ip link set lo up && "$@"; exit $?', "inside"]


def run_isolated(name, folder, seconds=500, **env):
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *_UNSHARE], capture_output=True).returncode:
        pytest.skip("making namespaces needs Linux and root")
    tests = [sys.executable, "-P", "-m", "pytest", Path(__file__).with_name("isolated") / name]
    flags = [
        "-q",
        "-x",
        "--tb=short",
        "--durations=0",
        f"--basetemp={folder / 'in'}",
        f"--timeout={seconds}",
    ]
    # Not through a pipe, which a daemon would hold open.
    with (folder / "output").open("w+") as output:
        try:
            done = subprocess.run(
                [*_UNSHARE, *_INSIDE, *tests, *flags, "-p", "no:cacheprovider"],
                env=os.environ
                | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
                | env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=seconds + 30,
            )
        finally:
            output.seek(0)
            print(output.read())
    assert done.returncode == 0
