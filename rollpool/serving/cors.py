"""Letting the pages of listed origins call the task app from a browser. They still need its key."""

import re
from collections.abc import Collection, Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from rollpool_protocol.errors import UsageError

_ORIGIN = re.compile(r"(https?)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}
_PREFLIGHT = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Max-Age": "600"}


def read_origins(given: Iterable[str]) -> set[str]:
    """The origins as browsers write them."""
    origins = set()
    for text in given:
        if not (found := _ORIGIN.fullmatch(text.lower())):
            raise UsageError(
                f"--allow-origin: {text!r} is no origin. Give a scheme, a host and perhaps a port, "
                "with no path or wildcard, as in https://app.example.com."
            )
        scheme, host, port = found.groups("")
        origins.add(f"{scheme}://{host}{'' if port == _USUAL_PORTS[scheme] else port}")
    return origins


def allow(app: web.Application, origins: Collection[str]) -> None:
    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or request.headers.get("Origin") not in origins:
            return await handler(request)
        # An SDK sends headers of its own, and none but the key's opens anything.
        asked = request.headers.get("Access-Control-Request-Headers", "")
        return web.Response(
            status=204, headers=_PREFLIGHT | {"Access-Control-Allow-Headers": asked}
        )

    async def mark(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if (origin := request.headers.get("Origin")) in origins:
            response.headers["Access-Control-Allow-Origin"] = str(origin)

    app.middlewares.insert(0, preflight)  # A browser sends no key with it.
    app.on_response_prepare.append(mark)  # Unlike a middleware, this is in time for a stream.
