"""The harness for an agent that is known by name, which starts it as its table entry says."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

import tomli_w

from rollpool_episode import json_text
from rollpool_episode.api.agent_files import File, put_files
from rollpool_episode.api.harness import Harness, HarnessContext
from rollpool_episode.api.named_agents import entry
from rollpool_worker.harnesses import program
from rollpool_worker.rollout.context import RolloutContext
from rollpool_worker.runtimes.base import AGENTS_INSIDE


class NamedHarness(Harness):
    def __init__(self, name: str, rollout: RolloutContext) -> None:
        self._name, self._rollout = name, rollout

    async def run(self, context: HarnessContext) -> None:
        name, rollout, agent = self._name, self._rollout, entry(self._name)
        runtime, env = await context.open_runtime(), await context.environment()
        secret = context.api_key
        values = {"origin": env["ANTHROPIC_BASE_URL"], "secret": secret, "model": context.model}
        files = [
            File(path, _encoded(path, _filled(settings, values)), False)
            for path, settings in agent.files.items()
        ]
        if agent.script:
            files.append(
                File(agent.script, Path(__file__).with_name(agent.script).read_bytes(), False)
            )
        variables = {
            "agent": f"{AGENTS_INSIDE}/{name}" if runtime.isolated else rollout.job.programs[name],
            "state": await put_files(runtime, f"agent-{rollout.seat}", files),
            "isolated": "yes" if runtime.isolated else "",
        }
        lines = [f"{key}={shlex.quote(str(value))}" for key, value in variables.items()]
        script = "\n".join([*lines, 'exec <"$ROLLPOOL_PROMPT_FILE"', agent.start])
        await program.run(rollout, ["sh", "-c", script], env, secret, program.wait_for_exit, name)


def _filled(settings: Any, values: Mapping[str, str]) -> Any:
    if isinstance(settings, dict):
        return {key: _filled(value, values) for key, value in settings.items()}
    return Template(settings).substitute(values) if isinstance(settings, str) else settings


def _encoded(path: str, settings: dict[str, Any]) -> bytes:
    return (
        tomli_w.dumps(settings).encode() if path.endswith(".toml") else json_text.encode(settings)
    )
