"""Toolsets that have been started, and the tools they offer together."""

import asyncio
import inspect
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple, get_args

import msgspec

from rollpool_episode import json_text
from rollpool_episode.api.mcp_server import MCPServer
from rollpool_episode.api.runtime import Runtime, Sandbox
from rollpool_episode.api.toolset import Placement, Toolset, own_sandbox
from rollpool_episode.trace.trace import Trace
from rollpool_protocol.errors import UsageError
from rollpool_worker.faults import Fault
from rollpool_worker.tools.backends import Backend
from rollpool_worker.tools.remote.restarting import (
    RestartingToolset,
    ToolsetConnection,
    ToolsetDown,
)
from rollpool_worker.usercode.signatures import Offer, Tool, tools_of

Invoke = Callable[[Callable[..., Any]], Awaitable[Any]]
OpenRuntime = Callable[[Sandbox | None], Awaitable[Runtime]]
_SERVER_PREFIX = re.compile(r"^.*rollpool_+")


class Mounted(NamedTuple):
    """A tool, with the started toolset that answers its calls."""

    toolset: Toolset
    tool: Offer
    remote: RestartingToolset | None  # None for a toolset that runs in the worker.
    stateful: bool  # It can reach the rollout's runtime, state, task or seats, or is its own.


class Toolbox:
    """The tools of a job or a rollout, by name. One made from `shared` offers those too."""

    def __init__(self, shared: "Toolbox | None" = None) -> None:
        self.tools: dict[str, Mounted] = dict(shared.tools) if shared else {}
        self.options: dict[str, Any] = shared.options if shared else {}  # For a model request.
        self.in_runtime: Toolbox | None = None  # These toolsets stop when the agent does.
        self.started: list[Toolset] = []  # Those that run in the worker, even with no tools.
        self.backends: dict[str, Backend] = shared.backends if shared else defaultdict(Backend)
        self._is_shared = shared is None
        self._teardowns: list[Callable[..., Any]] = []
        self._for_runtime: list[Toolset] = []

    @property
    def wants_runtime(self) -> bool:
        tools = (mounted.tool for mounted in self.tools.values())
        return any(isinstance(tool, Tool) and tool.method.wants_runtime for tool in tools)

    async def start(self, toolsets: object, invoke: Invoke) -> None:
        """Start all toolsets but those for the runtime. Run the teardowns even if this raises."""
        if not isinstance(toolsets, list | tuple) or not all(
            isinstance(toolset, Toolset) for toolset in toolsets
        ):
            raise UsageError("toolsets() must return a list of rp.Toolset instances")
        for toolset in toolsets:
            name, placement = type(toolset).__name__, toolset.placement
            if placement == "worker" and not own_sandbox(toolset):
                await self._start_in_worker(toolset, invoke)
            elif placement == "process":
                if own_sandbox(toolset):
                    raise UsageError(f"{name} has a sandbox, so place it in 'worker' or 'runtime'")
                await self._start_remote(toolset, invoke, None)
            elif placement not in ("worker", "runtime"):
                choices = ", ".join(get_args(Placement))
                raise UsageError(f"the placement of {name}, {placement!r}, is none of {choices}")
            elif self._is_shared:
                raise UsageError(
                    f"{name} needs a runtime, and each rollout has its own. "
                    "List it in the task's toolsets(), not in the taskset's."
                )
            else:
                self._for_runtime.append(toolset)

    async def start_in_runtime(self, invoke: Invoke, open_runtime: OpenRuntime) -> None:
        """Call after the task's setup, which may put there what these toolsets need."""
        if self._for_runtime:
            self.in_runtime = in_runtime = Toolbox(self)
            for toolset in self._for_runtime:
                is_inside = toolset.placement == "runtime"
                start = in_runtime._start_remote if is_inside else in_runtime._start_in_worker
                await start(toolset, invoke, await open_runtime(own_sandbox(toolset)))
            self.tools, self.options = in_runtime.tools, in_runtime.options

    def offer_tools_of(self, other: "Toolbox", but: type[Toolset]) -> None:
        """Offer another toolbox's tools too. That toolbox starts and stops them."""
        self.tools |= {n: tool for n, tool in other.tools.items() if type(tool.toolset) is not but}
        self._update_options()

    def offer(self, toolset: Toolset) -> None:
        """Offer a toolset that runs in the worker, and has no setup or teardown."""
        self._mount(toolset, tools_of(type(toolset)), None)

    def find(self, called: str) -> Mounted | None:
        """The tool that a reply calls, also by a program's name such as `mcp__rollpool__add`."""
        return self.tools.get(called) or self.tools.get(_SERVER_PREFIX.sub("", called))

    def schemas(self) -> list[dict[str, Any]]:
        return [mounted.tool.schema for mounted in self.tools.values()]

    def take_teardowns(self) -> list[Callable[..., Any]]:
        """The teardowns that have not been taken yet, that of the last toolset first."""
        teardowns, self._teardowns = self._teardowns, []
        return (self.in_runtime.take_teardowns() if self.in_runtime else []) + teardowns[::-1]

    async def _start_in_worker(
        self, toolset: Toolset, invoke: Invoke, own: Runtime | None = None
    ) -> None:
        # An adapter's toolset learns of its tools from a server.
        listed = getattr(toolset, "_rollpool_offers", None)
        tools = [_with_runtime(tool, own) if own else tool for tool in tools_of(type(toolset))]
        self._mount(toolset, listed or tools, None)
        self.started.append(toolset)
        # Listed first, so that a setup which is cut short is torn down too.
        if teardown := getattr(toolset, "teardown", None):
            self._teardowns.append(teardown)
        if setup := getattr(toolset, "setup", None):
            takes_it = own and inspect.signature(setup).parameters
            await invoke(partial(setup, own) if takes_it else setup)

    async def _start_remote(
        self, toolset: Toolset, invoke: Invoke, runtime: Runtime | None
    ) -> None:
        remote = RestartingToolset(await _connector(toolset, invoke, runtime), self._is_shared)
        self._teardowns.append(remote.stop)
        try:
            self._mount(toolset, await remote.connection.open(), remote)
        except ToolsetDown as down:
            raise UsageError(str(down)) if self._is_shared else Fault("tool", str(down)) from None

    def _mount(
        self, toolset: Toolset, tools: Sequence[Offer], remote: RestartingToolset | None
    ) -> None:
        if not tools and not _may_have_no_tools(toolset):
            raise UsageError(f"{type(toolset).__name__} has no tools. Put @rp.tool on its methods.")
        for tool in tools:
            wants = set(tool.method.wants.values()) if isinstance(tool, Tool) else set()
            mounted = Mounted(toolset, tool, remote, bool(wants - {Trace}) or not self._is_shared)
            if other := self.tools.get(tool.name):
                outside = isinstance(toolset, MCPServer) or isinstance(other.toolset, MCPServer)
                way = "MCPServer(prefix=...)" if outside else "@rp.tool(name=...)"
                raise UsageError(
                    f"{_label(other)} and {_label(mounted)} both offer a tool named "
                    f"{tool.name!r}. Rename one with {way}."
                )
            self.tools[tool.name] = mounted
        self._update_options()

    def _update_options(self) -> None:
        if self.tools:
            self.options = {"tools": msgspec.Raw(json_text.encode(self.schemas()))}


def _with_runtime(tool: Tool, runtime: Runtime) -> Tool:
    """The tool, with this runtime in place of the agent's."""
    method = tool.method
    given = {name: runtime for name, wanted in method.wants.items() if Runtime in wanted.__mro__}
    wants = {name: wanted for name, wanted in method.wants.items() if name not in given}
    function = partial(method.function, **given)
    return replace(tool, method=replace(method, function=function, wants=wants))


def _may_have_no_tools(toolset: Toolset) -> bool:
    """A server decides what it offers, and a toolset may be there just to start something."""
    hooks = "_rollpool_offers", "setup", "teardown"
    return isinstance(toolset, MCPServer) or any(hasattr(toolset, name) for name in hooks)


def _label(mounted: Mounted) -> str:
    return mounted.remote.connection.label if mounted.remote else type(mounted.toolset).__name__


async def _connector(
    toolset: Toolset, invoke: Invoke, runtime: Runtime | None
) -> Callable[[], ToolsetConnection]:
    if isinstance(toolset, MCPServer):
        await asyncio.shield(_importing_mcp())
        from rollpool_worker.tools.mcp.client import ServerConnection

        return partial(ServerConnection, toolset, runtime)
    from rollpool_worker.tools.remote.client import PythonConnection, pack_toolset

    return partial(PythonConnection, toolset, await invoke(partial(pack_toolset, toolset)), runtime)


@cache
def _importing_mcp() -> asyncio.Future[Any]:
    """Import the MCP client in a thread: it takes over a second."""
    return asyncio.ensure_future(
        asyncio.to_thread(import_module, "rollpool_worker.tools.mcp.client")
    )
