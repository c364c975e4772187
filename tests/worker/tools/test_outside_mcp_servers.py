"""Other people's MCP servers, mounted as toolsets."""

import base64
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from mcp_kit import RAW_SERVER, McpAgent, Sharing, follow, owning, run, sharing

import rollpool as rp
from support.processes import is_running, wait_until
from support.quiz import Question, play, tool_results
from support.sandboxes import require_bubblewrap

pytestmark = pytest.mark.slow

KEY = {"Authorization": "Bearer open-sesame"}
EVERYTHING = Path(__file__).parents[3] / ".tools/mcp/node_modules/.bin/mcp-server-everything"


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POOL_KEY", "sk-the-pools-own")
        with rp.Pool(workers=1) as pool:
            yield pool


def use(*names):
    return follow(*[(name, {}) for name in names])


def offered(model):
    return [tool["function"]["name"] for tool in model.requests[-1].body["tools"]]


def test_tools_are_listed_page_by_page_and_can_be_chosen_and_prefixed(pool, model):
    model.script = use("raw_a_b_c")
    taskset = sharing(command=RAW_SERVER, tools=["pid", "a.b/c"], prefix="raw_")
    assert tool_results(play(pool, model.agent(), taskset=taskset))[0].startswith("a.b/c ")
    assert offered(model) == ["raw_pid", "raw_a_b_c"]


def test_a_server_is_shared_or_a_rollouts_own_by_where_it_is_listed(pool, model):
    model.script = use("pid")

    def servers(task, taskset):
        futures = [pool.submit(taskset, task, model.agent()) for _ in range(3)]
        return {int(tool_results(future.result(60))[0].split()[1]) for future in futures}

    assert len(servers(Question(), sharing(command=RAW_SERVER))) == 1
    own = servers(owning(command=RAW_SERVER), Sharing(recipes=[]))
    assert (len(own), any(map(is_running, own))) == (3, False)


@pytest.mark.parametrize("placement", ["process", "runtime"])
def test_a_server_gets_its_own_variables_and_none_of_the_pools(pool, model, placement):
    model.script = use("env")
    task = owning(command=RAW_SERVER, env={"MODE": "a b;$c"}, placement=placement)
    env = json.loads(tool_results(play(pool, model.agent(), task))[0])
    assert (env["MODE"], "POOL_KEY" in env) == ("a b;$c", False)
    assert (env["cwd"] == os.getcwd()) == (placement == "process")


@pytest.mark.parametrize("placement", ["process", "runtime"])
def test_all_that_a_stubborn_server_started_is_stopped(pool, model, placement):
    model.script = use("spawn")
    trace = play(pool, model.agent(), owning(command=RAW_SERVER, placement=placement))
    pids = json.loads(tool_results(trace)[0])
    wait_until(lambda: not any(map(is_running, pids)), "the server's processes to end")


def test_servers_that_come_and_go_leave_no_descriptor_or_task_in_the_worker(pool, model):
    def held():
        model.script = use("held")
        return json.loads(tool_results(play(pool, model.agent(), taskset=sharing()))[0])

    def churn(*names):
        for name in names:
            model.script = use(name)
            play(pool, model.agent(), owning(command=RAW_SERVER))

    churn("pid")
    before = held()
    churn(*["pid", "exit"] * 3)
    wait_until(lambda: all(map(int.__le__, held(), before)), "the worker to let go")


def test_a_killed_worker_leaves_no_server_behind(model):
    gate = model.gate()

    async def script(request):
        if request.turn == 2:
            await gate.wait()
        return follow([("spawn", {}), run("os.getpid()")])(request)

    model.script = script
    with rp.Pool(workers=1) as pool:
        pool.submit(Sharing(recipes=[{"command": RAW_SERVER}, {}]), Question(), model.agent())
        wait_until(lambda: gate.waiting)
        pids, worker = (json.loads(m["content"]) for m in model.requests[1].messages[-2:])
        family = [psutil.Process(pid) for pid in pids]
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, family)), "the server's processes to end")


def test_a_server_that_exits_during_a_call_fails_it_and_is_started_again(pool, model):
    taskset = sharing(command=RAW_SERVER, env={"TOKEN": "very-secret-token"})
    model.script = use("exit")
    trace = play(pool, model.agent(), taskset=taskset)
    assert (trace.error.kind, trace.reward) == ("tool", None)
    assert "exited with status 3. Its last output:\nout of cheese [secret]" in trace.error.message
    model.script = use("pid")
    assert play(pool, model.agent(), taskset=taskset).reward == 1


def test_bad_output_affects_its_own_call_at_most(pool, model):
    taskset, gate = sharing(command=RAW_SERVER), model.gate()

    async def script(request):
        if request.prompt == "garble":
            return use("garble")(request)
        if request.turn == 2:
            await gate.wait()
        return use("pid", "bytes", "flood", "refuse", "pid")(request)

    model.script = script
    bystander = pool.submit(taskset, Question(), model.agent())
    wait_until(lambda: gate.waiting)
    error = play(pool, model.agent(), Question(prompt="garble"), taskset).error
    assert (error.kind, "not JSON-RPC" in error.message) == ("tool", True)
    gate.open()
    before, *results, after = tool_results(bystander.result(60))
    flood = "Error: the result is over 67,108,864 bytes"
    assert (results, after) == (["a\ufffdb", flood, "Error: no such city"], before)


def test_a_server_that_a_call_has_frozen_is_replaced(pool, model):
    def call(name, **timeouts):  # They are the task's, so that all calls go to one server.
        model.script, taskset = use(name), sharing(command=RAW_SERVER, ready_s=59)
        return tool_results(play(pool, model.agent(), Question(timeouts=timeouts), taskset))[0]

    before = call("pid")
    assert call("pid") == before
    assert call("freeze", tool=1) == "Error: freeze did not finish in 1 s"
    after = call("pid", tool=5)  # Less than the replacement takes, which must not count.
    assert after.startswith("pid ")
    assert after != before


@pytest.mark.parametrize(
    ("recipe", "told"),
    [
        ({"command": ["/no/such/server"]}, "server cannot be run: FileNotFoundError"),
        ({"command": ["sh", "-c", "echo bad flag >&2; exit 2"]}, "status 2. Its last .*\nbad flag"),
        ({"command": ["cat", "/dev/stdin"], "tools": "pid"}, "a list of strings"),
        ({"command": ["sleep", "100"], "ready_s": 0.2}, r"not ready in 0.2 s \(ready_s\)"),
        ({"command": RAW_SERVER, "tools": ["pdi"]}, "no tool 'pdi'. Its tools are: pid, env"),
    ],
)
def test_a_server_that_does_not_get_ready_is_named_before_any_rollout(pool, model, recipe, told):
    with pytest.raises(rp.PoolError, match=told):
        play(pool, model.agent(), taskset=sharing(**recipe))
    assert not model.requests


def test_a_rollouts_own_server_that_does_not_start_is_a_tool_error(pool, model):
    assert play(pool, model.agent(), owning(command=["false"])).error.kind == "tool"


def test_two_servers_with_one_tool_name_are_refused(pool, model):
    with pytest.raises(rp.PoolError, match=r"tool named 'pid'. Rename one with MCPServer\(prefix"):
        play(pool, model.agent(), taskset=Sharing(recipes=[{"command": RAW_SERVER}] * 2))


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({}, "either a command or a url"),
        ({"command": "npx server"}, "not one string"),
        ({"url": "ftp://host/secret"}, r"not an http\(s\) URL"),
        ({"url": "http://me:secret@host/"}, "must not hold credentials"),
        ({"url": "http://host/", "placement": "runtime"}, "on its loopback"),
        ({"url": "http://host/", "headers": {"A": "secret\r\nB: c"}}, "printable ASCII"),
        ({"command": ["x"], "env": {"KEY": None}}, "KEY in env must be text"),
    ],
)
def test_bad_settings_are_refused_without_being_quoted(options, told):
    with pytest.raises((TypeError, ValueError), match=told) as caught:
        rp.MCPServer(**options)
    assert "secret" not in str(caught.value)


class HttpServer:
    def __init__(self):
        self.listener, self.process = socket.socket(), None
        self.listener.bind(("127.0.0.1", 0))  # Refuses connections until the server listens.
        self.origin = f"http://127.0.0.1:{self.listener.getsockname()[1]}"

    def start(self):
        fd, script = self.listener.fileno(), Path(__file__).with_name("sdk_mcp_server.py")
        self.process = subprocess.Popen([sys.executable, script, str(fd)], pass_fds=[fd])
        self.listener.close()

    def stop(self):
        self.listener.close()
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture(scope="module")
def http_server():
    server = HttpServer()
    server.start()
    yield server
    server.stop()


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
def test_results_pass_whole_from_a_url_to_an_outside_program(pool, model, http_server, path):
    model.script = follow(("total", {"a": 1, "b": 2}), ("picture", {}), ("total", {"a": 1}))
    taskset = sharing(url=http_server.origin + path, headers=KEY)
    trace = play(pool, model.agent(harness=McpAgent()), taskset=taskset)
    total, picture, wrong = map(json.loads, tool_results(trace))
    assert total["structuredContent"] == {"total": 3}
    assert base64.b64decode(picture["content"][0]["data"]) == b"x" * 1_500_000
    assert (wrong["isError"], trace.reward) == (True, 1)


class Serving(Question):
    """It starts the server in its sandbox, on a port that its neighbours use too."""

    source: str
    path: str

    def toolsets(self):
        url = f"http://localhost:8000{self.path}"
        return [rp.MCPServer(url=url, headers=KEY, placement="runtime", ready_s=240)]

    async def setup(self, runtime: rp.Runtime):
        bind = "import socket, sys; s = socket.create_server(('127.0.0.1', 8000)); "
        await runtime.write("server.py", f"{bind}sys.argv[1:] = [s.fileno()]\n{self.source}")
        await runtime.run(["sh", "-c", "python server.py >log 2>&1 &"])


def test_a_url_may_be_on_the_runtimes_own_loopback(pool, model):
    require_bubblewrap()
    model.script = follow(("total", {"a": 1, "b": 2}))
    source = Path(__file__).with_name("sdk_mcp_server.py").read_text()
    agent = model.agent(runtime="bubblewrap")
    tasks = [Serving(source=source, path=path) for path in ("/mcp", "/sse")]
    for future in [pool.submit(Sharing(recipes=[]), task, agent) for task in tasks]:
        assert json.loads(tool_results(future.result(280))[0]) == {"total": 3}


def test_http_trouble_is_a_fault_and_quotes_no_secret(pool, model, http_server):
    model.script = use("overloaded")
    url = f"{http_server.origin}/mcp?key=hush"
    error = play(pool, model.agent(), taskset=sharing(url=url, headers=KEY)).error
    assert (error.kind, "HTTP status 503" in error.message) == ("tool", True), error
    with pytest.raises(rp.PoolError, match="HTTP status 401") as caught:
        play(pool, model.agent(), taskset=sharing(url=url, headers={"Authorization": "hush"}))
    assert "hush" not in f"{caught.value} {error.message}"


def test_a_url_is_waited_for_and_its_death_is_a_tool_error(pool, model):
    server, model.script = HttpServer(), use("crash")
    recipe = {"url": f"{server.origin}/mcp", "headers": KEY}
    try:
        future = pool.submit(sharing(**recipe), Question(), model.agent())
        with pytest.raises(rp.PoolError, match=r"not ready in 0\.5 s \(ready_s\)"):
            play(pool, model.agent(), taskset=sharing(**recipe, ready_s=0.5))
        server.start()
        error = future.result(60).error
    finally:
        server.stop()
    assert (error.kind, error.message.startswith("crash: the MCP server 127.")) == ("tool", True)


@pytest.mark.heavy
@pytest.mark.skipif(not EVERYTHING.exists(), reason="run .ci/install-mcp first")
@pytest.mark.parametrize("placement", ["process", "runtime"])
def test_the_reference_server_from_npm(pool, model, placement):
    model.script = follow(
        ("get-sum", {"a": 40, "b": 2}),
        ("get-tiny-image", {}),
        ("get-structured-content", {"location": "Chicago"}),
        ("get-resource-links", {"count": 1}),
        ("get-sum", {"a": "forty"}),
        ("get-env", {}),
    )
    task = owning(command=[str(EVERYTHING), "stdio"], placement=placement)
    trace = play(pool, model.agent(harness=McpAgent()), task)
    assert trace.error is None
    total, image, weather, links, wrong, env = map(json.loads, tool_results(trace))
    assert "42" in total["content"][0]["text"]
    assert base64.b64decode(image["content"][1]["data"]).startswith(b"\x89PNG")
    assert "temperature" in weather["structuredContent"]
    assert "[resource " in links["content"][0]["text"]
    assert wrong["isError"]
    assert "PATH" in str(env)
    assert "POOL_KEY" not in str(env)
