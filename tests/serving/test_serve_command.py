"""Starting and stopping `rollpool serve`, and outside programs as its callers."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from task_apps import ECHOES, KEY, math_flags, root_of, served

import rollpool as rp
from rollpool.cli.commands.serve.command import serve
from rollpool.serving.allowed import AllowList, Forbidden
from rollpool.serving.service import Service
from support.processes import is_running, wait_until
from support.quiz import Quiz

TOOLS = Path(__file__).parents[2] / ".tools/task-app"
URL = ["--base-url", "http://127.0.0.1:1/v1"]  # Nothing gets as far as calling it.


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (URL, "--http HOST:PORT"),
        (["--http", "nowhere", *URL], "not an HTTP address"),
        (["--http", "0", "--local"], "add --model"),
        (["--http", "0", "--allow-url", "ftp://127.0.0.1", *URL], "--allow-url: it is not an http"),
        (["--http", "0", "--allow-origin", "*", *URL], "'*' is no origin"),
        (["--http", "0", "--allow-origin", "https://a.example/page", *URL], "is no origin"),
        (["--zmq", "ipc://x", "--allow-origin", "https://a.example", *URL], "goes with --http"),
    ],
)
def test_bad_usage(flags, advice):
    result = CliRunner().invoke(serve, ["arithmetic", *flags])
    assert advice in f"{result.output}{result.exception}"


def test_what_is_dialled_is_the_operators_own_text():
    own = "https://Models.invalid/api/v1?token=secret"
    allowed = AllowList(rp.Agent(model="m", base_url=own), [])
    for url in ("HTTPS://models.invalid:443/api/", "https://models.invalid/api/v1", own):
        assert allowed.settings(url) == {"base_url": own}
    for url in ("https://models.invalid.other.invalid/api", "https://models.invalid:80/api"):
        with pytest.raises(Forbidden):
            allowed.settings(url)


def test_localhost_is_the_loopback_address_and_a_refusal_names_the_server():
    allowed = AllowList(rp.Agent(model="m", base_url=URL[1]), [])
    assert allowed.settings("http://localhost:1/v1") == {"base_url": URL[1]}
    with pytest.raises(Forbidden, match=r"on http://localhost\.invalid:1 is not"):
        allowed.settings("http://localhost.invalid:1/v1?token=secret")


@pytest.mark.parametrize(("asked", "given"), [(5, 5), (500, 50)])
def test_the_operators_max_tokens_is_a_ceiling(asked, given):
    service = Service(rp.AsyncPool(), Quiz(), rp.Agent(model="m", base_url=URL[1], max_tokens=50))
    agent = service.agent_for(sampling={"extra_body": {"max_completion_tokens": asked}})
    assert (agent.max_tokens, agent.sampling) == (given, {})


@pytest.mark.slow
def test_with_no_key_nothing_is_served(tmp_path):
    with served(tmp_path, ECHOES, ENVIRONMENT_API_KEY="") as app:
        missing = (503, {"status": "unhealthy", "detail": "Missing ENVIRONMENT_API_KEY"})
        for path in ("/health", "/health/rollout", "/task_info"):
            assert app.ask(path, headers={"X-API-Key": ""}) == missing
        assert app.ask("/")[0] == 200


@pytest.mark.slow
def test_the_variables_of_the_math_app(tmp_path):
    variables = {"ENVIRONMENT_API_KEY": "", "dev_environment_api_key": KEY, "OPENAI_API_KEY": ""}
    variables |= {"HENDRYCKS_MATH_SLICE": "[33%:]", "HENDRYCKS_MATH_CONFIG": "Algebra"}
    with served(tmp_path, *math_flags(tmp_path), "--max-tokens", 900, **variables) as app:
        assert app.ask("/task_info")[1]["user"] == "Half?"
        assert app.rollout(model="m")[0] == 200
        (request,) = app.model.requests
        assert (request.prompt, request.body["max_tokens"]) == ("2+2?", 900)
        missing = (503, {"detail": "OPENAI_API_KEY missing"})
        assert app.ask("/proxy/v1/chat/completions", {}) == missing


@pytest.mark.slow
def test_callers_outlive_a_worker_and_are_told_when_the_server_stops(tmp_path):
    with served(tmp_path, ECHOES, "--model", "m") as app, ThreadPoolExecutor() as threads:
        gate, parent = app.model.gate(), psutil.Process(app.process.pid)

        async def script(request):
            await gate.wait()
            return "0"

        app.model.script = script
        first = threads.submit(app.rollout)
        wait_until(lambda: gate.waiting)
        port = app.model.requests[0].raw.transport.get_extra_info("peername")[1]
        for child in parent.children(recursive=True):
            if any(link.laddr.port == port for link in child.net_connections("tcp")):
                child.kill()
        wait_until(lambda: len(app.model.requests) == 2)
        gate.open()
        assert first.result()[1]["metrics"]["mean_return"] == 1

        gate = app.model.gate()
        single = threads.submit(app.rollout)
        stream = threads.submit(app.ask, "/traces", {"tasks": [0]})
        wait_until(lambda: gate.waiting == 2)
        family = parent.children(recursive=True)
        app.process.send_signal(signal.SIGTERM)
        closed = {"status": "error", "detail": "the pool is closed"}
        assert (single.result(), stream.result()) == ((503, closed), (200, [closed]))
        assert app.process.wait(60) == 0
        wait_until(lambda: not any(map(is_running, family)))


SDK_CLIENT = """
import asyncio, json, sys, types, importlib.util
from openapi_spec_validator import validate

# The packages' own __init__ files import the whole SDK, with its hosted services.
root = importlib.util.find_spec("synth_ai").submodule_search_locations[0]
for name, path in (("synth_ai", root), ("synth_ai.task", root + "/task")):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [path]
from synth_ai.task.client import RolloutRequest, TaskAppClient

async def main(url, key, model):
    policy = {"config": {"model": "m", "inference_url": model}}
    request = RolloutRequest(run_id="r", env={"seed": 1}, policy=policy, ops=[], mode="eval")
    async with TaskAppClient(url, key) as client:
        assert (await client.health())["authorized"] and await client.info()
        print((await client.rollout(request)).metrics.mean_return)

for description in json.load(sys.stdin):
    validate(description)
asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.heavy
@pytest.mark.skipif(not (TOOLS / "installed").exists(), reason="run .ci/install-task-app")
def test_with_the_sdks_client_and_an_openapi_validator(tmp_path):
    from served_tasks import Echo

    from rollpool.serving.openapi import describe
    from rollpool.tasksets.datafile import Program

    with served(tmp_path, *math_flags(tmp_path)) as app:
        app.model.script = lambda request: r"\boxed{0.5}"
        result = subprocess.run(
            [TOOLS / "bin/python", "-c", SDK_CLIENT, app.url, KEY, root_of(app.model)],
            input=json.dumps([app.description, describe("mixed", [Echo, Program])]),
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
            timeout=100,
        )
    assert result.stdout == "1.0\n", result.stderr
