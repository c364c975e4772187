"""An OpenEnv server as a taskset. It speaks the protocol itself, and needs no package."""

from rollpool.adapters.openenv.taskset import OpenEnv

__all__ = ["OpenEnv"]
