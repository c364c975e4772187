"""A rollout worker pool for reinforcement learning on language models.

The names in `__all__` are the public interface. Each loads on first use, so that importing the
package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollpool.authoring.debugging import debug
    from rollpool.batching.batch import Batch, Shard
    from rollpool.client.pool import AsyncPool
    from rollpool.client.sync import Pool
    from rollpool.data import read_tasks
    from rollpool.local.handle import LocalModel
    from rollpool.parquet import write_parquet
    from rollpool_episode.agent import Agent
    from rollpool_episode.command import Command
    from rollpool_episode.episode import Episode, Seat
    from rollpool_episode.errors import InfrastructureError
    from rollpool_episode.harness import Harness, HarnessContext
    from rollpool_episode.marks import group_reward, metric, reward, stop, tool
    from rollpool_episode.mcpserver import MCPServer
    from rollpool_episode.rubric import Rubric
    from rollpool_episode.runtime import Runtime, Sandbox
    from rollpool_episode.samples import Sample, Samples
    from rollpool_episode.settings import Tokens
    from rollpool_episode.task import Task, Taskset
    from rollpool_episode.toolset import Image, State, Toolset
    from rollpool_episode.trace import Trace
    from rollpool_episode.tracefile import read_traces
    from rollpool_protocol.errors import PoolError, UsageError
    from rollpool_worker.node.settings import Elastic

__all__ = [
    "Agent",
    "AsyncPool",
    "Batch",
    "Command",
    "Elastic",
    "Episode",
    "Harness",
    "HarnessContext",
    "Image",
    "InfrastructureError",
    "LocalModel",
    "MCPServer",
    "Pool",
    "PoolError",
    "Rubric",
    "Runtime",
    "Sample",
    "Samples",
    "Sandbox",
    "Seat",
    "Shard",
    "State",
    "Task",
    "Taskset",
    "Tokens",
    "Toolset",
    "Trace",
    "UsageError",
    "debug",
    "group_reward",
    "metric",
    "read_tasks",
    "read_traces",
    "reward",
    "stop",
    "tool",
    "write_parquet",
]

_HOMES = {
    "rollpool.authoring.debugging": ["debug"],
    "rollpool.batching.batch": ["Batch", "Shard"],
    "rollpool.client.pool": ["AsyncPool"],
    "rollpool.client.sync": ["Pool"],
    "rollpool.local.handle": ["LocalModel"],
    "rollpool.data": ["read_tasks"],
    "rollpool.parquet": ["write_parquet"],
    "rollpool_episode.agent": ["Agent"],
    "rollpool_episode.command": ["Command"],
    "rollpool_episode.episode": ["Episode", "Seat"],
    "rollpool_episode.errors": ["InfrastructureError"],
    "rollpool_episode.harness": ["Harness", "HarnessContext"],
    "rollpool_episode.marks": ["group_reward", "metric", "reward", "stop", "tool"],
    "rollpool_episode.mcpserver": ["MCPServer"],
    "rollpool_episode.rubric": ["Rubric"],
    "rollpool_episode.runtime": ["Runtime", "Sandbox"],
    "rollpool_episode.samples": ["Sample", "Samples"],
    "rollpool_episode.settings": ["Tokens"],
    "rollpool_episode.task": ["Task", "Taskset"],
    "rollpool_episode.toolset": ["Image", "State", "Toolset"],
    "rollpool_episode.trace": ["Trace"],
    "rollpool_episode.tracefile": ["read_traces"],
    "rollpool_protocol.errors": ["PoolError", "UsageError"],
    "rollpool_worker.node.settings": ["Elastic"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(import_module(home), name)
                return value
        raise AttributeError(f"module 'rollpool' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
