"""A broker's routes. One that is added to the list is guarded like the rest."""

from aiohttp import web

from rollpool.web import metrics
from rollpool.web.server import WebServer
from rollpool_broker.server import BrokerServer


def broker_routes(server: WebServer, broker: BrokerServer) -> list[web.RouteDef]:
    async def get_metrics(_: web.Request) -> web.Response:
        body = metrics.render(await server.ask(broker.status))
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    return [web.get("/metrics", get_metrics)]
