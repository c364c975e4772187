"""The agents known by name, as their makers ship them. `.ci/install-agents` installs them."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import rollpool as rp
from rollpool_episode.api.named_agents import named_agents, with_version
from support.agents import Doubling
from support.fence import catch_up
from support.named_agents import NO_INTERPRETERS, require_installed, steps
from support.processes import rollpool, wait_until
from support.quiz import Question, play, tool_results
from support.sandboxes import require_bubblewrap

pytestmark = pytest.mark.heavy
ROOT = Path(__file__).parents[3]
each_agent = pytest.mark.parametrize("name", named_agents())


@pytest.fixture(scope="module", autouse=True)
def installed():
    require_bubblewrap()
    for name in named_agents():
        require_installed(name)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A root folder with no Node and no Python."""
    if not (archive := ROOT / ".tools/runtimes/image.tar").exists():
        pytest.skip("run .ci/install-runtimes")
    subprocess.run(
        ["tar", "-xf", archive, "-C", root := tmp_path_factory.mktemp("root")], check=True
    )
    return str(root)


@each_agent
def test_it_gets_a_closed_sandbox_and_the_tasks_tools_and_survives_its_worker(
    name, model, tmp_path
):
    outside = tmp_path / "outside"
    probe = (
        f"mkdir -p {tmp_path}; touch {outside}; touch /.rollpool-agents/* 2>&1;"
        "echo on $(uname -n) with $(grep -c : /proc/net/dev) interface, took 0.$(date +%N)s"
    )
    gate, script = model.gate(), steps(name, probe, ("double", {"number": 617}))

    async def held(request):
        if request.turn == 3:
            await gate.wait()
        return script(request)

    model.script = held
    with rp.Pool(workers=1) as pool:
        future = pool.submit(Doubling(), Question(), model.agent(harness=name, runtime=None))
        wait_until(lambda: gate.waiting or future.done(), "the third call")
        assert not future.done(), (future.result().error, future.result().stop_detail)
        catch_up(pool)
        os.kill(pool.status()["workers"][0]["pid"], signal.SIGKILL)
        wait_until(lambda: len(model.requests) > 3, "the second attempt")
        gate.open()
        trace = future.result(120)
    assert (trace.error, trace.stop_reason, trace.attempts) == (None, "completed", 2)
    assert [request.turn for request in model.requests] == [1, 2, 3, 3]
    assert model.requests[3].messages == model.requests[2].messages
    assert (trace.agent["harness"], trace.agent["runtime"]) == (with_version(name), "bubblewrap")
    shell, tool = map(str, tool_results(trace)[:2])
    assert "on sandbox with 1 interface" in shell and "Read-only file system" in shell
    assert "1234" in tool
    assert not outside.exists()
    assert trace.branches == []


class Proxied(Question):
    port: int

    async def setup(self, runtime: rp.Runtime):
        url = await runtime.reach(self.port)
        env = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1"}
        await runtime.enter(None, env | {name.upper(): value for name, value in env.items()})


@each_agent
def test_it_works_in_an_image_with_no_node_or_python_and_calls_nobody(name, model, image, pool):
    model.script = steps(name, NO_INTERPRETERS)
    agent = model.agent(harness=name, runtime="bubblewrap", sandbox=rp.Sandbox(image=image))
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # It passes nothing on.
        trace = play(pool, agent, Proxied(port=proxy.getsockname()[1]))
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            print(proxy.accept()[0].recv(200))
    assert (trace.error, trace.stop_reason) == (None, "completed"), trace.stop_detail
    assert "has 0 of them" in str(tool_results(trace)[0])


@each_agent
def test_the_command_line_runs_it_on_the_host_until_a_limit_stops_it(name, model, tmp_path):
    model.script = steps(name, *["sort words.txt > sorted.txt"] * 3)
    (home := tmp_path / "home").mkdir()
    done = rollpool(
        *("run", "examples/agents/chores.py:Sorting", "-n", 1, "--workers", 1, "--max-turns", 2),
        *("--harness", name, "--runtime", "subprocess"),
        *("--model", "m", "--base-url", model.url, "--out", tmp_path / "run"),
        env={"HOME": str(home)},
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stderr
    [trace] = rp.read_traces(tmp_path / "run/traces.jsonl")
    assert (trace.reward, trace.stop_reason, len(trace.calls)) == (1, "max_turns", 2)
    assert list(home.iterdir()) == []


def test_opencodes_sub_agents_are_counted_apart_and_not_trained_on(model, pool):
    errand = {"description": "Search", "prompt": "Find the needle.", "subagent_type": "general"}
    main = steps("opencode", "echo needle 1234 > hay.txt", ("task", errand))
    sub = steps("opencode", ("grep", {"pattern": "needle"}))
    model.script = lambda r: (sub if "Find the needle" in str(r.prompt) else main)(r)
    trace = play(pool, model.agent(harness="opencode", runtime=None, tokens=True, max_turns=3))
    assert (trace.reward, trace.stop_reason) == (1, "completed")
    assert "needle 1234" in str(model.requests[3].messages[-1])  # It needed no download of rg.
    assert [c.helper for c in trace.calls] == [False, False, True, True, False]
    assert [c.trainable for c in trace.calls] == [True, True, False, False, True]
    helpers = [c for c in trace.calls if c.helper]
    assert trace.usage.helper_completion_tokens == sum(c.completion_tokens for c in helpers)
    own = sum(c.completion_tokens for c in trace.calls if not c.helper)
    assert sum(sum(sample.loss_mask) for sample in trace.samples()) == own
