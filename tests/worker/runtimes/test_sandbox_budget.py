"""Sharing a node among sandboxes, and a rollout's folder among its attempts."""

import asyncio
import os
import signal
import sys
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import pytest

import rollpool as rp
from rollpool_broker.core.monitor.bottleneck import diagnose
from rollpool_worker.runtimes import budget
from rollpool_worker.runtimes.node_files import SandboxNode
from rollpool_worker.runtimes.node_share import NodeShare
from rollpool_worker.runtimes.subprocess_runtime import Subprocess
from rollpool_worker.usercode.clock import Clock, Expired, Scope
from support.holding import hold
from support.model import calls
from support.processes import wait_until
from support.quiz import Question, Quiz, play
from support.sandboxes import Sleeper, Workshop, in_turn, results, sh

pytestmark = pytest.mark.slow

WHOLE_NODE = rp.Sandbox(memory_bytes=300 << 20)


@pytest.fixture(autouse=True)
def one_cpu(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "500")


class Alone(Question):
    """Fails if another holds the same folder at the same time."""

    folder: str

    async def setup(self, runtime: rp.Runtime):
        os.mkdir(self.folder)
        await runtime.run(["true"])

    async def finalize(self):
        os.rmdir(self.folder)


class NeverReady(Question):
    async def setup(self):
        await asyncio.Event().wait()


def test_workers_share_one_budget_and_waiting_uses_up_no_deadline(model, tmp_path):
    gate = hold(model)
    task = Alone(folder=str(tmp_path / "held"), sandbox=WHOLE_NODE, timeouts={"setup": 6})
    with rp.Pool(workers=2) as pool:
        futures = [pool.submit(Workshop(), task, model.agent()) for _ in range(12)]
        wait_until(lambda: gate.waiting, "the first to get the node")
        # The others wait for longer than their deadline.
        assert play(pool, model.agent(), NeverReady(timeouts={"setup": 7}), Quiz()).error
        assert gate.waiting == 1
        gate.open()
        traces = [future.result(60) for future in futures]
    assert [trace.error for trace in traces] == [None] * 12
    assert max(trace.span.sandbox_s for trace in traces) > 6
    assert diagnose([trace.span for trace in traces]).limit == "sandboxes"


def test_sandboxes_that_wait_for_the_model_hold_no_cpu_and_reserve_no_disk(model):
    gate, task = hold(model), Question(sandbox=rp.Sandbox(cpus=1, disk_bytes=1 << 50))
    with rp.Pool(workers=2) as pool:
        futures = [pool.submit(Workshop(), task, model.agent()) for _ in range(8)]
        wait_until(lambda: gate.waiting == 8, "all to be running")
        gate.open()
        assert [future.result(60).reward for future in futures] == [1] * 8


@pytest.mark.parametrize("harness", ["tools", "bash"])
def test_commands_take_turns_at_the_cpus_and_their_wait_uses_up_no_limit(model, tmp_path, harness):
    gate, line = model.gate(), f"mkdir {tmp_path}/cpu && sleep 1 && rmdir {tmp_path}/cpu && echo ok"
    bash = "bash", {"command": line, "timeout": 4}
    steps = in_turn(sh(line, timeout=4) if harness == "tools" else bash)

    async def script(request):
        await gate.wait()
        return steps(request)

    model.script = script
    agent = model.agent(harness=harness, timeouts={"tool": 4}, sandbox=rp.Sandbox(cpus=1))
    with rp.Pool(workers=2) as pool:
        futures = [pool.submit(Workshop(), Question(), agent) for _ in range(7)]
        wait_until(lambda: gate.waiting == 7)
        gate.open()
        traces = [future.result(60) for future in futures]
    outputs = [result for trace in traces for result in results(trace)]
    assert [each if harness == "bash" else each["stdout"] for each in outputs] == ["ok\n"] * 7
    assert max(trace.span.sandbox_s for trace in traces) > 4


async def test_a_deadline_that_begins_during_a_wait_for_the_node_stands_still_too():
    def let_pass(seconds):
        for _ in range(seconds * 10):
            clock.advance(0.1)

    clock, expired = Clock(), []
    with suppress(Expired), ExitStack() as stack:
        with clock.paused(lease=7):
            call = stack.enter_context(Scope(clock, 2))
            call.lease = 7
            let_pass(10)
        for _ in range(3):
            let_pass(1)
            expired.append(call.expired)
        await asyncio.sleep(0)
    assert (expired[0], expired[-1]) == (False, True)


class Meeting(Question):
    """Its two sandboxes each run a command that ends only once the other's has begun."""

    folder: str

    async def setup(self, runtime: rp.Runtime):
        other, line = await runtime.fresh(), 'touch "$0"; until test -e "$1"; do sleep 0.02; done'
        one, two = f"{self.folder}/one", f"{self.folder}/two"
        await asyncio.gather(
            runtime.run(["sh", "-c", line, one, two], timeout=20, check=True),
            other.run(["sh", "-c", line, two, one], timeout=20, check=True),
        )


def test_a_rollout_never_waits_for_the_cpus_that_it_holds_itself(model, tmp_path):
    with rp.Pool(workers=1) as pool:
        task = Meeting(folder=str(tmp_path), sandbox=rp.Sandbox(cpus=1))
        assert play(pool, model.agent(), task).error is None


async def test_measured_use_keeps_new_sandboxes_out_and_lets_one_command_run(tmp_path):
    one, other = budget.NodeBudget(tmp_path, "one"), budget.NodeBudget(tmp_path, "other")
    one.cpus.change(measured=1000)
    admission = asyncio.create_task(other.admit(0))
    await asyncio.sleep(0)
    assert not admission.done()
    assert other.cpus.take_at_once(500) and not one.cpus.take_at_once(500)
    one.cpus.change(measured=-900)
    await admission
    assert one.cpus.take_at_once(500)


async def test_a_sandbox_counts_for_what_its_programs_are_measured_to_use(tmp_path):
    node = SandboxNode(tmp_path, "worker")
    runtime, share = Subprocess(node), NodeShare(node.budget, rp.Sandbox(cpus=1), 1, nullcontext)
    runtime.folder.mkdir(parents=True)
    await runtime.start(tmp_path.name, rp.Sandbox())
    try:
        await share.admit(runs_program=True)
        assert node.budget.cpus.is_busy()
        share.measure(runtime.channel)
        await node.budget.admit(0)  # It has turned out to be idle.
        before = await runtime.channel.ask("cpu_time")
        await runtime.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: 0"])
        assert 250 < await runtime.channel.ask("cpu_time") - before < 1000
    finally:
        share.release()
        await runtime.stop()


def test_a_node_that_joins_a_backlog_takes_what_the_first_could_not_start(model, cluster):
    gate = hold(model)
    cluster.broker()
    cluster.node()
    with rp.Pool.connect(cluster.address) as pool:
        task = Question(sandbox=WHOLE_NODE)
        futures = [pool.submit(Workshop(), task, model.agent()) for _ in range(6)]
        wait_until(lambda: gate.waiting == 1)
        assert (status := pool.status())["queued"] == 5 and status["demand"] == 6
        cluster.node()
        wait_until(lambda: gate.waiting == 2, "the second node to start one")
        gate.open()
        assert len({future.result(60).span.worker for future in futures}) == 2


def test_the_room_of_a_killed_worker_is_given_back(model, cluster):
    gate = model.gate()

    async def script(request):
        await gate.wait()
        return "42"

    model.script = script
    cluster.broker()
    cluster.node()
    (worker,) = cluster.workers(1)
    with rp.Pool.connect(cluster.address) as pool:
        future = pool.submit(Workshop(), Question(sandbox=WHOLE_NODE), model.agent())
        wait_until(lambda: gate.waiting)
        os.kill(worker["pid"], signal.SIGKILL)
        gate.open()
        assert future.result(60).reward == 1


def test_a_slurm_allocation_bounds_the_budget():
    assert budget.measure() == (1000, 400 << 20)


async def test_small_sandboxes_do_not_pass_a_large_one_that_waits(tmp_path):
    one, other = budget.Resource(tmp_path, "one", 1000), budget.Resource(tmp_path, "other", 1000)
    small, large = 400, 1000
    await one.take(small)
    first, second = asyncio.create_task(other.take(large)), asyncio.create_task(one.take(small))
    await asyncio.sleep(0)
    assert not first.done() and not second.done()
    one.change(held=-small)
    await first
    assert not second.done()
    other.change(held=-large)
    await second


async def test_starts_are_paced_across_workers(tmp_path):
    nodes, starting, most = [SandboxNode(tmp_path, name) for name in "abc"], set(), 0

    async def start(node):
        nonlocal most
        async with node.turn_to_start():
            starting.add(asyncio.current_task())
            await asyncio.sleep(0)
            most = max(most, len(starting))
            starting.remove(asyncio.current_task())

    await asyncio.gather(*map(start, nodes * 3))
    assert most == 2


def test_an_attempt_takes_the_folder_of_a_frozen_one_which_then_does_it_no_harm(model, cluster):
    gate, sleeper = model.gate(), Sleeper()

    async def script(request):
        if request.turn == 1:
            return calls(sh(f"pwd -P | tee -a log; echo $TMPDIR; {sleeper.line} &"))
        await gate.wait()
        return calls(sh("cat log")) if request.turn == 2 else "42"

    model.script = script
    cluster.broker()
    supervisor = cluster.node()
    (frozen,) = cluster.workers(1)
    with rp.Pool.connect(cluster.address) as pool:
        future = pool.submit(Workshop(), Question(), model.agent())
        wait_until(lambda: gate.waiting)
        (first,) = wait_until(sleeper.processes)
        cluster.node()
        cluster.workers(2)
        supervisor.send_signal(signal.SIGSTOP)  # Or it would kill its frozen worker.
        os.kill(frozen["pid"], signal.SIGSTOP)
        wait_until(lambda: gate.waiting == 2, "the second attempt", 60)
        wait_until(lambda: first not in sleeper.processes())
        os.kill(frozen["pid"], signal.SIGCONT)
        os.kill(frozen["pid"], signal.SIGUSR2)  # It tears its own attempt down, and leaves.
        wait_until(lambda: not Path(f"/proc/{frozen['pid']}").exists())
        gate.open()
        before, after = results(future.result(60))
    folder, temporary = before["stdout"].split()
    assert after["stdout"] == f"{folder}\n" and Path(temporary).is_relative_to(folder)
    assert not list(Path(folder).parent.glob(f"{Path(folder).name}*"))


def test_two_runs_with_one_rollout_id_do_not_share_a_folder(model):
    gate, steps = model.gate(), in_turn(sh("echo mine >>log; cat log"))

    async def script(request):
        await gate.wait()
        return steps(request)

    model.script = script
    with rp.Pool(workers=1) as one, rp.Pool(workers=1) as other:
        futures = [p.submit(Workshop(), Question(), model.agent(), id="same") for p in (one, other)]
        wait_until(lambda: gate.waiting == 2)
        gate.open()
        assert [results(f.result(60))[0]["stdout"] for f in futures] == ["mine\n"] * 2
