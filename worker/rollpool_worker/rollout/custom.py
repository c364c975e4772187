"""Running a user's own harness, which reaches the model through the interception server."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rollpool_episode import jsontext
from rollpool_episode.harness import Harness
from rollpool_episode.task import opening_messages
from rollpool_worker.rollout.play import Play
from rollpool_worker.rollout.tools import run_tool

if TYPE_CHECKING:
    from openai import AsyncOpenAI


async def play_with(harness: Harness, play: Play) -> None:
    services, scope = play.services, play.scope
    scope.pause()
    try:
        server = await services.interception()
    finally:
        scope.resume()
    async with server.admit(play) as secret:
        context = _Context(play, server.base_url, secret, server.client)
        await services.user.call(play.attempt.lease, scope, harness.run, context)


class _Context:
    def __init__(self, play: Play, base_url: str, secret: str, client: AsyncOpenAI) -> None:
        self.task, self.model = play.task, play.job.agent.model
        self.messages = copy.deepcopy(opening_messages(play.task))
        self.tools = copy.deepcopy(play.toolbox.schemas())
        self.base_url, self.api_key = base_url, secret
        self._play, self._shared_client = play, client

    @cached_property
    def client(self) -> AsyncOpenAI:
        return self._shared_client.with_options(api_key=self.api_key)

    async def call_tool(self, tool_call_id: str) -> dict[str, Any]:
        play = self._play
        history = play.recorder.history
        for call in reversed(history.played):
            requests = history.message(history.calls[call].reply).get("tool_calls") or ()
            for position, request in enumerate(requests):
                if request["id"] == tool_call_id:
                    run = await run_tool(play, call, position, request)
                    message: dict[str, Any] = jsontext.decode(history.tool_runs[run].body)
                    return message
        raise KeyError(f"the model has made no tool call with the id {tool_call_id!r}")
