"""TextArena's games as a taskset."""

from rollpool.adapters.textarena.taskset import TextArena

__all__ = ["TextArena"]
