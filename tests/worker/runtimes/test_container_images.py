"""What each runtime makes of an image: its settings, its user, and fetching it."""

import os
import subprocess

import pytest

import rollpool as rp
from support.containers import IMAGE
from support.quiz import play
from support.sandboxes import Workshop, sh, work

pytestmark = pytest.mark.heavy
DOCKERFILE = f"""
FROM {IMAGE}
ARG APP=/srv/app
ENV GREETING="a b" LANG=POSIX
RUN echo me:x:1234:99::/home/me:/bin/sh >> /etc/passwd; echo kept > /tmp/input; mkdir -pm 777 $APP
WORKDIR $APP
USER me
ENTRYPOINT ["false"]
"""


@pytest.fixture
def run_podman(podman, monkeypatch):
    for name, value in podman.items():
        monkeypatch.setenv(name, value)
    return lambda *words: subprocess.run(["podman", *words], check=True, capture_output=True)


def test_apptainer_keeps_the_settings_of_an_image_it_fetches(
    run_podman, apptainer_setup, model, tmp_path
):
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    run_podman("build", "-t", image := "localhost/settings", tmp_path)
    run_podman("save", "-o", tmp_path / "image.tar", image)
    image = f"docker-archive:{tmp_path}/image.tar"
    line = 'echo "$PWD|$GREETING|$LANG|$HOME|$(id -un)|$(id -g)|$(cat /tmp/input)|$(stat -c %u f)"'
    steps = ("write", {"path": "f", "text": ""}), sh(line)
    with rp.Pool(workers=1) as pool:
        _, seen = work(pool, model, *steps, runtime="apptainer", sandbox=rp.Sandbox(image=image))
    assert seen["stdout"] == "/srv/app|a b|POSIX|/home/me|me|99|kept|1234\n"


def test_root_can_install(isolating, model):
    if isolating.name == "bubblewrap":
        pytest.skip("it has no image here")
    line = """set -e; mkdir -m 0 locked; touch locked/file; chown 7:7 locked/file
    mkdir /etc/a.new; perl -e 'rename "/etc/a.new", "/etc/a" or die'; rm -r /etc/default
    mkdir -p repo /var/lib/apt/lists/partial /var/cache/apt/archives/partial; : > repo/Packages
    echo "deb [trusted=yes] copy:$PWD/repo ./" > /etc/apt/sources.list; apt-get update"""
    (result,) = work(isolating.pool, model, sh(line), **isolating())
    assert result["exit_code"] == 0 and "setgroups" not in result["stderr"], result


def test_a_refused_pull_is_sent_once_and_a_pruned_image_is_fetched_again(
    run_podman, podman, model, tmp_path, monkeypatch
):
    real, calls = podman["PATH"].partition(":")[0] + "/podman", tmp_path / "pulls"
    (program := tmp_path / "engine").write_text(
        f'#!/bin/sh\n[ "$1" = pull ] || exec {real} "$@"\necho "$2" >> {calls}\n'
        f'[ "$2" = docker.io/us/good:1 ] && exec {real} tag {IMAGE} "$2"\necho denied; exit 1\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("ROLLPOOL_DOCKER", os.fspath(program))
    bad, good = (
        model.agent(runtime="docker", sandbox=rp.Sandbox(image=f"us/{name}:1"))
        for name in ("bad", "good")
    )
    with rp.Pool(workers=2) as pool:
        assert all("denied" in trace.error.message for trace in pool.run(Workshop(), bad))
        for _ in range(2):
            assert play(pool, good, taskset=Workshop()).reward == 1
            run_podman("untag", IMAGE, "docker.io/us/good:1")
    assert calls.read_text().split() == ["docker.io/us/bad:1", *["docker.io/us/good:1"] * 2]


def test_a_sandbox_with_its_own_loopback_does_not_see_the_workers(isolating, model):
    if isolating.name == "docker":
        pytest.skip("the tests' Podman makes no bridge")
    line = f"echo $http_proxy; exec 3<>/dev/tcp/127.0.0.1/{model.port}"
    box = isolating(network="open", own_loopback=True)
    (result,) = work(isolating.pool, model, sh(line), **box)
    assert result["stdout"].startswith("http://127.0.0.1:") and "refused" in result["stderr"]
