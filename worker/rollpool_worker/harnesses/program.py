"""An outside program in the runtime: what it is given, and what its end means."""

import asyncio
import re
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from rollpool_episode import json_text
from rollpool_episode.api.agent_files import File, place, put_files
from rollpool_episode.api.runtime import Process, Runtime
from rollpool_episode.api.seats import MAIN
from rollpool_episode.errors import describe
from rollpool_episode.trace.history import Message
from rollpool_protocol.text import shorten
from rollpool_worker.faults import Fault
from rollpool_worker.harnesses import prompts
from rollpool_worker.harnesses.skills import SKILLS
from rollpool_worker.process.excerpt import Excerpt
from rollpool_worker.rollout.blame import SANDBOX_LIMIT, blame_policy
from rollpool_worker.rollout.context import RolloutContext

Talk = Callable[[Process, Excerpt], Awaitable[str | None]]
"""Deals with a running program until it is done. Returns what went wrong, if anything."""

_TAIL_BYTES = 3000  # Of each output.
_DRAIN_S = 1.0  # A process that has escaped may hold a pipe open for ever.
_OVER_A_LIMIT = "[killed: the sandbox is over the limit"  # A runtime's note to what it kills.
_OUR_VARIABLE = re.compile(r"^ROLLPOOL_|^(OPENAI|ANTHROPIC)_BASE_URL$")
_NO_CALL = (
    "the agent's program ended before any model call, and its rollout is scored as it stands. "
    "Check that it uses OPENAI_BASE_URL or ANTHROPIC_BASE_URL, and does not hide its errors."
)
_NEVER_RAN = {
    126: "a program cannot be executed, or its arguments are too long",
    127: "a program was not found in the runtime: install it there, mount it, or send it along",
}


class ProgramFailed(Fault):
    """The agent's program has failed. It stays an error only if no policy can have caused it."""


def mcp_server(origin: str, secret: str) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {secret}"}
    return {"type": "http", "url": f"{origin}/mcp", "headers": headers}


async def prepare(
    rollout: RolloutContext, runtime: Runtime, origin: str, secret: str, messages: list[Message]
) -> dict[str, str]:
    """Write the files that a program reads, and return its variables."""
    config = {"mcpServers": {"rollpool": mcp_server(origin, secret)}}
    files = {
        "ROLLPOOL_PROMPT_FILE": File("prompt.txt", prompts.as_text(messages).encode(), False),
        "ROLLPOOL_MESSAGES_FILE": File("messages.json", json_text.encode(messages), False),
        "ROLLPOOL_MCP_CONFIG": File("mcp.json", json_text.encode(config), False),
    }
    name = "task" if rollout.seat == MAIN else f"task-{rollout.seat}"  # Seats may share a runtime.
    folder = await put_files(runtime, name, list(files.values()))
    env = {name: f"{folder}/{file.path}" for name, file in files.items()} | {
        "OPENAI_BASE_URL": f"{origin}/v1",
        "OPENAI_API_KEY": secret,
        "ANTHROPIC_BASE_URL": origin,
        "ANTHROPIC_API_KEY": secret,
        "ROLLPOOL_MODEL": rollout.job.agent.model,
    }
    if rollout.job.skills:
        env["ROLLPOOL_SKILLS_DIR"] = place(runtime, SKILLS)
    return env


async def run(
    rollout: RolloutContext,
    command: Sequence[str],
    env: Mapping[str, str],
    secret: str,
    talk: Talk,
    name: str = "",
) -> None:
    """Run a program to its end, and stop whatever it has started. Raises Fault if it fails."""
    name, runtime = name or shorten(command[0], 200), await rollout.open_runtime()
    try:
        process = await runtime.background(command, env=env)
    except (OSError, ValueError) as error:
        raise ProgramFailed("harness", f"{name} cannot start: {describe(error)}") from None
    stdout, stderr = Excerpt(0, _TAIL_BYTES), Excerpt(0, _TAIL_BYTES)
    draining = asyncio.create_task(stderr.drain(process.stderr))
    try:
        try:
            problem = await talk(process, stdout)
        finally:
            await process.stop()
        if problem is None:
            if not (rollout.recorder.history.played or rollout.ending or rollout.last_refusal):
                rollout.notify_once(_NO_CALL)
            return
        await asyncio.wait([draining], timeout=_DRAIN_S)
    finally:
        draining.cancel()
    outputs = {"output": stdout.text().strip(), "error output": stderr.text().strip()}
    tails = [f"The end of its {which}:\n{text}" for which, text in outputs.items() if text]
    message = "\n".join([f"{name} {problem}.", *tails]).replace(secret, "[the rollout's secret]")
    if _OVER_A_LIMIT in stderr.text() and (halt := blame_policy(rollout, SANDBOX_LIMIT, message)):
        raise rollout.end(halt)  # The program has gone with the commands that used the sandbox up.
    if rollout.budget.running and not problem.startswith("was killed"):
        raise Fault("model", f"it gave up while a model call was under way: {message}")
    raise ProgramFailed("harness", message)


async def wait_for_exit(process: Process, stdout: Excerpt) -> str | None:
    process.stdin.close()
    draining = asyncio.create_task(stdout.drain(process.stdout))
    try:
        if not (status := await process.wait()):
            return None
        await asyncio.wait([draining], timeout=_DRAIN_S)
        return exited(status)
    finally:
        draining.cancel()


def exited(status: int) -> str:
    if status in _NEVER_RAN:
        return f"exited with status {status} ({_NEVER_RAN[status]})"
    if status - 128 in signal.Signals.__members__.values():
        return f"was killed by {signal.Signals(status - 128).name}"
    return f"exited with status {status}"
