"""Scripts for the agents known by name, each of which has tools of its own."""

import os
from pathlib import Path

import pytest

from rollpool_episode.api.named_agents import with_version
from support.model import calls

SHELLS = {
    "codex": lambda line: ("exec_command", {"cmd": line}),
    "opencode": lambda line: ("bash", {"command": line, "description": "Runs a line"}),
    "claude-code": lambda line: ("Bash", {"command": line}),
    "mini-swe-agent": lambda line: ("bash", {"command": line}),
}


def require_installed(name):
    if not any(Path(os.environ["ROLLPOOL_AGENT_CACHE"]).glob(f"*/{with_version(name)}")):
        pytest.skip("run .ci/install-agents")


def call(request, tool, arguments):
    """A reply with one call, of the tool whose name ends so. Some agents need unique ids."""
    names = [offered["function"]["name"] for offered in request.body["tools"]]
    reply = calls((next(name for name in names if name.endswith(tool)), arguments))
    reply["choices"][0]["message"]["tool_calls"][0]["id"] = f"call_{request.turn}"
    return reply


def steps(name, *requests):
    """A script that makes these calls, a text being a shell line, and then ends."""
    if name == "mini-swe-agent":
        requests = *requests, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    made = [SHELLS[name](each) if isinstance(each, str) else each for each in requests]
    return lambda r: call(r, *made[r.turn - 1]) if r.turn <= len(made) else "42"


NO_INTERPRETERS = "command -v node python python3 || echo has $((1 - 1)) of them"
