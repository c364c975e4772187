import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from misdeeds import Anything, Crowd

import rollpool as rp
from rollpool_worker.board import Board, announce_closing
from support.processes import is_running, wait_until
from support.quiz import play

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="daemons are traced on Linux only"),
]

DAEMON = "setsid sleep 100 >/dev/null 2>&1 & echo $!"


class Starter(rp.Task):
    prompt: str = "starter"
    folder: str

    def setup(self):
        pids = [
            os.getpid(),
            subprocess.Popen(["sleep", "100"]).pid,
            subprocess.Popen(["sleep", "100"], start_new_session=True).pid,
            int(subprocess.check_output(DAEMON, shell=True)),
            int(subprocess.check_output(DAEMON, shell=True, env={"PATH": os.defpath})),
        ]
        Path(self.folder).mkdir(exist_ok=True)
        Path(self.folder, "pids").write_text(json.dumps(pids))


def start_processes(pool, model, folder):
    assert play(pool, model.agent(), Starter(folder=str(folder))).status == "ok"
    return started_in(folder)


def started_in(folder):
    worker, *started = map(psutil.Process, json.loads((folder / "pids").read_text()))
    return worker, started


def await_gone(processes):
    wait_until(lambda: not any(map(is_running, processes)), "the processes to end")


def test_what_a_dead_worker_started_is_killed_and_nothing_else(model, tmp_path):
    gate = model.gate()

    async def script(request):
        await gate.wait()
        return "42"

    model.script = script
    with rp.Pool(workers=2, capacity=1) as pool:
        folders = [tmp_path / "one", tmp_path / "other"]
        futures = [pool.submit(Anything(), Starter(folder=str(f)), model.agent()) for f in folders]
        wait_until(lambda: gate.waiting == 2, "both workers to start processes")
        gate.open()
        assert [future.result(60).status for future in futures] == ["ok", "ok"]
        (victim, doomed), (_, spared) = map(started_in, folders)
        victim.kill()

        await_gone(doomed)
        assert all(map(is_running, spared))
    await_gone(spared)


def test_a_killed_template_or_supervisor_leaves_nothing(connect, cluster, model, tmp_path):
    pool = connect()
    worker, started = start_processes(pool, model, tmp_path)
    crowd = Crowd(pool, model, tmp_path)
    worker.parent().kill()
    await_gone([worker, *started])
    crowd.finish()

    worker, started = start_processes(pool, model, tmp_path)
    template = worker.parent()
    folder = template.cmdline()[-1]
    assert os.path.isdir(folder)
    cluster.supervisor.send_signal(signal.SIGKILL)

    await_gone([template, worker, *started])
    assert not os.path.exists(folder)


def test_many_workers_start_together_each_on_a_port_it_holds(cluster):
    cluster.broker()
    cluster.node(workers=32)

    for worker in cluster.workers(32):
        sockets = psutil.Process(worker["pid"]).net_connections("tcp")
        assert [s.laddr.port for s in sockets if s.status == "LISTEN"] == [worker["port"]]
    assert cluster.status()["workers_lost"] == 0


def test_a_worker_whose_node_is_closing_starts_no_rollout(model, tmp_path):
    with rp.Pool(workers=1) as pool:
        first = start_processes(pool, model, tmp_path)[0]
        (page,) = (m.path for m in first.memory_maps() if m.path.endswith(".board"))
        announce_closing([Board(Path(page))])
        assert start_processes(pool, model, tmp_path)[0] != first
