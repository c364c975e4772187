"""What `nodes=` asks for. Ray itself is imported only when the pool starts."""

import asyncio
import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

from rollpool.client.connection import Connection
from rollpool.client.embedded.broker import Page
from rollpool_protocol.errors import UsageError
from rollpool_worker.settings import Elastic, NodeSettings

# The pool replaces its own nodes, and they must end with it.
_RESERVED = ("name", "lifetime", "get_if_exists", "max_restarts", "max_concurrency")


class OnRay:
    """The checked arguments of a pool on Ray."""

    def __init__(
        self, nodes: int | Elastic | None, settings: NodeSettings, options: Mapping[str, Any] | None
    ) -> None:
        if nodes is None:
            raise UsageError("ray_options is for a pool on Ray. Give nodes= as well.")
        if not (isinstance(nodes, Elastic) or (type(nodes) is int and nodes >= 1)):
            raise UsageError(f"nodes must be a whole number from 1, or rp.Elastic, not {nodes!r}")
        if not isinstance(options, Mapping | None):
            raise UsageError("ray_options must be a dict of Ray's actor options.")
        if reserved := [name for name in _RESERVED if name in (options or {})]:
            raise UsageError(f"the pool decides the Ray option {reserved[0]}. Leave it out.")
        if not importlib.util.find_spec("ray"):
            raise UsageError(
                "nodes= needs Ray. Install the extra 'ray': run `pip install 'rollpool[ray]'`."
            )
        self.nodes = nodes if isinstance(nodes, Elastic) else Elastic(nodes, nodes)
        self.settings = settings
        self.options = {
            "num_cpus": settings.workers.max,
            "scheduling_strategy": "SPREAD",
            **(options or {}),
        }

    async def connect(self, page: Page | None = None) -> Connection:
        await asyncio.to_thread(importlib.import_module, "ray")  # It takes seconds.
        from rollpool.ray.connection import RayConnection

        return await RayConnection.start(self.nodes, self.settings, self.options, page)
