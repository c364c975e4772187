"""Playing in a runtime: a shell tool, a model that uses it, and what can run on this machine."""

import dataclasses
import functools
import json
import secrets
import shutil
import subprocess

import psutil
import pytest

import rollpool as rp
from support.model import calls
from support.quiz import Question, Quiz, play, tool_results


class Machine(rp.Toolset):
    @rp.tool
    async def sh(self, runtime: rp.Runtime, line: str, options: dict | None = None) -> dict:
        return dataclasses.asdict(await runtime.run(["bash", "-c", line], **options or {}))

    @rp.tool
    async def read(self, runtime: rp.Runtime, path: str) -> str:
        return (await runtime.read(path, max_bytes=100)).decode()

    @rp.tool
    async def write(self, runtime: rp.Runtime, path: str, text: str) -> None:
        await runtime.write(path, text)

    @rp.tool
    async def forward(self, runtime: rp.Runtime, port: int) -> None:
        await runtime.write("port", (await runtime.reach(port)).rpartition(":")[2])


class Workshop(Quiz):
    def toolsets(self):
        return [Machine()]


def sh(line, **options):
    return "sh", {"line": line, "options": options}


def in_turn(*steps):
    """A script that makes one tool call a turn, and then answers."""
    return lambda request: calls(steps[request.turn - 1]) if request.turn <= len(steps) else "42"


def results(trace):
    return [json.loads(text) if text.startswith("{") else text for text in tool_results(trace)]


def work(pool, model, *steps, task=None, **agent):
    """The results of a rollout that takes these steps, and is scored."""
    model.script = in_turn(*steps)
    trace = play(pool, model.agent(**agent), task or Question(), Workshop())
    assert trace.status == "ok", trace.error
    return results(trace)


def fetch(port, target="/"):
    """A shell line that prints an HTTP response from loopback, and needs only bash."""
    request = f"GET {target} HTTP/1.0\\r\\n\\r\\n"
    return f'exec 3<>/dev/tcp/127.0.0.1/{port} && printf "{request}" >&3 && cat <&3'


class Sleeper:
    """A command that the test can find among this machine's processes."""

    def __init__(self):
        self._seconds = f"600.{secrets.randbelow(10**9)}"
        self.line = f"sleep {self._seconds}"
        self.daemon = f"env -i /usr/bin/setsid /bin/{self.line} >/dev/null 2>&1 &"

    def processes(self):
        everything = psutil.process_iter(["cmdline"])
        return [p for p in everything if (p.info["cmdline"] or [])[1:] == [self._seconds]]


@functools.cache
def why_no_bubblewrap():
    if not shutil.which("bwrap"):
        return "bwrap is not installed; .ci/install-runtimes installs it"
    command = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    probe = subprocess.run(command, capture_output=True, text=True)
    return f"bwrap cannot run here: {probe.stderr.strip()}" if probe.returncode else None


def require_bubblewrap():
    if reason := why_no_bubblewrap():
        pytest.skip(reason)
