"""tau2-bench's airline and retail domains as a taskset."""

from rollpool.adapters.tau2.taskset import Tau2

__all__ = ["Tau2"]
