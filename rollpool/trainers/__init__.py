"""Adapters for trainers that bring their own loop: `trl`, `trl_async`, `verl` and `slime`.

Each such trainer draws rows from a dataset. `dataset` makes them from a taskset, and the adapter
plays the task that a row names.
"""

from rollpool.trainers.rows import dataset

__all__ = ["dataset"]
