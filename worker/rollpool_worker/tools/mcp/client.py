"""The worker's end of an outside MCP server. Importing this takes over a second."""

import asyncio
import logging
import os
import re
from collections.abc import Coroutine
from typing import Any, TypeVar
from urllib.parse import urlsplit

import mcp_types as types
from mcp.client.client import Client
from mcp.shared import exceptions
from mcp.shared.exceptions import MCPError

from rollpool_episode import json_text
from rollpool_episode.api.mcp_server import MCPServer
from rollpool_episode.api.runtime import Runtime
from rollpool_episode.errors import describe
from rollpool_episode.secrets import Secrets
from rollpool_protocol.errors import UsageError
from rollpool_protocol.text import shorten
from rollpool_worker.tools.mcp.transports import StatusError, over_http, over_stdio
from rollpool_worker.tools.outputs import Output, Picture, mistake
from rollpool_worker.tools.remote.process import ToolsetProcess
from rollpool_worker.tools.remote.restarting import ToolCaller, ToolsetConnection, ToolsetDown
from rollpool_worker.usercode.signatures import Offer, chat_schema

T = TypeVar("T")
_RETRY_S = 0.25
_GOODBYE_S = 2.0
_NAME_CHARS = 64
# How servers in Python, Node and Go word a failure to connect.
_NO_CONNECTION = re.compile(
    r"(?i)connection refused|connect(ion attempts| call) failed|ECONNREFUSED|ENOTFOUND|fetch failed"
    r"|name or service not known|no such host|no route to host"
)
_CUT_OFF = getattr(exceptions, "ConnectionClosedError", ())  # Early releases of `mcp` 2 lack it.

# Whatever it would log becomes a rollout's error, and its tracebacks may quote a secret.
logging.getLogger("mcp.client").setLevel(logging.CRITICAL)


class ServerConnection(ToolsetConnection):
    """One connection to an MCP server, from its start to its death."""

    def __init__(self, server: MCPServer, runtime: Runtime | None) -> None:
        # Arguments and a URL's path may hold a key.
        name = urlsplit(server.url).netloc if server.url else os.path.basename(server.command[0])
        self.label = f"the MCP server {name}"
        self._server, self._runtime = server, runtime
        self._redact = Secrets(vars(server)).redact
        self._child = ToolsetProcess(self.label)
        self._names: dict[str, str] = {}  # From ours to the server's.
        self._socket: str | None = None  # The way to a URL inside the runtime.
        self._trouble = ""  # Why it is not ready yet.
        loop = asyncio.get_running_loop()
        self._listed: asyncio.Future[list[types.Tool]] = loop.create_future()
        self._dead: asyncio.Future[None] = loop.create_future()
        self._client_task: asyncio.Task[None] | None = None

    async def open(self) -> list[Offer]:
        server = self._server
        if server.command:
            await self._child.start(server.command, server.env, self._runtime)
        elif self._runtime is not None:
            if not hasattr(self._runtime, "expose"):
                raise UsageError("only the built-in runtimes can hold an MCP server at a url.")
            url = urlsplit(str(server.url))
            self._socket = await self._runtime.expose(
                url.port or (443 if url.scheme == "https" else 80)
            )
        self._client_task = asyncio.create_task(self._run_client())
        either: list[asyncio.Future[Any]] = [self._listed, self._dead]
        await asyncio.wait(either, timeout=server.ready_s, return_when=asyncio.FIRST_COMPLETED)
        if not self._listed.done():
            why = self._trouble or self._child.last_output()
            self._die(f"{self.label} was not ready in {server.ready_s:g} s (ready_s){why}")
            raise ToolsetDown(self.death)
        return self._offers(self._listed.result())

    async def call(self, caller: ToolCaller, name: str, arguments: bytes) -> Output:
        if name not in self._names:
            raise ToolsetDown(f"{self.label} no longer has this tool since its restart")
        output = await self._while_alive(self._call(self._names[name], json_text.decode(arguments)))
        output.unreachable = output.failed and bool(_NO_CONNECTION.search(str(output.parts)))
        return output

    async def probe(self) -> None:
        await self._while_alive(self._probe())

    async def close(self) -> None:
        self._die(f"{self.label} was stopped")
        try:
            if (task := self._client_task) is not None:
                if self._listed.done():
                    await asyncio.wait([task], timeout=_GOODBYE_S)
                task.cancel()
        finally:
            await self._child.stop()

    async def _run_client(self) -> None:
        """Hold the client open. One task must enter and leave it, and only `close` cancels it."""
        server = self._server
        while self.death is None:
            way = over_http(server.url, server.headers, self._socket) if server.url else None
            try:
                async with Client(way or over_stdio(self._child, self._die), cache=None) as client:
                    self._client = client
                    self._listed.set_result(await self._list())
                    await asyncio.shield(self._dead)
            except Exception as error:
                cause = _root(error)
                is_refused = isinstance(cause, StatusError) and cause.status in (401, 403)
                if self._listed.done() or is_refused or not server.url:
                    self._die(
                        f"{self.label} failed: {self._summary(cause)}{self._child.last_output()}"
                    )
                else:
                    self._trouble = f": {self._summary(cause)}"
                    await asyncio.sleep(_RETRY_S)

    async def _list(self) -> list[types.Tool]:
        page = await self._client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await self._client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

    def _offers(self, tools: list[types.Tool]) -> list[Offer]:
        server, has = self._server, [tool.name for tool in tools]
        repeatable = server.repeatable
        if isinstance(repeatable, bool):
            repeatable = has if repeatable else ()
        if missing := [name for name in (*(server.tools or ()), *repeatable) if name not in has]:
            listed = shorten(", ".join(has), 1000) or "none"
            raise UsageError(f"{self.label} has no tool {missing[0]!r}. Its tools are: {listed}")
        offers = []
        for tool in tools:
            if server.tools is None or tool.name in server.tools:
                # Model servers take fewer names than MCP does.
                name = re.sub(r"[^A-Za-z0-9_-]", "_", server.prefix + tool.name)[:_NAME_CHARS]
                self._names[name] = tool.name
                parameters: dict[str, Any] = {"properties": {}} | tool.input_schema
                schema = chat_schema(name, tool.description or "", parameters)
                offers.append(Offer(name, schema, tool.name in repeatable))
        return offers

    async def _while_alive(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        either: list[asyncio.Future[Any]] = [task, self._dead]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if task.done() and not task.cancelled():
                return task.result()
            raise ToolsetDown(self.death or f"{self.label} dropped the call")
        finally:
            task.cancel()

    async def _call(self, name: str, arguments: dict[str, Any]) -> Output:
        try:
            output = _output(await self._client.call_tool(name, arguments))
        except Exception as error:
            await self._probe()  # A server that has lost our session refuses this too.
            if not isinstance(error, MCPError) or _is_garbled_or_cut_off(error):
                raise ToolsetDown(f"{self.label} failed: {self._summary(_root(error))}") from None
            output = mistake(error.message)
        if output.failed:  # Not a result: a harmless header or variable may rightly be part of one.
            output.parts = [self._redact(p) if isinstance(p, str) else p for p in output.parts]
            output.structured = output.structured and self._redact(output.structured)
        return output

    async def _probe(self) -> None:
        try:
            await self._client.list_tools()
        except Exception as error:
            self._die(f"{self.label} no longer answers: {self._summary(_root(error))}")
            raise ToolsetDown(self.death) from None

    def _summary(self, error: BaseException) -> str:
        text = str(error) if isinstance(error, MCPError | StatusError) else describe(error)
        return shorten(re.sub(r"(https?://[^/\s]+)/\S*", r"\1", self._redact(text)), 500)

    def _die(self, why: str) -> None:
        self.death = self.death or why
        if not self._dead.done():
            self._dead.set_result(None)


def _is_garbled_or_cut_off(error: MCPError) -> bool:
    return error.code == types.PARSE_ERROR or isinstance(error, _CUT_OFF)


def _root(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error.__cause__ or error if isinstance(error, MCPError) else error


def _output(result: types.CallToolResult) -> Output:
    parts = [_part(block) for block in result.content]
    value = result.structured_content
    text = None if value is None else json_text.encode(value).decode()
    if text and not parts:
        parts = [text]
    return Output(parts, bool(result.is_error), text if isinstance(value, dict) else None)


def _part(block: types.ContentBlock) -> str | Picture:
    """A content block as a part of the output. A kind that no model takes becomes a marker."""
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent):
        return Picture(block.mime_type, block.data)
    if isinstance(block, types.ResourceLink):
        return f"[resource {block.name}: {block.uri}]"
    if not isinstance(block, types.EmbeddedResource):
        return f"[{block.type}]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    if resource.mime_type and resource.mime_type.startswith("image/"):
        return Picture(resource.mime_type, resource.blob)
    return f"[binary resource: {resource.uri}]"
