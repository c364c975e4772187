"""Driving the model with a loop of your own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from openai import AsyncOpenAI

    from rollpool_episode.task import Task


class HarnessContext(Protocol):
    """What a harness is given for one rollout."""

    task: Task
    model: str
    messages: list[dict[str, Any]]
    """The task's opening messages, in OpenAI chat form."""
    tools: list[dict[str, Any]]
    """The rollout's tools, in OpenAI chat form."""
    base_url: str
    """The worker's interception server."""
    api_key: str
    """Opens this rollout alone, and only while it runs."""

    @property
    def client(self) -> AsyncOpenAI:
        """An OpenAI client for `base_url` and `api_key`."""

    async def call_tool(self, tool_call_id: str) -> dict[str, Any]:
        """Run a tool call that the model has made, and return the message that answers it."""


class Harness(ABC):
    """The program that drives the model. One instance serves many rollouts at once."""

    @abstractmethod
    def run(self, context: HarnessContext) -> Awaitable[None] | None:
        """Play one rollout. After a crash it is run again, and given the recorded replies."""
