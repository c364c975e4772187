"""One task for each of a domain's, played with a simulated user as tau2-bench's runner does."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

import rollpool as rp
from rollpool.adapters.forking.host import Fork, ForkingHost
from rollpool.adapters.listed_tools import listed_tool
from rollpool.graders import spoken
from rollpool_episode.trace.history import Message, is_failed_result, text_of
from rollpool_episode.trace.transcript import message_tree
from rollpool_worker.harnesses import compaction


class DomainTools(rp.Toolset):
    def __init__(self, fork: Fork, listed: list[dict[str, Any]]) -> None:
        self.fork, self.errors = fork, 0
        self._rollpool_offers = [
            listed_tool(tool["name"], tool["description"], tool["parameters"], self._call)
            for tool in listed
        ]

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        result: str = await self.fork.ask("call", tool=name, arguments=arguments)
        self.errors += result.startswith("Error: ")
        return result


class Service(rp.Task):
    """One customer's conversation."""

    host: str  # The key of its ForkingHost.
    max_steps: int
    max_errors: int

    _fork: Fork | None = None
    _tools: DomainTools
    _opening: dict[str, Any]
    _user_turns: int = 0
    _user_has_stopped: bool = False

    async def toolsets(self) -> list[rp.Toolset]:
        self._fork = await ForkingHost.find(self.host).fork()
        self._opening = await self._fork.ask("begin", id=self.id)
        self._tools = DomainTools(self._fork, self._opening["tools"])
        return [self._tools]

    async def play(self, episode: rp.Episode) -> None:
        user = episode.seat("user", system_prompt=self._opening["user"])
        agent = episode.seat("main", system_prompt=self.system_prompt or self._opening["agent"])
        reply = self._opening["greeting"]
        messages: list[Message] = [{"role": "assistant", "content": reply}]
        while reply:  # An empty one ends the conversation, as the agent's mistake.
            if not (text := spoken(await user.ask(reply)).strip()):
                raise RuntimeError("the simulated user has said nothing")
            self._user_turns += 1
            if await self._tools.fork.ask("is_stop", text=text):
                self._user_has_stopped = True
                return
            reply = spoken(await agent.ask([*messages, {"role": "user", "content": text}])).strip()
            messages = []

    @rp.stop
    async def too_many_steps(self, trace: rp.Trace) -> bool:
        """A step is a message of the user or the agent, or the results of one reply's calls."""
        steps = sum(2 if reply.get("tool_calls") else 1 for reply in _replies(trace))
        return self._user_turns + steps >= self.max_steps

    @rp.stop
    async def too_many_errors(self, trace: rp.Trace) -> bool:
        # A call of a tool that does not exist never comes to the domain, and counts too.
        shown = sum(m["role"] == "tool" and is_failed_result(m) for m in trace.messages)
        return max(shown, self._tools.errors) >= self.max_errors

    @rp.reward
    async def solved(self, trace: rp.Trace) -> float:
        if not self._user_has_stopped or await self.too_many_steps(trace):
            return 0.0
        said = [self._opening["greeting"], *(spoken(text_of(m)) for m in _replies(trace))]
        graded = await self._tools.fork.ask("grade", said=said)
        trace.metrics.update(graded["parts"])
        return float(graded["reward"])

    async def teardown(self) -> None:
        if self._fork is not None:
            self._fork.close()


def _replies(trace: rp.Trace) -> list[Message]:
    messages, _ = message_tree(trace.messages, trace.branches)
    turns = (call for call in trace.calls if not (call.helper or compaction.NOTE in call.notes))
    return [messages[call.message] for call in turns]


class Tau2(rp.Taskset[Service]):
    """A domain of tau2-bench. `user` is the model that plays the customer."""

    name = "tau2"

    domain: Literal["airline", "retail"]
    user: rp.Agent
    split: str = "base"
    max_steps: int = Field(default=200, gt=0)
    max_errors: int = Field(default=10, gt=0)
    python: str | None = None

    async def load(self) -> AsyncIterator[Service]:
        host, limits = self._host(), self.model_dump(include={"max_steps", "max_errors"})
        async with host.running(), host.open() as fork:
            ids = await fork.ask("list_tasks")
        for id in ids:
            yield Service(id=id, prompt=f"{self.domain} task {id}", host=host.key, **limits)

    def toolsets(self) -> list[rp.Toolset]:
        return [self._host()]

    def _host(self) -> ForkingHost:
        label, script = f"tau2-bench's {self.domain!r}", Path(__file__).with_name("host.py")
        return ForkingHost(label, self.python, script, domain=self.domain, split=self.split)
