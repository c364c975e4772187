"""Someone else's MCP server, as a toolset."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Literal
from urllib.parse import urlsplit

from rollpool_episode.api.checks import HEADER_NAME, checked_env, checked_url
from rollpool_episode.api.sandbox import Sandbox
from rollpool_episode.api.toolset import Toolset

LOOPBACK = "localhost", "127.0.0.1", "0.0.0.0"


class MCPServer(Toolset):
    """An MCP server that is started with a `command` (stdio), or reached at a `url`.

    Listed in `Taskset.toolsets()` it is shared by a worker's rollouts, and in `Task.toolsets()`
    each rollout has its own.

    Args:
        command: The program and its arguments. No shell reads them.
        url: A streamable HTTP endpoint, or one of the older SSE kind if its path ends in `/sse`.
        env: Variables for the command, which inherits little more than PATH and HOME.
        headers: Sent with every request to the URL.
        tools: The server's tools to offer. By default, all.
        prefix: Put before each tool's name, to tell two servers' tools apart.
        repeatable: Whether its tools may run again after a crash, or the names of those that may.
        placement: `"runtime"` starts the command inside the rollout's runtime, or takes the URL
            as one on that runtime's own loopback.
        sandbox: Starts the command in a runtime of its own instead, apart from the agent's.
        ready_s: How long it may take until it lists its tools.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]] | None = None,
        *,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        tools: Collection[str] | None = None,
        prefix: str = "",
        repeatable: bool | Collection[str] = True,
        placement: Literal["process", "runtime"] = "process",
        sandbox: Sandbox | None = None,
        ready_s: float = 60.0,
    ) -> None:
        for name, value in {"command": command, "tools": tools, "repeatable": repeatable}.items():
            if isinstance(value, str):
                raise TypeError(f"an MCP server's {name} is a list of strings, not one string")
        if bool(command) == bool(url):
            raise ValueError("an MCP server needs either a command or a url")
        if url and (env or sandbox):
            raise ValueError("env and sandbox are for an MCP server's command, not for a url")
        if url and placement == "runtime" and urlsplit(url).hostname not in LOOPBACK:
            raise ValueError("the url of an MCP server in the runtime must be on its loopback")
        if command and headers:
            raise ValueError("headers are for an MCP server's url, not for a command")
        if not ready_s > 0:
            raise ValueError(f"ready_s must be above 0, not {ready_s}")
        self.command = [os.fspath(argument) for argument in command or ()]
        self.url = url and checked_url(url, "/mcp")
        self.env, self.headers = checked_env(env or {}), _checked_headers(headers or {})
        self.tools, self.prefix, self.repeatable = tools, prefix, repeatable
        self.placement = "runtime" if sandbox else placement
        self.sandbox, self.ready_s = sandbox, ready_s


def _checked_headers(headers: Mapping[str, object]) -> dict[str, str]:
    """The headers, checked. The values may be secret, so no message quotes one."""
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot be the name of a header")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise ValueError(f"the value of the header {name} must be printable ASCII")
    return {name: str(value).strip() for name, value in headers.items()}
