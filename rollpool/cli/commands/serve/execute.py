"""What `rollpool serve` does."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

import click
import uvloop

from rollpool.async_pool import AsyncPool
from rollpool.cli.flags.run_flags import Flags
from rollpool.cli.flags.taskset_flags import resolve
from rollpool.client.connection import Remote
from rollpool.serving.service import NO_MODEL, Service
from rollpool_protocol.errors import UsageError
from rollpool_worker.settings import NodeSettings

Frontend = Callable[[Service], AbstractAsyncContextManager[str]]
"""A server for one protocol. It serves while it is entered, and gives its address."""


class _Pool(AsyncPool):
    """A pool on a ready-made target, whose failure can be waited for."""

    def __init__(self, target: Remote | NodeSettings) -> None:
        super().__init__()
        self._target = target

    async def until_it_fails(self) -> NoReturn:
        connection, failed = self._open_session().connection, asyncio.Event()
        connection.on_failure.add(lambda _: failed.set())
        while connection.error is None:
            await failed.wait()
        raise connection.error


def execute(
    flags: Flags,
    http: str | None,
    zmq: str | None,
    allowed: tuple[str, ...],
    origins: tuple[str, ...],
) -> None:
    if flags.local and not flags.model:
        raise UsageError("--local needs the model to serve: add --model NAME.")
    flags = replace(flags, model=flags.model or NO_MODEL)
    agent, target, settings = flags.agent(), flags.target(), dict(flags.settings)
    frontends: list[Frontend] = []
    with ExitStack() as stack:
        if http is not None:
            from rollpool.serving import app, cors, math
            from rollpool.web.access import listen

            listener = stack.enter_context(listen(http))
            listed = cors.read_origins(origins)
            frontends.append(
                partial(app.serve_http, listener, most_tasks=flags.tasks, origins=listed)
            )
            if flags.taskset == "math":
                settings = math.settings_from_environment() | settings
        if zmq is not None:
            from rollpool.adapters.verifiers.server import serve_zmq

            frontends.append(partial(serve_zmq, zmq))
        taskset = resolve(flags.taskset, settings)
        agent = stack.enter_context(flags.served(agent))
        pool = _Pool(target)
        service = Service(pool, taskset, agent, allowed, flags.concurrency, flags.priority)
        with suppress(asyncio.CancelledError):
            uvloop.run(_serve(pool, service, frontends))


async def _serve(pool: _Pool, service: Service, frontends: list[Frontend]) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        # A second signal must not break off the cleaning up.
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: task.cancelling() or task.cancel()
        )
    # The pool closes first, so that callers who are waiting are told why.
    async with AsyncExitStack() as stack, pool:
        for frontend in frontends:
            click.echo(await stack.enter_async_context(frontend(service)))
        await pool.until_it_fails()
