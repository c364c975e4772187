"""The core must run on a Mac. No Mac is at hand, so Linux's own calls are hidden in its place."""

import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest

import rollpool as rp
from support.agents import PLAIN_AGENT, Doubling, steps
from support.processes import is_running, rollpool, wait_until
from support.quiz import Question, play, tool_results

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the other tests show it here"),
]


@pytest.fixture(autouse=True)
def not_linux(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    shutil.copy(Path(__file__).with_name("not_linux.py"), site / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


class Mortal(Question):
    @rp.metric
    async def worker(self) -> float:
        assert not hasattr(os, "sched_getaffinity")
        return os.getpid()


def test_a_cluster_runs_a_program_ends_its_children_and_replaces_a_worker(cluster, model, tmp_path):
    model.script = steps(
        ("shell", {"command": "sleep 100 >/dev/null 2>&1 & echo $!"}), ("double", {"number": 21})
    )
    agent = model.agent(harness=rp.Command(PLAIN_AGENT))
    cluster.broker("--state", tmp_path / "state")
    cluster.node()
    with rp.Pool.connect(cluster.address) as pool:
        first = play(pool, agent, Mortal(), Doubling())
        assert (first.error, first.reward) == (None, 1)
        sleeper, doubled = map(int, tool_results(first))
        assert doubled == 42
        wait_until(lambda: not is_running(sleeper), "the program's child to be ended")

        psutil.Process(int(first.metrics["worker"])).kill()
        second = play(pool, agent, Mortal(), Doubling())
        assert (second.error, second.reward) == (None, 1)
        assert second.metrics != first.metrics


class Stuck(Question):
    @rp.metric
    async def never(self) -> float:
        time.sleep(600)
        return 0


def test_a_blocked_worker_is_replaced_and_none_outlives_its_node(cluster, model):
    cluster.broker()
    node = cluster.node(env=os.environ | {"TMPDIR": str(cluster.folder)})  # Nobody will clear it.
    with rp.Pool.connect(cluster.address) as pool:
        assert play(pool, model.agent(), Stuck(timeouts={"scoring": 1})).error.kind == "timeout"

        first = psutil.Process(int(play(pool, model.agent(), Mortal()).metrics["worker"]))
        first.suspend()  # So it cannot leave by itself.
        first.parent().kill()
        wait_until(lambda: not is_running(first), "the supervisor to end the orphan")

        second = psutil.Process(int(play(pool, model.agent(), Mortal()).metrics["worker"]))
        psutil.Process(node.pid).suspend()
        second.parent().kill()
        node.kill()
        wait_until(lambda: not is_running(second), "the orphan to end itself")


def test_a_run_with_its_own_pool_and_a_grader_process(model, tmp_path):
    model.script = lambda _: r"\boxed{\frac{84}{2}}"
    (tmp_path / "tasks.csv").write_text("prompt,answer\nsix sevens?,42\n")
    command = f"run tasks.csv --set grader=math --model m --base-url {model.agent().base_url}"
    done = rollpool(*shlex.split(command), "--out", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [trace.reward for trace in rp.read_traces(tmp_path / "out")] == [1]
