"""reasoning-gym's generated problems as a taskset."""

from rollpool.adapters.reasoning_gym.taskset import ReasoningGym

__all__ = ["ReasoningGym"]
