"""The HTTP routes, and the bridge between the event loop and the engine's thread."""

import asyncio
import json
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from rollpool.local.engine import Engine, Sequence
from rollpool.local.prompt import Prompter
from rollpool.local.reply import Reply
from rollpool.local.request import ApiError, ChatRequest, parse_request
from rollpool.local.sampling import Sampler, Token

_MAX_REQUEST_BYTES = 64 << 20

NextToken = Callable[[], Awaitable[Token]]


class Server:
    def __init__(self, name: str, engine: Engine, prompter: Prompter) -> None:
        self._name = name
        self._engine = engine
        self._prompter = prompter
        self._created = int(time.time())

    async def serve(self, listener: socket.socket) -> None:
        """Answer on `listener` until SIGINT or SIGTERM."""
        stop = asyncio.Event()
        for signum in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signum, stop.set)
        async with self.listening(listener):
            await stop.wait()

    @asynccontextmanager
    async def listening(self, listener: socket.socket) -> AsyncIterator[None]:
        app = web.Application(middlewares=[_errors_as_json], client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._chat)
        # A disconnect cancels the handler, which in turn drops the sequence.
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
            yield
        finally:
            await runner.cleanup()

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response(self._engine.load())

    async def _models(self, request: web.Request) -> web.Response:
        card = {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "rollpool",
            "max_model_len": self._engine.model.window,
        }
        return web.json_response({"object": "list", "data": [card]})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        chat = parse_request(await request.read())
        if chat.model not in (None, self._name):
            message = f"The model `{chat.model}` does not exist. This server has `{self._name}`."
            raise ApiError(message, param="model", status=404)

        model = self._engine.model
        prompt = self._prompter.prompt(chat)
        limit = chat.reply_limit(len(prompt.token_ids), model.window)
        ends = frozenset(chat.stop_token_ids).union(() if chat.ignore_eos else model.end_ids)
        reply = Reply(
            chat, prompt, self._prompter, model=self._name, max_tokens=limit, end_ids=ends
        )
        with self._generating(chat, prompt.token_ids, limit, ends) as next_token:
            if chat.stream:
                return await _stream(request, reply, next_token, chat.stream_options.include_usage)
            while not reply.finish_reason:
                reply.add(await next_token())
        return web.json_response(reply.whole())

    @contextmanager
    def _generating(
        self, chat: ChatRequest, prompt_ids: list[int], limit: int, ends: frozenset[int]
    ) -> Iterator[NextToken]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Token | Exception] = asyncio.Queue()

        def emit(event: Token | Exception) -> None:
            with suppress(RuntimeError):  # At shutdown the loop closes before the last step ends.
                loop.call_soon_threadsafe(events.put_nowait, event)

        async def next_token() -> Token:
            event = await events.get()
            if isinstance(event, Exception):
                raise ApiError(f"The model failed: {type(event).__name__}: {event}", status=500)
            return event

        sampler = Sampler(
            temperature=chat.temperature,
            top_p=chat.top_p,
            top_k=chat.top_k,
            seed=chat.seed,
            top_logprobs=chat.top_logprobs,
        )
        sequence = Sequence(list(prompt_ids), limit, ends, sampler, emit, chat.cache_salt)
        self._engine.submit(sequence)
        try:
            yield next_token
        finally:
            sequence.cancelled = True


async def _stream(
    request: web.Request, reply: Reply, next_token: NextToken, include_usage: bool
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

    async def send(event: object) -> None:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    with suppress(ConnectionError):  # The client has left.
        await response.prepare(request)
        await send(reply.first_chunk())
        try:
            while not reply.finish_reason:
                reply.add(await next_token())
                await send(reply.latest_chunk())
            if include_usage:
                await send(reply.usage_chunk())
        except ApiError as error:  # The status line has gone, so the error is an event.
            await send(error.body())
        await response.write_eof(b"data: [DONE]\n\n")
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as refused:
        error = refused
    except web.HTTPClientError as refused:
        error = ApiError(f"{request.method} {request.path}: {refused.text}", status=refused.status)
    return web.json_response(error.body(), status=error.status)
