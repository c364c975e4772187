"""From the flags of `rollpool run` to an agent, a plan and a pool."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollpool.cli.flags import agent_flags, options
from rollpool.cli.flags.config_file import WITHHELD
from rollpool.cli.flags.options import RawFlags
from rollpool.cli.flags.run_options import run_options
from rollpool.cli.flags.taskset_flags import resolve
from rollpool.client.connection import PATIENCE_S, Remote
from rollpool.client.jobs.plan import Plan
from rollpool_episode.api.agent import Agent
from rollpool_episode.api.command import Command, split
from rollpool_episode.api.harness import Harness
from rollpool_episode.api.runtime import Runtime
from rollpool_episode.api.task import taskset_name
from rollpool_episode.errors import complaints
from rollpool_protocol.errors import UsageError
from rollpool_protocol.link.keys import find_key
from rollpool_worker.settings import CAPACITY, Elastic, NodeSettings, node_traits, sized

Pairs = tuple[tuple[str, str], ...]
PLACEHOLDER_URL = "http://127.0.0.1/v1"  # Until a local or simulated model has its port.


@dataclass(frozen=True)
class Flags:
    """The converted value of each flag in `run_options`."""

    taskset: str
    model: str
    base_url: tuple[str, ...]
    local: bool
    api_key_env: str | None
    headers: Pairs
    sampling: Pairs
    tasks: int | None
    rollouts: int
    settings: Pairs
    max_turns: int | None
    max_tokens: int | None
    tokens: bool
    harness: str | None
    command: str | None
    acp: bool
    files: tuple[str, ...]
    skills: tuple[str, ...]
    runtime: str | None
    sandbox: Pairs
    others: Pairs
    timeouts: Pairs
    retries: Pairs
    limits: Pairs
    concurrency: int | None
    requests_per_minute: float | None
    token_budget: int | None
    workers: Elastic | None
    capacity: int | None
    memory_limit: int | None
    broker: str | None
    key: str | None
    labels: tuple[tuple[str, str], ...]
    resources: tuple[tuple[str, int], ...]
    priority: float
    out: Path | None
    rerun_errors: bool
    accept_changes: bool
    http: str | None = None

    def __post_init__(self) -> None:
        for param in run_options.params:
            value = getattr(self, str(param.name), None)
            for item in value if isinstance(value, tuple) else [value]:
                *key, text = item if isinstance(item, tuple) else [item]
                if text == WITHHELD:
                    flag = " ".join([max(param.opts, key=len), *key])
                    raise UsageError(f"{flag} held a secret, and was not saved. Give it again.")

    def agent(self) -> Agent:
        if self.local and self.base_url:
            raise UsageError("--local serves the model itself, so leave out --base-url.")
        fields = self._harness_fields()
        variable = "ANTHROPIC_BASE_URL" if fields.get("api") == "anthropic" else "OPENAI_BASE_URL"
        if not (self.local or self.base_url or os.environ.get(variable)):
            raise UsageError(
                f"name a model server with --base-url URL or {variable}, or pass --local."
            )
        if self.api_key_env and not self.broker and not os.environ.get(self.api_key_env):
            # The value is not shown: it may be a key that was given in place of a name.
            shown = self.api_key_env if self.api_key_env.isupper() else "that variable"
            raise UsageError(f"--api-key-env: {shown} is not set. Export the key in it.")
        urls = [PLACEHOLDER_URL] if self.local else list(self.base_url)
        try:
            given = {
                "tokens": self.tokens,
                "base_url": urls[0] if len(urls) == 1 else urls,
                "headers": dict(self.headers),
                "sampling": {key: options.json_or_text(text) for key, text in self.sampling},
                "max_turns": self.max_turns,
                "max_tokens": self.max_tokens,
                "timeouts": dict(self.timeouts),
                "retries": dict(self.retries),
                "limits": {name: options.size(text) for name, text in self.limits},
            }
            # A flag that was left out must not override the agent's default.
            fields = {name: value for name, value in given.items() if value} | fields
            return Agent(model=self.model, api_key_env=self.api_key_env, **fields)
        except ValidationError as error:
            raise UsageError(complaints(error)) from None
        except ValueError as error:
            raise UsageError(f"--limit: {error}") from None

    def _harness_fields(self) -> dict[str, Any]:
        if self.command is not None and self.harness is not None:
            raise UsageError("--command names the harness itself, so leave out --harness.")
        if self.acp and self.command is None:
            raise UsageError("--acp needs the agent's program: add --command 'PROGRAM ARGS'.")
        if self.files and self.command is None:
            raise UsageError("--file sends a program's files: add --command 'PROGRAM ARGS'.")
        runtime: str | Runtime | None = None
        if self.runtime is not None:
            runtime = agent_flags.choose("runtime", self.runtime, Runtime)  # type: ignore[type-abstract]
        harness: str | Harness
        if self.command is None:
            harness = agent_flags.choose("harness", self.harness or "tools", Harness)  # type: ignore[type-abstract]
        elif self.files:
            harness = self._command_with_files(self.command)
        else:
            on_host = runtime == "subprocess"
            harness = agent_flags.command(self.command, self.acp, on_host, self.broker is not None)
        return {
            "harness": harness,
            "skills": list(self.skills),
            "runtime": runtime,
            "sandbox": agent_flags.sandbox(self.sandbox),
            **agent_flags.other_settings(self.others),
        }

    def _command_with_files(self, line: str) -> Command:
        """The harness for `--command` with `--file`. Files that the line names are sent too."""
        words, sent = split(line), dict.fromkeys(map(os.path.abspath, self.files))
        for place, word in enumerate(words):
            if os.path.isfile(word) and (place or os.sep in word):
                words[place] = path = os.path.abspath(word)
                is_installed = not place and os.path.isabs(word)
                if not (is_installed or any(map(Path(path).is_relative_to, sent))):
                    sent[path] = None
        return Command(words, files=sent, acp=self.acp)

    @contextmanager
    def served(self, agent: Agent) -> Iterator[Agent]:
        """The agent to play with. With --local, its model is served until the block ends."""
        if not self.local:
            yield agent
            return
        from rollpool.local.launch import local_server

        with local_server(self.model) as url:
            yield agent.model_copy(update={"base_url": url})

    def plan(self) -> Plan:
        agent, _ = self.agent(), self.target()  # Wrong flags are found before user code loads.
        has_shell = isinstance(agent.harness, str) and agent.harness != "tools"
        if self.broker is None and has_shell and agent.runtime is None:
            from rollpool_worker.runtimes.bubblewrap import find_bubblewrap

            find_bubblewrap()  # Now, and not after a local model has loaded.
        taskset = resolve(self.taskset, dict(self.settings))
        if taskset.endless and self.tasks is None:
            name = taskset_name(taskset)
            raise UsageError(f"{name} never ends. Say how many tasks to run with -n.")
        limits = self.concurrency, self.priority, self.requests_per_minute, self.token_budget
        return Plan(taskset, agent, self.tasks, self.rollouts, *limits)

    def target(self) -> Remote | NodeSettings:
        if self.broker is None:
            if self.key is not None:
                raise UsageError("--key goes with --broker. A run's own pool needs none.")
            return NodeSettings(
                workers=sized(self.workers),
                capacity=self.capacity or CAPACITY,
                memory_limit_bytes=self.memory_limit,
                traits=node_traits(dict(self.labels), dict(self.resources)),
            )
        if self.http is not None:
            raise UsageError("with --broker, give --http to `rollpool broker`.")
        if self.labels or self.resources:
            raise UsageError("with --broker, give --label and --resource to `rollpool worker`.")
        if self.workers or self.capacity or self.memory_limit:
            raise UsageError(
                "with --broker, give --workers, --capacity and --memory-limit to `rollpool worker`."
            )
        return Remote(self.broker, None, PATIENCE_S, find_key(self.key))


def flags_from(raw: RawFlags) -> Flags:
    """Convert and check raw flags as `rollpool run` does, whichever command was given them."""
    return Flags(**run_options.make_context("run", [], default_map=raw).params)
