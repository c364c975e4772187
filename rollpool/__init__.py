"""A rollout worker pool for reinforcement learning on language models.

The names in `__all__` are the public interface. Each loads on first use, so that importing the
package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollpool.async_pool import AsyncPool
    from rollpool.authoring.debugging import debug
    from rollpool.batching.batch import Batch, Shard
    from rollpool.batching.curriculum import Candidate, Curriculum
    from rollpool.batching.difficulty import Difficulty
    from rollpool.data import read_tasks
    from rollpool.local.handle import LocalModel
    from rollpool.pool import Pool
    from rollpool.runs.parquet import write_parquet
    from rollpool_episode.api.agent import Agent
    from rollpool_episode.api.command import Command
    from rollpool_episode.api.decorators import group_reward, metric, reward, stop, tool
    from rollpool_episode.api.episode import Episode, Seat
    from rollpool_episode.api.folder import Folder
    from rollpool_episode.api.harness import Harness, HarnessContext
    from rollpool_episode.api.mcp_server import MCPServer
    from rollpool_episode.api.preparing import depends_on
    from rollpool_episode.api.rubric import Rubric
    from rollpool_episode.api.runtime import Runtime, Sandbox
    from rollpool_episode.api.settings import Tokens
    from rollpool_episode.api.task import Task, Taskset
    from rollpool_episode.api.toolset import Image, State, Toolset
    from rollpool_episode.errors import InfrastructureError
    from rollpool_episode.trace.files import read_traces
    from rollpool_episode.trace.samples import Sample, Samples
    from rollpool_episode.trace.trace import Trace
    from rollpool_protocol.errors import PoolError, UsageError
    from rollpool_worker.settings import Elastic

__all__ = [
    "Agent",
    "AsyncPool",
    "Batch",
    "Candidate",
    "Command",
    "Curriculum",
    "Difficulty",
    "Elastic",
    "Episode",
    "Folder",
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
    "depends_on",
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
    "rollpool.batching.curriculum": ["Candidate", "Curriculum"],
    "rollpool.batching.difficulty": ["Difficulty"],
    "rollpool.async_pool": ["AsyncPool"],
    "rollpool.pool": ["Pool"],
    "rollpool.local.handle": ["LocalModel"],
    "rollpool.data": ["read_tasks"],
    "rollpool.runs.parquet": ["write_parquet"],
    "rollpool_episode.api.agent": ["Agent"],
    "rollpool_episode.api.command": ["Command"],
    "rollpool_episode.api.episode": ["Episode", "Seat"],
    "rollpool_episode.errors": ["InfrastructureError"],
    "rollpool_episode.api.folder": ["Folder"],
    "rollpool_episode.api.harness": ["Harness", "HarnessContext"],
    "rollpool_episode.api.decorators": ["group_reward", "metric", "reward", "stop", "tool"],
    "rollpool_episode.api.mcp_server": ["MCPServer"],
    "rollpool_episode.api.preparing": ["depends_on"],
    "rollpool_episode.api.rubric": ["Rubric"],
    "rollpool_episode.api.runtime": ["Runtime", "Sandbox"],
    "rollpool_episode.trace.samples": ["Sample", "Samples"],
    "rollpool_episode.api.settings": ["Tokens"],
    "rollpool_episode.api.task": ["Task", "Taskset"],
    "rollpool_episode.api.toolset": ["Image", "State", "Toolset"],
    "rollpool_episode.trace.trace": ["Trace"],
    "rollpool_episode.trace.files": ["read_traces"],
    "rollpool_protocol.errors": ["PoolError", "UsageError"],
    "rollpool_worker.settings": ["Elastic"],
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
