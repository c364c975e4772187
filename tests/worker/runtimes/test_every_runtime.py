"""What all built-in runtimes promise."""

import os
import signal
import subprocess

import psutil
import pytest

import rollpool as rp
from support.model import calls
from support.processes import wait_until
from support.quiz import Question, play
from support.sandboxes import Sleeper, Workshop, fetch, in_turn, results, sh, work


def test_commands_share_a_folder_and_see_none_of_the_workers_variables(anywhere, model):
    _, ran, read, variables = work(
        anywhere.pool,
        model,
        ("write", {"path": "-a b/$(x);'", "text": "one "}),
        sh(
            "cat ./-a*/* /dev/stdin >out; echo $X >/dev/stderr; exit 3", input="two", env={"X": "é"}
        ),
        ("read", {"path": "out"}),
        sh("env"),
        **anywhere(),
    )
    assert (ran["exit_code"], ran["stderr"], read) == (3, "é\n", "one two")
    assert "PATH=" in variables["stdout"] and "WORKERS_SECRET" not in variables["stdout"]


def test_what_the_policy_gets_wrong_is_a_result(anywhere, model):
    hung, flooded, stranger, missing, long, pipe = work(
        anywhere.pool,
        model,
        sh("trap '' TERM; sleep 600", timeout=0.2),
        sh("mkfifo pipe; seq 100 >long; yes", max_output_bytes=1000),
        sh("kill -9 $$"),
        *(("read", {"path": path}) for path in ("missing", "long", "pipe")),
        **anywhere(),
    )
    assert hung["timed_out"] and stranger["exit_code"] == 137
    assert flooded["truncated"] and flooded["stdout"] == "y\n" * 500
    assert "FileNotFoundError" in missing and "limit of 100 bytes" in long and "regular" in pipe


def test_links_do_not_lead_outside(anywhere, model, tmp_path):
    (tmp_path / "answers").write_text("the answers")
    _, through_file, through_folder, *_ = work(
        anywhere.pool,
        model,
        sh(f"ln -s {tmp_path}/answers file; ln -s {tmp_path} folder"),
        ("read", {"path": "file"}),
        ("read", {"path": "folder/answers"}),
        ("write", {"path": "file", "text": "spoilt"}),
        ("write", {"path": "folder/new", "text": "planted"}),
        **anywhere(),
    )
    assert through_file.startswith("Error") and through_folder.startswith("Error")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "answers": "the answers"
    }


class Graded(Question):
    service: str

    async def setup(self, runtime: rp.Runtime):
        await runtime.run(["bash", "-c", f"{self.service} & echo $! >service"])

    @rp.reward
    async def survivors(self, runtime: rp.Runtime) -> float:
        line = "kill -0 $(cat service) && ! kill -0 $(cat daemon)"
        return (await runtime.run(["bash", "-c", line])).exit_code == 0


def test_the_agents_processes_end_before_grading_and_those_of_setup_after(anywhere, model):
    service, daemon = Sleeper(), Sleeper()
    model.script = in_turn(sh(f"{daemon.daemon} echo $! >daemon"), sh("kill -0 $(cat daemon)"))
    task = Graded(service=service.line)
    trace = play(anywhere.pool, model.agent(**anywhere()), task, Workshop())
    assert results(trace)[1]["exit_code"] == 0
    assert trace.rewards["survivors"] == 1
    assert not service.processes()


@pytest.mark.parametrize(
    ("limit", "line", "named"),
    [
        ({"memory_bytes": 40 << 20}, "x=$(yes | head -c 90000000); sleep 600; :", "of memory"),
        ({"processes": 5}, "for i in {1..10}; do sleep 600 & done; wait", "5 processes"),
        (
            {"disk_bytes": 1 << 20},
            "for i in {1..4}; do head -c 500000 /dev/zero >$i; done; sleep 600",
            "of disk",
        ),
    ],
    ids=["memory", "processes", "disk"],
)
def test_using_up_the_sandbox_is_scored(anywhere, model, limit, line, named):
    killed, after = work(anywhere.pool, model, sh(line), sh("echo alive"), **anywhere(**limit))
    assert killed["exit_code"] == 137 and named in killed["stderr"]
    assert after["stdout"] == "alive\n"


def test_memory_may_be_reserved_far_beyond_the_limit(anywhere, model):
    (result,) = work(
        anywhere.pool, model, sh("ulimit -d; ulimit -v"), **anywhere(memory_bytes=1 << 28)
    )
    assert result["stdout"].split() == ["unlimited"] * 2  # As AddressSanitizer needs.


def test_a_port_of_the_workers_can_be_reached(anywhere, model):
    steps = ("forward", {"port": model.port}), sh(fetch("$(cat port)"))
    assert "no such route" in work(anywhere.pool, model, *steps, **anywhere())[1]["stdout"]


def test_a_killed_sandbox_is_a_runtime_error(anywhere, model):
    sleeper = Sleeper()
    model.script = in_turn(sh(f"exec {sleeper.line}"))
    future = anywhere.pool.submit(Workshop(), Question(), model.agent(**anywhere()))
    wait_until(sleeper.processes)[0].parent().kill()
    trace = future.result(240)
    assert (trace.error.kind, trace.reward) == ("runtime", None)
    wait_until(lambda: not sleeper.processes())


def test_a_cancelled_rollout_leaves_no_process(anywhere, model):
    sleeper = Sleeper()
    model.script = in_turn(sh(f"{sleeper.daemon} sleep 600"))
    future = anywhere.pool.submit(Workshop(), Question(), model.agent(**anywhere()))
    wait_until(sleeper.processes)
    future.cancel()
    wait_until(lambda: not sleeper.processes())


def test_a_killed_worker_leaves_nothing_and_its_rollout_goes_on(anywhere, model, cluster, tmp_path):
    (temporary := tmp_path / "t").mkdir()
    sleeper, gate = Sleeper(), model.gate()

    async def script(request):
        if request.turn == 1:
            return calls(sh(f"mkdir -p a/b; touch a/b/trace-of-it; chmod 0 a/b; {sleeper.daemon}"))
        await gate.wait()
        return "42"

    def containers():
        command = ["podman", "ps", "--all", "--quiet", "--filter=label=rollpool.worker"]
        return anywhere.name == "docker" and subprocess.check_output(command, env=env).split()

    model.script = script
    env = os.environ | anywhere.env | {"TMPDIR": str(temporary)}
    cluster.broker()
    node = cluster.node(env=env)
    (worker,) = cluster.workers(1)
    with rp.Pool.connect(cluster.address) as pool:
        future = pool.submit(Workshop(), Question(), model.agent(**anywhere()))
        wait_until(lambda: gate.waiting, "the second call", 240)
        (first,) = wait_until(sleeper.processes)
        assert anywhere.name != "docker" or containers()
        os.kill(worker["pid"], signal.SIGKILL)
        wait_until(lambda: first not in sleeper.processes())
        gate.open()
        assert future.result(240).reward == 1
    wait_until(
        lambda: not any(name == "trace-of-it" for *_, names in os.walk(temporary) for name in names)
    )
    wait_until(lambda: not containers() and not sleeper.processes())
    wait_until(lambda: len(psutil.Process(node.pid).children(recursive=True)) == 2)
    wait_until(lambda: not list(temporary.glob("rollpool-work-*")))
