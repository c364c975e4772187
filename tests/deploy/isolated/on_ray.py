"""A real Ray cluster: two nodes of one CPU each, of which one is the head."""

import contextlib
import os
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest
import ray

import rollpool as rp
from support.gpu_quiz import OnGpu
from support.holding import hold
from support.isolation import PATIENCE_S, call, until
from support.processes import Cluster, is_running
from support.quiz import Question, Quiz

HEAD = "127.0.0.1:6399"


class Machines(Cluster):
    def add(self, *flags):
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags]
        command += ["--num-cpus=1", "--node-ip-address=127.0.0.1", "--disable-usage-stats"]
        command += [f"--object-store-memory={80 << 20}", "--include-log-monitor=false"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]  # Or both hand out the same.
        lines = []
        for _ in range(4):  # Ray gives its own start 30 s, however busy the machine is.
            process = self.start(command, stderr=subprocess.STDOUT, start_new_session=True)
            for line in process.stdout:
                if "runtime started" in line:
                    return process
                lines.append(line)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError("".join(lines))


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    call("mount", "-t", "tmpfs", "none", "/srv")  # Sockets need a short path.
    os.environ["RAY_TMPDIR"] = "/srv"
    os.environ["RAY_ADDRESS"] = HEAD
    machines = Machines(tmp_path_factory.mktemp("ray"))
    try:
        machines.add("--head", "--port=6399", "--include-dashboard=false")
        machines.other = psutil.Process(machines.add("--address", HEAD).pid)
        yield machines
    finally:
        ray.shutdown()
        kill(psutil.Process().children(recursive=True))


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def cpus_asked_for():
    from ray.autoscaler.v2.sdk import get_cluster_status

    demands = get_cluster_status(HEAD).resource_demands.ray_task_actor_demand
    return sum(b.bundle["CPU"] * b.count for d in demands for b in d.bundles_by_count)


def test_nodes_follow_the_demand(machines, model):
    gate = hold(model)
    with rp.Pool(workers=1, nodes=rp.Elastic(0, 3, idle_s=1), capacity=2) as pool:
        assert pool.status()["nodes"] == []
        futures = [pool.submit(Quiz(), Question(), model.agent()) for _ in range(12)]
        until(lambda: gate.waiting == 4, "both machines to fill")
        until(lambda: cpus_asked_for() == 1, "Ray's autoscaler to hear of a third node")
        gate.open()
        assert [future.result(PATIENCE_S).reward for future in futures] == [1] * 12
        until(lambda: ray.available_resources().get("CPU") == 2, "the CPUs to be given back")
        until(lambda: cpus_asked_for() == 0 == len(pool.status()["nodes"]), "the request to end")


def test_nodes_that_cannot_start_end_the_pool_with_the_reason(machines, tmp_path):
    (tmp_path / "rollpool").mkdir()
    (tmp_path / "rollpool/__init__.py").write_text("raise ImportError('not installed here')")
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    broken = {"runtime_env": {"env_vars": {"PYTHONPATH": path}}}
    with pytest.raises(rp.PoolError, match=r"(?s)installed on every Ray node.*not installed here"):
        rp.Pool(workers=1, nodes=1, ray_options=broken).__enter__()
    with pytest.raises(rp.UsageError, match="num_cups"):
        rp.Pool(nodes=1, ray_options={"num_cups": 1}).__enter__()


def test_a_killed_machine_or_broker_costs_no_rollout(machines, model):
    gate = hold(model)
    with rp.Pool(workers=1, nodes=2, capacity=4) as pool:
        first = [psutil.Process(worker["pid"]) for worker in pool.status()["workers"]]
        [doomed] = [worker for worker in first if machines.other in worker.parents()]
        with pytest.raises(rp.PoolError, match=r"no node has .*gpu=1.*ray_options"):
            pool.submit(OnGpu(), Question(), model.agent()).result(PATIENCE_S)
        futures = [pool.submit(Quiz(), Question(), model.agent()) for _ in range(20)]
        until(lambda: gate.waiting == 8, "both machines to fill")

        kill([machines.other, *machines.other.children(recursive=True)])
        machines.add("--address", HEAD)

        def replaced():
            workers = pool.status()["workers"]
            fresh = doomed.pid not in [worker["pid"] for worker in workers]
            return fresh and [worker["in_flight"] for worker in workers] == [4, 4]

        until(replaced, "a new supervisor to take the lost one's place")
        os.kill(pool.status()["pid"], signal.SIGKILL)
        gate.open()
        traces = [future.result(PATIENCE_S) for future in futures]
        assert Counter((t.status, t.reward) for t in traces) == {("ok", 1): 20}
        status = pool.status()
        last = [psutil.Process(p["pid"]) for p in (status, *status["workers"])]
    until(lambda: not any(map(is_running, last)), "the pool's processes to end")
    until(lambda: ray.available_resources().get("CPU") == 2, "the CPUs to be given back")
