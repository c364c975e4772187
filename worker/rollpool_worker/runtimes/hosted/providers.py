"""What differs between providers. Run as a program, it removes the sandboxes of one worker."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import NamedTuple

WORKER_LABEL, ROLLOUT_LABEL = "rollpool.worker", "rollpool.rollout"
_APP = "rollpool"
_LIFETIME_MINUTES = 10  # After the worker was last heard from.


class Provider(NamedTuple):
    options: dict[str, object]
    """For Harbor's environment of this name. They give a sandbox its lifetime."""
    whole_units: bool
    """Whether it counts in whole CPUs and GiB."""
    is_rate_limit: Callable[[Exception], bool]
    remove: Callable[[dict[str, str]], Awaitable[None]]


def _modal_is_busy(error: Exception) -> bool:
    from modal.exception import ResourceExhaustedError

    return isinstance(error, ResourceExhaustedError)


async def _remove_from_modal(labels: dict[str, str]) -> None:
    from modal import App, Sandbox

    app = await App.lookup.aio(_APP)
    found = [sandbox async for sandbox in Sandbox.list.aio(app_id=app.app_id, tags=labels)]
    await asyncio.gather(*(sandbox.terminate.aio() for sandbox in found), return_exceptions=True)


def _daytona_is_busy(error: Exception) -> bool:
    from harbor.environments.daytona.utils import is_transient_daytona_error

    return getattr(error, "status_code", None) == 429 or is_transient_daytona_error(error)


async def _remove_from_daytona(labels: dict[str, str]) -> None:
    from daytona import AsyncDaytona, ListSandboxesQuery

    async with AsyncDaytona() as daytona:
        found = [sandbox async for sandbox in daytona.list(ListSandboxesQuery(labels=labels))]
        ours = [sandbox for sandbox in found if labels.items() <= sandbox.labels.items()]
        await asyncio.gather(*(sandbox.delete() for sandbox in ours), return_exceptions=True)


PROVIDERS = {
    "modal": Provider(
        {"app_name": _APP, "sandbox_idle_timeout_secs": _LIFETIME_MINUTES * 60},
        False,
        _modal_is_busy,
        _remove_from_modal,
    ),
    "daytona": Provider(
        # Each sandbox holds a connection while it waits, so their number must not be capped.
        {"ttl_minutes": _LIFETIME_MINUTES, "connection_pool_maxsize": None},
        True,
        _daytona_is_busy,
        _remove_from_daytona,
    ),
}

if __name__ == "__main__":
    asyncio.run(PROVIDERS[sys.argv[1]].remove({WORKER_LABEL: sys.argv[2]}))  # type: ignore[arg-type]
