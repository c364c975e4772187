"""Building a sandbox's Dockerfile, with the real Podman and Buildah."""

import shutil
import subprocess
import uuid

import pytest

import rollpool as rp
from support.containers import IMAGE
from support.quiz import Question, play
from support.sandboxes import Workshop, in_turn, results, sh, work

pytestmark = pytest.mark.heavy
SETTINGS = """
ARG APP=/srv/app
ENV GREETING="a b" LANG=POSIX
RUN echo me:x:1234:99::/home/me:/bin/sh >> /etc/passwd; mkdir -pm 777 $APP
RUN cat /proc/sys/kernel/random/uuid > /tmp/build; env > /tmp/variables
COPY input /tmp/
WORKDIR $APP
USER me
"""


@pytest.fixture
def engine(podman, monkeypatch):
    for name, value in podman.items():
        monkeypatch.setenv(name, value)
    return lambda *words: subprocess.check_output(["podman", *words], text=True)


def task_of(folder, steps="", base=IMAGE):
    folder.mkdir(exist_ok=True)
    (folder / "Dockerfile").write_text(f"FROM {base}\nENV OF={uuid.uuid4()}\n{steps}")
    (folder / "input").write_text("kept")
    return Question(sandbox=rp.Sandbox(build=rp.Folder(folder)))


@pytest.mark.parametrize(
    ("runtime", "builder"),
    [("docker", "podman"), ("bubblewrap", "buildah"), ("apptainer", "podman")],
)
def test_it_is_built_once_and_runs_with_its_settings(
    engine, model, tmp_path, monkeypatch, runtime, builder
):
    if runtime == "apptainer" and not shutil.which("apptainer"):
        pytest.skip("needs apptainer")
    monkeypatch.setenv("ROLLPOOL_DOCKER", builder)
    monkeypatch.setenv("ftp_proxy", "http://me:planted-password@proxy.invalid")
    line = 'echo "$PWD|$GREETING|$LANG|$HOME|$(id -un)|$(id -g)|$(cat /tmp/input)"'
    model.script = in_turn(sh(line), sh("cat /tmp/build /tmp/variables"))
    task, agent = task_of(tmp_path, SETTINGS), model.agent(runtime=runtime)
    with rp.Pool(workers=2) as pool:
        futures = [pool.submit(Workshop(), task, agent) for _ in range(3)]
        traces = [future.result(240) for future in futures]
    assert [trace.error for trace in traces] == [None] * 3
    ((settings, build),) = {tuple(result["stdout"] for result in results(t)) for t in traces}
    assert settings == "/srv/app|a b|POSIX|/home/me|me|99|kept\n"
    assert "GREETING" in build and "planted-password" not in build
    assert not engine("ps", "--all", "--quiet", "--external")


def test_a_failed_build_is_a_fault_that_quotes_it(engine, model, tmp_path):
    task = task_of(tmp_path, "RUN echo no $((40 + 2)); cat /proc/sys/kernel/random/uuid; false")
    with rp.Pool(workers=1) as pool:
        first, second = (play(pool, model.agent(runtime="docker"), task, Workshop()) for _ in "12")
    assert first.error.kind == "runtime" and "no 42" in first.error.message
    assert second.error.message == first.error.message and not model.requests


def test_a_dockerfile_cannot_name_a_file_of_the_workers(engine, model, tmp_path):
    engine("save", "--quiet", "--output", archive := tmp_path / "private.tar", IMAGE)
    tasks = [
        task_of(tmp_path / "from", base=f"docker-archive:{archive}"),
        task_of(tmp_path / "copy", f"COPY --from=docker-archive:{archive} /etc /taken"),
    ]
    with rp.Pool(workers=1) as pool:
        based, copied = (play(pool, model.agent(runtime="docker"), t, Workshop()) for t in tasks)
    assert "rejected by policy" in based.error.message and "COPY --from" in copied.error.message


def test_images_go_when_the_cache_is_full_and_are_built_again(engine, model, tmp_path, monkeypatch):
    def kept():
        names = engine("images", "--format={{.Tag}}", "localhost/rollpool-build").split()
        return [task.sandbox.build.digest[7:39] in names for task in tasks]

    monkeypatch.setenv("ROLLPOOL_CACHE_SIZE", "1MB")
    tasks, agent = [task_of(tmp_path / name) for name in "ab"], model.agent(runtime="docker")
    with rp.Pool(workers=1) as pool:
        assert [play(pool, agent, task, Workshop()).reward for task in tasks] == [1, 1]
        assert kept() == [False, True]
        engine("rmi", f"localhost/rollpool-build:{tasks[1].sandbox.build.digest[7:39]}")
        assert play(pool, agent, tasks[1], Workshop()).reward == 1
    assert kept() == [False, True]  # For the next run.


def test_a_runtime_that_cannot_build_says_so(pool, model, tmp_path):
    trace = play(pool, model.agent(runtime="subprocess"), task_of(tmp_path), Workshop())
    assert "needs its Dockerfile built" in trace.error.message


class Prepared(Question):
    async def prepare(self, runtime: rp.Runtime):
        await runtime.run(["sh", "-c", 'echo "$GREETING $(id -un)" > prepared'], check=True)


def test_a_snapshot_is_made_in_the_built_image(engine, model, tmp_path):
    task = Prepared(sandbox=task_of(tmp_path, SETTINGS).sandbox)
    with rp.Pool(workers=1) as pool:
        for runtime in "docker", "bubblewrap":
            (seen,) = work(pool, model, sh("cat /srv/app/prepared"), task=task, runtime=runtime)
            assert seen["stdout"] == "a b me\n"
