"""Toolsets that have been started, and the tools they offer together."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from rollpool_episode import jsontext
from rollpool_episode.toolset import Toolset
from rollpool_protocol.errors import UsageError
from rollpool_worker.signatures import Tool, tools_of

Invoke = Callable[[Callable[..., Any]], Awaitable[Any]]


class Mounted(NamedTuple):
    toolset: Toolset
    tool: Tool


class Toolbox:
    def __init__(self, shared: "Toolbox | None" = None) -> None:
        self.tools: dict[str, Mounted] = dict(shared.tools) if shared else {}
        self.options: dict[str, Any] = shared.options if shared else {}
        """What to add to a model request, to offer these tools."""
        self._started: list[Toolset] = []

    async def start(self, toolsets: object, invoke: Invoke) -> None:
        """If this raises, the teardowns must still be run."""
        if not isinstance(toolsets, list | tuple) or not all(
            isinstance(toolset, Toolset) for toolset in toolsets
        ):
            raise UsageError("toolsets() must return a list of rp.Toolset instances")
        for toolset in toolsets:
            for tool in tools_of(type(toolset)):
                if other := self.tools.get(tool.method.name):
                    raise UsageError(
                        f"{type(other.toolset).__name__} and {type(toolset).__name__} both offer "
                        f"a tool named {tool.method.name!r}. Rename one with @rp.tool(name=...)."
                    )
                self.tools[tool.method.name] = Mounted(toolset, tool)
        if self.tools:
            self.options = {"tools": msgspec.Raw(jsontext.encode(self.schemas()))}
        for toolset in toolsets:
            # Listed first, so that a setup which is cut short is torn down too.
            self._started.append(toolset)
            if setup := getattr(toolset, "setup", None):
                await invoke(setup)

    def schemas(self) -> list[dict[str, Any]]:
        return [mounted.tool.schema for mounted in self.tools.values()]

    def take_teardowns(self) -> list[Callable[..., Any]]:
        """Each once, the last started first."""
        started, self._started = self._started, []
        return [hook for toolset in started[::-1] if (hook := getattr(toolset, "teardown", None))]
