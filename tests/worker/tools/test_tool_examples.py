"""The examples in examples/tools/, run as their docstrings say, by a model that uses the tools."""

import base64
import io
import re
import socket
import sys
from pathlib import Path

import pytest

import rollpool as rp
from support.model import calls
from support.processes import rollpool
from support.sandboxes import require_bubblewrap

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]


@pytest.fixture
def run(model, tmp_path):
    def run(example, *flags):
        done = rollpool(
            *("run", f"examples/tools/{example}.py", "--workers", 1, "--max-turns", 8, *flags),
            *("--model", "m", "--base-url", model.url, "--out", tmp_path / "run"),
            cwd=ROOT,
        )
        assert done.returncode == 0, done.stderr
        traces = rp.read_traces(tmp_path / "run/traces.jsonl")
        return sorted(traces, key=lambda trace: trace.task_index)

    return run


def results(request):
    return [message["content"] for message in request.messages if message["role"] == "tool"]


def test_each_task_has_its_own_glossary(run, model):
    def translate(request):
        if request.turn == 1:
            words = [*request.prompt.split()[-3:], "nonsense"]
            return calls(*(("define", {"word": word}) for word in words))
        *meanings, refusal = results(request)
        return f"<answer>{' '.join(meanings)}</answer>" if "has no" in refusal else ""

    model.script = translate
    traces = run("glossary", "-n", 4)
    assert [trace.reward for trace in traces] == [1] * 4
    assert len({trace.last_reply for trace in traces}) > 1


def test_the_wikis_tools_are_a_remote_servers(run, model, cluster):
    def look_up(request):
        if request.turn == 1:
            name = re.search(r"\S+/\S+", request.prompt)[0]
            return calls(("read_wiki_contents", {"repoName": name}))
        return f"<answer>{results(request)[0].split()[-1]}</answer>"

    model.script = look_up
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = Path(__file__).with_name("wiki_mcp_server.py")
        cluster.start([sys.executable, program, listener.fileno()], pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        traces = run("repository_wiki", "--set", f"url={url}")
    assert [(t.reward, t.metrics["lookups"]) for t in traces] == [(1, 1), (1, 1), (0, 1)]
    offered = [tool["function"]["name"] for tool in traces[0].tools]
    assert offered == ["read_wiki_structure", "read_wiki_contents"]


@pytest.mark.heavy
def test_the_browser_task_is_solved_from_its_screenshot(run, model):
    from matplotlib.image import imread

    require_bubblewrap()
    if not (folder := (ROOT / ".tools/playwright-mcp").resolve()).exists():
        pytest.skip("run .ci/install-browser")
    paints = {(1, 0, 0): "red", (0, 1, 0): "green", (0, 0, 1): "blue", (1, 1, 0): "yellow"}
    seen = []

    def shop(request):
        if request.turn == 1:
            return calls(("browser_navigate", {"url": re.search(r"http\S+", request.prompt)[0]}))
        if request.turn == 2:
            return calls(("browser_take_screenshot", {}))
        if request.turn > 3:
            return "Done."
        [data] = re.findall(r"data:image/png;base64,([\w+/=]+)", str(request.messages))
        pixel = imread(io.BytesIO(base64.b64decode(data)))[100, 100, :3]
        seen.append(paints[tuple(map(round, pixel))])
        paint = seen[-1] if len(seen) == 1 else next(p for p in paints.values() if p != seen[-1])
        return calls(("browser_click", {"target": f"button[value={paint}]"}))

    model.script = shop
    server = f"server={folder}/node_modules/.bin/playwright-mcp"
    flags = "-n", 2, "--concurrency", 1, "--sandbox", f"mounts={folder}", "--set", server
    traces = run("browser", *flags)
    assert [trace.task["paint"] for trace in traces] == seen, traces[0].messages
    assert [trace.reward for trace in traces] == [1, 0]
