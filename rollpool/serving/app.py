"""The task app: its routes, and who may use them."""

import socket
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, closing

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rollpool.serving import cors, openapi
from rollpool.serving.bodies import Problem
from rollpool.serving.catalogue import Catalogue
from rollpool.serving.contract import NO_KEY, Contract
from rollpool.serving.exchange import failures_as_json, reply
from rollpool.serving.keys import VARIABLE, Keys
from rollpool.serving.math import profile_of
from rollpool.serving.profile import Profile
from rollpool.serving.proxy import Proxy
from rollpool.serving.service import Service
from rollpool.serving.traces import Traces
from rollpool.web.listening import listening
from rollpool_episode.api.settings import Limits
from rollpool_protocol import log

_OPEN = ("/", "/health", "/health/rollout")
_LAST_REPLIES_S = 1.0


@asynccontextmanager
async def serve_http(
    listener: socket.socket,
    service: Service,
    most_tasks: int | None = None,
    origins: Collection[str] = (),
) -> AsyncIterator[str]:
    """Gives the URL, once the tasks are loaded."""
    profile = profile_of(service.taskset)
    with closing(Catalogue(service.taskset, most_tasks, profile.cut)) as catalogue:
        await catalogue.open()
        app = _app(service, catalogue, profile)
        if origins:
            cors.allow(app, origins)
        async with listening(app, listener, _LAST_REPLIES_S) as url:
            yield url


def _app(service: Service, catalogue: Catalogue, profile: Profile) -> web.Application:
    if not (keys := Keys()):
        log.warning(f"{VARIABLE} is not set, so every route but / answers 503")
    contract = Contract(service, catalogue, profile, keys)

    async def description(_: web.Request) -> web.Response:
        return reply(openapi.describe(profile.name, catalogue.classes))

    most_bytes = Limits(**service.agent.limits).request_bytes
    app = web.Application(middlewares=[failures_as_json, _guard(keys)], client_max_size=most_bytes)
    proxy = Proxy(service.agent, profile)
    app.on_cleanup.append(lambda _: proxy.http.close())
    app.add_routes(
        [
            web.get("/", contract.root),
            web.get("/health", contract.health),
            web.get("/health/rollout", contract.rollout_health),
            web.get("/info", contract.info),
            web.get("/task_info", contract.task_info),
            web.post("/rollout", contract.rollout),
            web.post("/proxy/v1/chat/completions", proxy.complete),
            web.post("/traces", Traces(service, catalogue).stream),
            web.get("/openapi.json", description),
        ]
    )
    return app


def _guard(keys: Keys) -> Middleware:
    """Closes every path that is not listed as open, so a new route cannot be left unguarded."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.rel_url.raw_path in _OPEN or keys.admit(request):
            return await handler(request)
        if not keys:
            return reply(NO_KEY, 503)
        advice = "send the key in X-API-Key, X-API-Keys or 'Authorization: Bearer'"
        response = reply(Problem(advice), 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    return check
