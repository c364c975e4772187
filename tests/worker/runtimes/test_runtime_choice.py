"""Which runtime a rollout gets, what is refused, and a runtime of the user's own."""

import asyncio
import os
import signal
from pathlib import Path

import pydantic
import pytest

import rollpool as rp
from support.model import calls
from support.processes import wait_until
from support.quiz import Question, Quiz, play
from support.sandboxes import Sleeper, Workshop, in_turn, require_bubblewrap, results, sh, work


class Risky(Question):
    sandbox: rp.Sandbox | None = rp.Sandbox(isolated=True, processes=7)


def test_a_task_class_that_needs_isolation_fails_the_job(pool, model):
    with pytest.raises(rp.PoolError, match=r"needs isolation.*'subprocess'.*'bubblewrap'"):
        play(pool, model.agent(), Risky())
    assert not model.requests


@pytest.mark.parametrize(
    ("sandbox", "named"),
    [
        ({"isolated": True}, "needs isolation"),
        ({"network": "closed"}, "a network policy"),
        ({"block": ["a.test"]}, "a network policy"),
        ({"image": "debian"}, "the image 'debian'"),
        ({"mounts": ["/usr"]}, "may not mount"),
        ({"cpus": 1e6}, "needs 1e+06 CPUs"),
        ({"memory_bytes": 1 << 60}, "bytes of memory"),
    ],
)
def test_one_task_that_cannot_be_served_is_refused_before_the_model(pool, model, sandbox, named):
    trace = play(pool, model.agent(retries={"runtime": 2}), Question(sandbox=sandbox))
    assert (trace.error.kind, trace.attempts) == ("runtime", 1) and named in trace.error.message
    assert not model.requests


def test_the_agents_sandbox_overrides_field_by_field(pool, model):
    step = sh("for i in {1..10}; do sleep 600 & done; wait")
    (result,) = work(pool, model, step, task=Risky(), sandbox=rp.Sandbox(isolated=False))
    assert "7 processes" in result["stderr"]


def test_a_missing_program_fails_the_job_with_the_way_out(model, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    ways = {"bubblewrap": "apt-get install", "docker": "or Podman", "apptainer": "its module"}
    with rp.Pool(workers=1) as pool:
        for runtime, way in ways.items():
            with pytest.raises(rp.PoolError, match=way):
                play(pool, model.agent(runtime=runtime))


def test_a_mount_may_not_expose_the_pools_folder(pool, model):
    require_bubblewrap()
    with pytest.raises(rp.PoolError, match="would expose the pool's own folder"):
        play(pool, model.agent(runtime="bubblewrap", sandbox=rp.Sandbox(mounts=["/"])))


@pytest.mark.parametrize(
    "fields",
    [
        {"image": "--privileged"},
        {"allow": ["https://a.test/"]},
        {"block": ["a.test:70000"]},
        {"mounts": ["relative"]},
        {"mounts": ["/a:/b"]},
        {"cpus": float("inf")},
    ],
)
def test_a_bad_sandbox_is_refused(fields):
    with pytest.raises(pydantic.ValidationError, match=next(iter(fields))):
        rp.Sandbox(**fields)


class Prepared(Question):
    def setup(self, runtime: rp.Runtime):
        assert runtime.run(["true"]).exit_code == 0


def test_subprocess_warns_once_and_only_when_the_agent_runs_code(model, capfd):
    with rp.Pool(workers=2) as pool:
        assert play(pool, model.agent(), Prepared()).status == "ok"
        assert "no sandbox" not in capfd.readouterr().err
        model.script = in_turn(sh("true"))
        assert len(list(pool.run(Workshop(), model.agent()))) == 4
    assert capfd.readouterr().err.count("no sandbox") == 1


class Child:
    def __init__(self, process):
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self.wait, self._pid = process.wait, process.pid

    async def stop(self):
        try:
            os.killpg(self._pid, signal.SIGKILL)
        except ProcessLookupError:
            return
        await self.wait()


class Hosted(rp.Runtime):
    def __init__(self, root, broken=None):
        self.root, self.broken, self.seen = root, broken, []

    async def start(self, name, sandbox):
        self.workdir = f"{self.root}/{name}"
        self.seen.append(name)
        os.mkdir(self.workdir)
        if self.broken == "start":
            raise KeyError("no capacity")

    async def stop(self):
        await self.write("stopped", str(len(self.seen)))

    async def background(self, command, *, env=None):
        if self.broken == "background":
            raise ConnectionResetError("the provider is down")
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE)
        options = {"cwd": self.workdir, "start_new_session": True, **pipes}
        return Child(await asyncio.create_subprocess_exec(*command, **options))

    async def read(self, path, *, max_bytes=1 << 20):
        return Path(self.workdir, path).read_bytes()

    async def write(self, path, data):
        Path(self.workdir, path).write_text(data)

    async def reach(self, port):
        return f"http://127.0.0.1:{port}"


class Keeping(Question):
    async def finalize(self, runtime: Hosted):
        assert runtime.broken is None
        await runtime.keep("out")


def test_a_users_runtime_is_copied_started_and_stopped_for_each_rollout(pool, model, tmp_path):
    agent, sleeper = model.agent(runtime=Hosted(tmp_path)), Sleeper()
    model.script = in_turn(sh(f"echo made | tee out; {sleeper.line} >/dev/null 2>&1 &"))
    for _ in range(2):
        trace = play(pool, agent, Keeping(), Workshop())
        assert results(trace)[0]["stdout"] == trace.artifacts["out"].content == "made\n"
    assert [path.read_text() for path in tmp_path.glob("*/stopped")] == ["1", "1"]
    wait_until(lambda: not sleeper.processes())  # This runtime kills it, and does not wait.


def test_a_rollout_that_needs_no_runtime_starts_none(pool, model, tmp_path):
    assert play(pool, model.agent(runtime=Hosted(tmp_path))).reward == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("broken", "said"), [("start", "no capacity"), ("background", "is down")])
def test_a_users_runtime_that_fails_is_a_fault_and_is_stopped(pool, model, tmp_path, broken, said):
    model.script = lambda request: calls(sh("true"))
    trace = play(pool, model.agent(runtime=Hosted(tmp_path, broken)), Question(), Workshop())
    assert trace.error.kind == "runtime" and said in trace.error.message
    assert list(tmp_path.glob("*/stopped"))


class Forgiving(Question):
    @rp.reward
    async def tests_pass(self, runtime: rp.Runtime) -> float:
        try:
            return (await runtime.run(["true"])).exit_code == 0
        except Exception:
            return 0


def test_a_grader_cannot_turn_a_runtime_fault_into_a_zero(pool, model, tmp_path):
    trace = play(pool, model.agent(runtime=Hosted(tmp_path, "background")), Forgiving())
    assert (trace.error.kind, trace.reward) == ("runtime", None)


def test_a_users_runtime_is_not_assumed_to_run_images(pool, model, tmp_path):
    agent = model.agent(runtime=Hosted(tmp_path), sandbox=rp.Sandbox(image="debian"))
    with pytest.raises(rp.PoolError, match=r"'debian'.*'Hosted'"):
        play(pool, agent, taskset=Quiz())
