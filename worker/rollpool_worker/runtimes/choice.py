"""Which runtime a rollout gets, and whether it can give what the task needs."""

import copy
from importlib import import_module

from rollpool_episode.api.agent import DEFAULT_RUNTIME, Agent
from rollpool_episode.api.runtime import Runtime
from rollpool_episode.api.sandbox import Sandbox, is_wide_open, overridden
from rollpool_protocol.errors import UsageError
from rollpool_worker.runtimes.base import LocalRuntime
from rollpool_worker.runtimes.budget import Amounts
from rollpool_worker.runtimes.building import builder
from rollpool_worker.runtimes.node_files import SandboxNode

_BUILT_IN = {
    "subprocess": ("subprocess_runtime", "Subprocess"),
    "bubblewrap": ("bubblewrap", "Bubblewrap"),
    "docker": ("docker", "Docker"),
    "apptainer": ("apptainer", "Apptainer"),
    "modal": ("hosted.runtime", "Modal"),
    "daytona": ("hosted.runtime", "Daytona"),
}


def choose(agent: Agent, asked: Sandbox | None, node: SandboxNode) -> tuple[Runtime, Sandbox]:
    """An unstarted runtime and its sandbox's settings. Raises UsageError if it cannot meet them."""
    if asked is not None and asked.mounts:
        raise UsageError(
            "a task may not mount the worker's files. Set mounts on the agent's sandbox."
        )
    sandbox = overridden(asked, agent.sandbox)
    runtime: Runtime
    name: str
    if agent.runtime is None or isinstance(agent.runtime, str):
        module, cls = _BUILT_IN[name := agent.runtime or DEFAULT_RUNTIME]
        runtime = getattr(import_module(f"{__package__}.{module}"), cls)(node)
    else:
        runtime, name = copy.deepcopy(agent.runtime), type(agent.runtime).__name__
    has_policy = sandbox.network == "closed" or sandbox.allow or sandbox.block
    if not runtime.isolated and (sandbox.isolated or has_policy or sandbox.own_loopback):
        raise UsageError(
            f"the task needs {'isolation' if sandbox.isolated else 'a network policy'}, which the "
            f"runtime {name!r} cannot give. Use the runtime 'bubblewrap', 'docker' or 'apptainer'."
        )
    has_snapshots = isinstance(runtime, LocalRuntime) and runtime.has_snapshots
    is_open = is_wide_open(sandbox)
    if runtime.isolated and not has_snapshots and sandbox.prepare_network == "open" and not is_open:
        raise UsageError(
            f"the runtime {name!r} has no snapshots, so `prepare` runs in the agent's own sandbox, "
            "and cannot have an open network. Leave out prepare_network, or use another runtime."
        )
    if sandbox.build is not None and sandbox.image is None:
        if not (isinstance(runtime, LocalRuntime) and runtime.isolated and runtime.is_on_node):
            raise UsageError(
                f"the task needs its Dockerfile built, which the runtime {name!r} cannot do. Give "
                "it an image, or use the runtime 'bubblewrap', 'docker' or 'apptainer'."
            )
        builder(runtime)
    runtime.check(sandbox)
    if isinstance(runtime, LocalRuntime) and runtime.is_on_node:
        if sandbox.own_loopback and runtime.shares_network(sandbox):
            sandbox = sandbox.model_copy(update={"allow": ("*",)})
        node.budget.check(Amounts.of(sandbox))
    return runtime, sandbox
