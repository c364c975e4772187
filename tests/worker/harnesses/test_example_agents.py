"""The examples, run as their docstrings say. `.ci/install-agents` installs the programs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import rollpool as rp
from support.agents import steps
from support.model import calls
from support.processes import rollpool

pytestmark = pytest.mark.heavy
ROOT = Path(__file__).parents[3]


def installed(path):
    if not (found := ROOT / ".tools" / path).exists():
        pytest.skip(f"{found} is missing: run .ci/install-agents")
    return found


@pytest.fixture
def play(model, tmp_path):
    def play(folder, taskset, *flags):
        programs = installed(folder)
        flags = "--runtime", "subprocess", *flags  # A later one wins.
        done = rollpool(
            *("run", f"examples/agents/chores.py:{taskset}", "-n", 1, "--workers", 1, *flags),
            *("--model", "m", "--base-url", model.url, "--out", tmp_path),
            env={"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
            cwd=ROOT,
        )
        assert done.returncode == 0, done.stderr
        [trace] = rp.read_traces(tmp_path / "traces.jsonl")
        return trace

    return play


def count_bolts(request):
    """Calls the task's tool by whatever name the agent offers it, and repeats its result."""
    if request.turn > 1:
        return "412" if "412" in str(request.messages[-1]["content"]) else "no result"
    names = [tool["function"]["name"] for tool in request.body["tools"]]
    return calls((next(name for name in names if name.endswith("count")), {"item": "bolts"}))


def test_the_openai_agents_sdk_uses_the_toolset_over_mcp(play, model):
    model.script = count_bolts
    command = ".tools/openai-agents/bin/python examples/agents/sdk_agent.py"
    trace = play("openai-agents/bin", "Stock", "--command", command)
    assert (trace.reward, len(trace.calls), trace.branches) == (1, 2, [])


def test_a_tool_that_the_model_makes_up_is_scored_under_the_openai_agents_sdk(play, model):
    model.script = steps(("no_such_tool", {}))
    command = ".tools/openai-agents/bin/python examples/agents/sdk_agent.py"
    assert play("openai-agents/bin", "Stock", "--command", command).reward == 0


def test_a_script_is_sent_into_a_sandbox_whose_network_is_closed(play, model):
    probe = ["bwrap", "--ro-bind", "/", "/", "--unshare-all", "true"]
    if not shutil.which("bwrap") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("bubblewrap cannot run here")
    model.script = count_bolts
    packages = ROOT / ".tools" / "openai-agents"
    python = packages / "bin" / "python"
    trace = play(
        *("openai-agents/bin", "Stock", "--runtime", "bubblewrap", "--sandbox", "network=closed"),
        *("--sandbox", f"mounts={packages},{python.resolve().parents[1]}"),
        *("--command", f"{python} examples/agents/sdk_agent.py"),
    )
    assert (trace.reward, trace.agent["runtime"]) == (1, "bubblewrap")
