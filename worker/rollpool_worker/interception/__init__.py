"""The worker's HTTP door to the call pipeline."""

from rollpool_worker.interception.server import InterceptionServer

__all__ = ["InterceptionServer"]
