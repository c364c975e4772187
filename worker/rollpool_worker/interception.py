"""The worker's HTTP door to the call pipeline. A secret opens one rollout, while it runs."""

import asyncio
import secrets
import socket
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
import openai
from aiohttp import web

from rollpool_episode import jsontext
from rollpool_episode.history import Message
from rollpool_episode.settings import over_limit, too_deep
from rollpool_protocol.events import ROOT, Call
from rollpool_worker.faults import Fault, Halt
from rollpool_worker.models.replies import canonical
from rollpool_worker.rollout.pipeline import call_model
from rollpool_worker.rollout.play import Play

_KEEP_ALIVE_S = 3600.0  # Longer than any client keeps an idle connection, so the client closes.
_OURS = ("model", "messages", "stream", "stream_options")
_sorted_json = msgspec.json.Encoder(order="sorted").encode


@dataclass(slots=True)
class _Seat:
    play: Play
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


class _BadRequest(Exception):
    pass


class InterceptionServer:
    def __init__(self) -> None:
        self._seats: dict[str, _Seat] = {}

    async def start(self, listener: socket.socket) -> None:
        self.port: int = listener.getsockname()[1]
        self.base_url = f"http://127.0.0.1:{self.port}/v1"
        self.client = await asyncio.to_thread(_sdk_client, self.base_url)
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=_KEEP_ALIVE_S,
        )
        self._server = await asyncio.get_running_loop().create_server(
            server, sock=listener, backlog=4096
        )

    @asynccontextmanager
    async def admit(self, play: Play) -> AsyncIterator[str]:
        secret = f"rp-{secrets.token_urlsafe(24)}"
        seat = self._seats[secret] = _Seat(play)
        try:
            yield secret
        finally:
            del self._seats[secret]
            for call in seat.calls:
                call.cancel()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        seat = self._seats.get(bearer) or self._seats.get(request.headers.get("x-api-key", ""))
        if seat is None:
            return _error(401, "this key opens no running rollout", "invalid_api_key")
        is_mcp = request.path == "/mcp"
        if not is_mcp and (request.method, request.path) != ("POST", "/v1/chat/completions"):
            return _error(404, f"{request.method} {request.path} is not served here", "not_found")
        task, play = asyncio.current_task(), seat.play
        assert task is not None
        seat.calls.add(task)
        try:
            if is_mcp:
                from rollpool_worker.mcp.server import handle

                return await handle(play, request)
            return await _complete(play, await _read(request, play))
        except _BadRequest as error:
            return _error(400, str(error), "invalid_request")
        except Halt as halt:
            return _error(400, str(halt), halt.reason)
        except Fault as fault:
            # The harness may mend a request that was refused. Any other fault is not its doing.
            if fault.failure.code == "request_refused":
                play.last_refusal = fault
            else:
                play.end(fault)
            return _error(400, fault.failure.message, fault.failure.code)
        finally:
            seat.calls.discard(task)


def _sdk_client(base_url: str) -> openai.AsyncOpenAI:
    # The pipeline has the retries and the deadlines, and loopback needs no proxy.
    limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None)
    http = openai.DefaultAsyncHttpxClient(limits=limits, trust_env=False)
    client = openai.AsyncOpenAI(
        base_url=base_url, api_key="unset", max_retries=0, timeout=None, http_client=http
    )
    _ = client.chat.completions  # Loads its types now, off the event loop.
    return client


async def _read(request: web.BaseRequest, play: Play) -> dict[str, Any]:
    limits, data = play.job.limits, bytearray()
    async for chunk in request.content.iter_any():
        data += chunk
        if len(data) > limits.request_bytes:
            size = request.content_length or len(data)
            raise _BadRequest(over_limit("the request", size, limits, "request_bytes"))
    try:
        body, _ = jsontext.decode_loosely(bytes(data))
    except ValueError as error:
        raise _BadRequest(f"the request is not JSON: {error}") from None
    messages = body.get("messages") if isinstance(body, dict) else None
    if not (isinstance(messages, list) and messages):
        raise _BadRequest("the request needs a list of messages")
    if not all(isinstance(message, dict) and "role" in message for message in messages):
        raise _BadRequest("each message needs a role")
    if body.get("n") not in (None, 1):
        raise _BadRequest("n must be 1: ask for more rollouts instead")
    if jsontext.nested_beyond(body, limits.nesting):
        raise _BadRequest(too_deep("the request", limits))
    return dict(body)


async def _complete(play: Play, body: dict[str, Any]) -> web.Response:
    node = ROOT
    for message in body["messages"]:
        node = play.recorder.node(node, jsontext.encode(canonical(message)))
    options = {name: value for name, value in body.items() if name not in _OURS}
    index, reply = await call_model(play, node, options, zlib.crc32(_sorted_json(options)))
    play.last_refusal = None
    call = play.recorder.history.calls[index]
    head = {"id": f"chatcmpl-{index}", "created": int(time.time()), "model": play.job.agent.model}
    if body.get("stream"):
        options = body.get("stream_options") or {}
        with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        events = _stream(head, reply, call, with_usage)
        return web.Response(body=events, content_type="text/event-stream")
    choice = {"index": 0, "message": reply, "finish_reason": call.finish_reason, "logprobs": None}
    completion = {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(call)}
    return web.Response(body=jsontext.encode(completion), content_type="application/json")


def _stream(head: dict[str, Any], reply: Message, call: Call, with_usage: bool) -> bytes:
    """A whole reply as server-sent events. It is recorded before the agent sees any of it."""
    for index, request in enumerate(reply.get("tool_calls", ())):
        request["index"] = index
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": reply, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": call.finish_reason}]},
    ]
    if with_usage:
        chunks.append({"choices": [], "usage": _usage(call)})
    head = head | {"object": "chat.completion.chunk"}
    events = [*(jsontext.encode(head | chunk) for chunk in chunks), b"[DONE]"]
    return b"".join(b"data: %b\n\n" % event for event in events)


def _usage(call: Call) -> dict[str, int]:
    return {
        "prompt_tokens": call.prompt_tokens,
        "completion_tokens": call.completion_tokens,
        "total_tokens": call.prompt_tokens + call.completion_tokens,
    }


def _error(status: int, message: str, code: str | None) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.Response(
        status=status,
        body=jsontext.encode({"error": error}),
        content_type="application/json",
        headers={"x-should-retry": "false"},
    )
