"""A folder of Harbor tasks as a taskset. It reads them itself, and does not need Harbor."""

from rollpool.adapters.harbor.taskset import Harbor

__all__ = ["Harbor"]
