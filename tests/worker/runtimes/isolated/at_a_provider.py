"""What only hosted runtimes promise. test_hosted.py runs this where only loopback exists."""

import asyncio
import hashlib
import itertools
import os
import signal
import sys
from pathlib import Path

import pytest
from aiohttp import web

import rollpool as rp
from support.model import calls
from support.processes import wait_until
from support.provider import KEY
from support.quiz import Question, play
from support.sandboxes import Workshop, in_turn, sh, work

IMAGE = {"image": "example.test/image"}


@pytest.fixture(autouse=True)
def calm(provider):
    yield
    provider.refuse = provider.lose = lambda request: None


def modal_env(provider):
    return provider.env | {
        "PYTHONPATH": str(Path(__file__).with_name("mock_modal")),
        "MODAL_SERVER_URL": provider.url,
        "MODAL_TOKEN_ID": "ak-0123456789",
        "MODAL_TOKEN_SECRET": "as-0123456789",
    }


def refusing(times, status, matches):
    count = itertools.count()
    return lambda request: (
        web.json_response({"message": "not now"}, status=status)
        if matches(request) and next(count) < times
        else None
    )


def test_a_sandbox_has_labels_a_lifetime_and_room_and_is_removed(anywhere, provider, model):
    needs = anywhere(cpus=512.5, memory_bytes=1 << 40, disk_bytes=1 << 20)  # Beyond any node's.
    (seen,) = work(anywhere.pool, model, sh("cat /proc/*/environ /proc/*/cmdline"), **needs)
    asked = provider.asked[-1]
    assert {"rollpool.worker", "rollpool.rollout"} <= set(asked["labels"])
    assert (asked["ttlMinutes"], asked["networkBlockAll"], asked.get("public")) == (10, True, None)
    assert (asked["cpu"], asked["memory"], asked["disk"]) == (513, 1025, 1)
    assert "PATH=" in seen["stdout"] and KEY not in seen["stdout"] + str(asked)
    assert not provider.boxes


class Serving(Question):
    @rp.reward
    async def answers(self, runtime: rp.Runtime) -> float:
        server = await runtime.background([sys.executable, "-um", "http.server", "-b", "127.0.0.1"])
        await server.stdout.readline()
        reader, writer = await asyncio.open_unix_connection(await runtime.expose(8000))
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        return b"Directory listing" in await reader.read()


def test_the_worker_reaches_a_port_inside(anywhere, model):
    trace = play(anywhere.pool, model.agent(**anywhere()), Serving())
    assert trace.rewards["answers"] == 1, trace.error


class Copying(Question):
    @rp.reward
    async def whole(self, runtime: rp.Runtime) -> float:
        data = hashlib.shake_128().digest(14 << 20)
        await runtime.write("big", data)
        counted = await runtime.run(["seq", "900000"])
        assert counted.stdout == "".join(f"{n}\n" for n in range(1, 900001))
        return await runtime.read("big") == data


def test_bytes_arrive_once_and_whole_through_lost_replies_and_rate_limits(
    anywhere, provider, model
):
    count = itertools.count(1)
    provider.lose = lambda _: web.Response(status=502) if next(count) % 5 == 0 else None
    provider.refuse = refusing(2, 429, lambda request: request.path.endswith("/exec"))
    trace = play(anywhere.pool, model.agent(**anywhere()), Copying())
    assert trace.rewards["whole"] == 1, trace.error
    assert next(count) > 10


def test_a_sandbox_that_the_provider_ends_is_a_runtime_error(anywhere, provider, model):
    model.script = in_turn(sh("touch /started; sleep 600"))
    future = anywhere.pool.submit(Workshop(), Question(), model.agent(**anywhere()))
    (id,) = wait_until(
        lambda: [i for i, box in [*provider.boxes.items()] if (box.root / "started").exists()]
    )
    provider.run(provider.remove(id))
    trace = future.result(240)
    assert (trace.error.kind, trace.reward) == ("runtime", None)


def test_a_key_that_the_provider_echoes_is_in_no_error_or_log(provider, model, monkeypatch, capfd):
    for name, value in (provider.env | {"DAYTONA_API_KEY": "dtn_a-wrong-key"}).items():
        monkeypatch.setenv(name, value)
    with rp.Pool(workers=1) as pool:
        agent = model.agent(runtime="daytona", sandbox=IMAGE)
        trace = play(pool, agent, Question(), Workshop())
    assert "unknown key Bearer [secret]" in trace.error.message
    assert "a-wrong-key" not in trace.error.message + "".join(capfd.readouterr())


def test_modals_rate_limit_is_waited_out_beyond_the_setup_timeout(provider, model, monkeypatch):
    for name, value in modal_env(provider).items():
        monkeypatch.setenv(name, value)
    provider.refuse = refusing(8, 429, lambda request: request.path == "/sandbox")
    agent = {"runtime": "modal", "sandbox": IMAGE | {"cpus": 0.5}, "timeouts": {"setup": 7}}
    with rp.Pool(workers=1) as pool:
        (result,) = work(pool, model, sh("wc -c", input="x" * 100_000), **agent)
    asked = provider.asked[-1]
    assert result["stdout"] == "100000\n" and not provider.boxes
    assert (asked["idle_timeout"], asked["timeout"], asked["cpu"]) == (600, 86400, [0.5, 0.5])
    assert asked["networkBlockAll"] and not asked["exposed"]


@pytest.mark.parametrize("runtime", ["daytona", "modal"])
def test_a_killed_workers_sandboxes_are_removed_and_no_others(provider, model, cluster, runtime):
    gate = model.gate()

    async def script(request):
        if request.turn == 1:
            return calls(sh("true"))
        await gate.wait()
        return "42"

    model.script = script
    cluster.broker()
    cluster.node(env=os.environ | (modal_env(provider) if runtime == "modal" else provider.env))
    (worker,) = cluster.workers(1)
    with rp.Pool.connect(cluster.address) as pool:
        future = pool.submit(Workshop(), Question(), model.agent(runtime=runtime, sandbox=IMAGE))
        wait_until(lambda: gate.waiting, "the second call", 240)
        (first,) = provider.boxes
        os.kill(worker["pid"], signal.SIGKILL)
        wait_until(lambda: provider.boxes and first not in provider.boxes, "a new sandbox", 240)
        gate.open()
        assert future.result(240).reward == 1
    assert not provider.boxes
