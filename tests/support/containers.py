"""Podman and Buildah with no daemon, and with images of their own that go when the tests end."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools/runtimes"
IMAGE = "localhost/rollpool-test"
# crun refuses a machine with hybrid cgroups, so it is shown none. The rest hold locks and caches.
_HOLD_MOUNTS = """
for place in /sys/fs/cgroup /run /dev/shm /var/lib /var/cache; do mount -t tmpfs none $place; done
echo ready; read -r _
"""
# An open network is the machine's own, since a bridge would change the machine's firewall.
_CONTAINERS = """
[containers]
cgroups = "disabled"
default_ulimits = []
netns = "host"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "crun"
[network]
network_config_dir = "/run/networks"
"""
_STORAGE = '[storage]\ndriver = "{}"\ngraphroot = "{}/images"\nrunroot = "/run/containers"\n'
_WRAPPER = """#!/bin/sh
export CONTAINERS_CONF={folder}/containers.conf CONTAINERS_STORAGE_CONF={folder}/storage.conf
export BUILDAH_ISOLATION=chroot  # Its other kinds insist on cgroups.
exec nsenter --mount=/proc/{pid}/ns/mnt --wd="$PWD" {program} "$@"
"""


def or_skip(*command, env=None):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        pytest.skip(f"{command[0]} cannot run here: {done.stderr.strip()[-300:]}")


@contextlib.contextmanager
def private_podman(store=None):
    """Yields the variables under which `podman` and `buildah` run in a private mount namespace.

    Images that are to outlast it go in the folder `store`.
    """
    programs = [shutil.which(name) for name in ("podman", "buildah")]
    if not (all(programs) and (TOOLS / "image.tar").exists()):
        pytest.skip("needs podman, buildah and an image; .ci/install-runtimes installs them")
    hold = ["unshare", "--mount", "sh", "-ec", _HOLD_MOUNTS]
    with (
        tempfile.TemporaryDirectory(prefix="podman-") as folder,
        subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        if not holder.stdout.readline():
            pytest.skip("needs root, to make a mount namespace")
        is_overlay = subprocess.getoutput(f"stat -f -c %T {folder}") == "overlayfs"
        storage = _STORAGE.format("vfs" if is_overlay else "overlay", store or folder)
        Path(folder, "storage.conf").write_text(storage)
        Path(folder, "containers.conf").write_text(_CONTAINERS)
        for program in programs:
            wrapper = Path(folder, os.path.basename(program))
            wrapper.write_text(_WRAPPER.format(folder=folder, pid=holder.pid, program=program))
            wrapper.chmod(0o755)
        path = f"{folder}:{os.environ['PATH']}:{TOOLS}/conda/bin"
        env = {"ROLLPOOL_DOCKER": "podman", "PATH": path}
        or_skip("podman", "import", TOOLS / "image.tar", IMAGE, env=env)
        or_skip("podman", "run", "--rm", "--network=none", IMAGE, "true", env=env)
        yield env
