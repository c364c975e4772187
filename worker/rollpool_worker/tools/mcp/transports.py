"""The ways to an outside MCP server, as transports for the `mcp` package's client."""

import asyncio
import contextlib
import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
import mcp_types as types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from rollpool_episode import json_text
from rollpool_worker.tools.remote.process import LINE_BYTES, Overlong, ToolsetProcess

_ID = re.compile(rb'"id"\s*:\s*(\d{1,18})\s*[,}]')
_CONNECT_S = 10.0
_KEEP_ALIVE_S = 2.0  # Below any server's, or a call could be sent as the server hangs up.


class StatusError(httpx2.RequestError):
    """An HTTP status that no tool call can be blamed for."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP status {status}")
        self.status = status


@contextlib.asynccontextmanager
async def over_stdio(child: ToolsetProcess, on_end: Callable[[str], None]) -> AsyncIterator[Any]:
    """Unlike the package's own transport, this works in a runtime and bounds a line's length."""
    to_session, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_session = anyio.create_memory_object_stream[SessionMessage]()

    async def read() -> None:
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for line in child.lines():
                if (message := _parse(line)) is not None:
                    await to_session.send(SessionMessage(message))
                elif isinstance(line, bytes):
                    child.keep_output(line + b"\n")  # Many servers log to their standard output.
            on_end(await child.describe_end())

    async def write() -> None:
        with contextlib.suppress(anyio.ClosedResourceError):
            async for sent in from_session:
                child.send(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode())

    tasks = [asyncio.create_task(read()), asyncio.create_task(write())]
    try:
        with to_session, incoming, outgoing, from_session:
            yield incoming, outgoing
    finally:
        for task in tasks:
            task.cancel()


def _parse(line: bytes | Overlong) -> types.JSONRPCMessage | None:
    """A line as a message. An unreadable answer fails its own call, if its id can be found."""
    if isinstance(line, Overlong):
        text = f"the result is over {LINE_BYTES:,} bytes"
        return _failure(line.start + b" " + line.end, types.INTERNAL_ERROR, text)
    try:
        value = json_text.decode_loosely(line)[0]
        return types.jsonrpc_message_adapter.validate_python(value, by_name=False)
    except ValueError:
        if b'"jsonrpc"' not in line or b'"method"' in line or not line.startswith(b"{"):
            return None
        return _failure(line, types.PARSE_ERROR, "its answer is not JSON-RPC")


def _failure(line: bytes, code: int, text: str) -> types.JSONRPCError | None:
    if (found := _ID.search(line)) is None:
        return None
    error = types.ErrorData(code=code, message=text)
    return types.JSONRPCError(jsonrpc="2.0", id=int(found[1]), error=error)


@contextlib.asynccontextmanager
async def over_http(url: str, headers: Mapping[str, str], socket: str | None) -> AsyncIterator[Any]:
    """`socket` is the path of a Unix socket to connect to, in place of the URL's host."""
    parts = urlsplit(url)
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE_S)
    way = partial(httpx2.AsyncHTTPTransport, uds=socket, limits=limits)
    client = await asyncio.to_thread(  # Loading the certificates takes a while.
        httpx2.AsyncClient,
        headers=dict(headers),
        timeout=httpx2.Timeout(None, connect=_CONNECT_S),  # A call has the tool's deadline.
        limits=limits,
        transport=await asyncio.to_thread(way) if socket else None,
        event_hooks={"response": [_check_status]},
        trust_env=parts.hostname not in ("127.0.0.1", "::1", "localhost"),
    )
    options = {"max_sse_event_size": LINE_BYTES, "keep_open_on_network_error": True}
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(client.aclose)
        if parts.path.rstrip("/").endswith("/sse"):
            connect = _with_known(
                sse_client, url, httpx_client_factory=lambda **_: client, **options
            )
        else:
            connect = _with_known(streamable_http_client, url, http_client=client, **options)
        yield await stack.enter_async_context(connect)


async def _check_status(response: httpx2.Response) -> None:
    """Raise for a server's fault, which the package would report like a refused tool call."""
    request, status = response.request, response.status_code
    is_era_probe = request.headers.get("mcp-method") == "server/discover"  # Old servers choke.
    is_fault = status in (401, 403, 407, 408, 429) or status >= 500
    if is_fault and request.method == "POST" and not is_era_probe:
        raise StatusError(status)


def _with_known(function: Callable[..., Any], url: str, **options: object) -> Any:
    """Call with the options that the function has. Early releases of `mcp` 2 lack some."""
    known = inspect.signature(function).parameters
    return function(url, **{name: value for name, value in options.items() if name in known})
