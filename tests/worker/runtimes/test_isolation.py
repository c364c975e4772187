"""Files, processes and the network of the runtimes that isolate. Servers are the tests' own."""

import ipaddress
import os
from pathlib import Path

import pytest

import rollpool as rp
from rollpool_worker.runtimes.network import Policy
from support.model import ScriptedModel
from support.quiz import Question, play
from support.sandboxes import Workshop, fetch, sh, work

PROXY = "${http_proxy##*:}"


def test_only_what_is_mounted_can_be_seen_and_none_of_it_changed(isolating, model, tmp_path):
    (tmp_path / "key").write_text("secret")
    (shown := tmp_path / "shown").mkdir()
    (shown / "file").write_text("public")
    seen, changed, processes, survived = work(
        isolating.pool,
        model,
        sh(f"cat {shown}/file {tmp_path}/key"),
        sh(f"echo spoilt >{shown}/file"),
        sh(f"cat /proc/{os.getpid()}/cmdline"),
        sh("kill -9 1; kill -INT 1; echo alive"),
        **isolating(mounts=[str(shown)]),
    )
    assert seen["stdout"] == (shown / "file").read_text() == "public"
    assert "Read-only" in changed["stderr"] or isolating.name == "daytona"  # That has a copy.
    assert processes["stdout"] != Path("/proc/self/cmdline").read_text()
    assert survived["stdout"] == "alive\n"


def test_the_network_is_closed_unless_opened(isolating, model):
    (closed,) = work(isolating.pool, model, sh(fetch(model.port)), **isolating())
    assert "refused" in closed["stderr"]
    if isolating.name != "docker":  # There, an open network has a loopback of its own.
        (opened,) = work(isolating.pool, model, sh(fetch(model.port)), **isolating(network="open"))
        assert "no such route" in opened["stdout"]


def test_a_program_reaches_the_model_and_its_tools_from_a_closed_network(isolating, model):
    program = r"""
    post() {
        port=${OPENAI_BASE_URL##*:}
        exec 3<>/dev/tcp/127.0.0.1/${port%%/*}
        printf 'POST %s HTTP/1.0\r\nHost: 127.0.0.1\r\n' $1 >&3
        printf 'Authorization: Bearer %s\r\n' $OPENAI_API_KEY >&3
        printf 'Accept: application/json, text/event-stream\r\n' >&3
        printf 'Content-Type: application/json\r\n' >&3
        printf 'Content-Length: %s\r\n\r\n%s' ${#2} "$2" >&3
        cat <&3
    }
    post /mcp '{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}' | grep forward &&
    post /v1/chat/completions '{"model": "m", "messages": [{"role": "user", "content": "hi"}]}'
    """
    agent = model.agent(harness=rp.Command(["bash", "-c", program]), **isolating(network="closed"))
    trace = play(isolating.pool, agent, Question(), Workshop())
    assert trace.reward == 1, trace.error


def test_the_proxy_obeys_the_lists_and_is_the_only_way_out(isolating, model):
    with ScriptedModel() as blocked:
        tunnel = (
            f"exec 3<>/dev/tcp/127.0.0.1/{PROXY}; printf 'CONNECT localhost:%s HTTP/1.1\\r\\n\\r\\n"
            "GET / HTTP/1.0\\r\\n\\r\\n' PORT >&3; cat <&3"
        )
        ran = work(
            isolating.pool,
            model,
            sh(fetch(PROXY, f"http://127.0.0.1:{model.port}/")),
            sh(tunnel.replace("PORT", str(model.port))),
            sh(fetch(PROXY, f"http://127.0.0.1:{blocked.port}/")),
            sh(tunnel.replace("PORT", str(blocked.port))),
            sh(fetch(PROXY, "nonsense")),
            sh(fetch(model.port)),
            **isolating(
                allow=["127.0.0.1", f"localhost:{model.port}"], block=[f"127.0.0.1:{blocked.port}"]
            ),
        )
    plain, tunnelled, by_block, by_allow, nonsense, direct = (result["stdout"] for result in ran)
    assert "no such route" in plain and "no such route" in tunnelled
    assert "403 Forbidden" in by_block and "403 Forbidden" in by_allow
    assert "400 Bad Request" in nonsense and direct == ""


def test_a_block_list_alone_does_not_open_the_workers_machine(isolating, model):
    step = sh(fetch(PROXY, f"http://localhost:{model.port}/"))
    (result,) = work(isolating.pool, model, step, **isolating(block=["blocked.test"]))
    assert "403 Forbidden" in result["stdout"]


@pytest.mark.heavy
def test_apptainer_fetches_an_image_once_for_all_workers(
    apptainer_setup, model, monkeypatch, tmp_path
):
    env, image = apptainer_setup
    monkeypatch.setenv("PATH", env["PATH"])
    (source := tmp_path / "image.tar").symlink_to(image.partition(":")[2])
    agent = model.agent(runtime="apptainer", sandbox=rp.Sandbox(image=f"docker-archive:{source}"))
    with rp.Pool(workers=2) as pool:
        assert play(pool, agent, taskset=Workshop()).reward == 1
        source.unlink()
        assert [trace.reward for trace in pool.run(Workshop(), agent)] == [1] * 4
        missing = rp.Sandbox(image=f"docker-archive:{tmp_path}/other.tar")
        trace = play(pool, agent.model_copy(update={"sandbox": missing}), taskset=Workshop())
    assert trace.error.kind == "runtime" and "cannot get" in trace.error.message


@pytest.mark.parametrize(
    ("lists", "host", "address", "permitted"),
    [
        ({"allow": ["*.a.test"]}, "b.a.test", "93.0.0.1", True),
        ({"allow": ["*.a.test"]}, "ba.test", "93.0.0.1", False),
        ({"allow": ["*.a.test"]}, "b.a.test", "10.0.0.1", False),
        ({"allow": ["A.test."]}, "a.test", "10.0.0.1", True),
        ({"allow": ["a.test:443"]}, "a.test", "93.0.0.1", False),
        ({"allow": ["10.0.0.0/8"]}, "10.1.2.3", "10.1.2.3", True),
        ({"allow": ["10.0.0.0/8"]}, "a.test", "10.1.2.3", False),
        ({"allow": ["[::1]:80"]}, "::1", "::1", True),
        ({"block": ["b.test"]}, "a.test", "93.0.0.1", True),
        ({"block": ["93.0.0.0/8"]}, "a.test", "::ffff:93.0.0.1", False),
    ],
)
def test_rules(lists, host, address, permitted):
    policy = Policy(rp.Sandbox(**lists))  # Judges only: nothing is looked up or dialled.
    verdict = policy.may_look_up(host, 80) and policy.permits(
        host, ipaddress.ip_address(address), 80
    )
    assert verdict == permitted
