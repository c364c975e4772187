"""Fitting an agent's harness and runtime to a taskset, once for each job, before its rollouts."""

from pathlib import Path

from rollpool_episode.api.agent import Agent
from rollpool_episode.api.command import Command
from rollpool_episode.api.named_agents import is_named
from rollpool_episode.api.runtime import Sandbox
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages import wire
from rollpool_worker.rollout.services import Services
from rollpool_worker.tools.toolbox import Invoke, Toolbox
from rollpool_worker.usercode.signatures import TaskPlan


async def with_harness_tools(
    agent: Agent, plan: TaskPlan, shared: Toolbox, invoke: Invoke
) -> Toolbox:
    """The taskset's tools and the harness's own. Raises UsageError if the harness takes none."""
    harness = agent.harness
    if harness == "bash":
        from rollpool_worker.tools.bash.toolset import BashHarness

        toolbox = Toolbox(shared)
        await toolbox.start([BashHarness()], invoke)
        return toolbox
    if not (isinstance(harness, str) or harness.uses_tools) and (shared.tools or plan.has_toolsets):
        offered = ", ".join(shared.tools) or f"those of {plan.cls.__name__}.toolsets()"
        raise UsageError(
            f"it has tools ({offered}), and the harness {harness.describe()!r} cannot offer "
            "them to the model. Choose a harness that has MCP, or a taskset without tools."
        )
    return shared


def check_runtime(agent: Agent, plan: TaskPlan, is_wanted: bool, services: Services) -> None:
    """Raise UsageError if the agent's runtime cannot give the task class's default sandbox.

    The default runtime is checked only if something is known to need it.
    """
    field = plan.cls.model_fields["sandbox"]
    default = field.get_default(call_default_factory=True, validated_data={})
    asked = default if isinstance(default, Sandbox) else None
    is_wanted = is_wanted or is_named(agent.harness)
    if is_wanted or asked or agent.sandbox or agent.runtime not in (None, "subprocess"):
        from rollpool_worker.runtimes.choice import choose

        choose(agent, asked, services.sandbox_node)


async def install_agents(agents: list[Agent]) -> dict[str, Path]:
    """The folder of each agent known by name, which is installed now if this machine lacks it."""
    folders = {}
    for name in {str(agent.harness) for agent in agents if is_named(agent.harness)}:
        from rollpool_worker.runtimes import agent_installs

        folders[name] = await agent_installs.provide(name)
    return folders


def sandbox_offer(
    agent: Agent, plan: TaskPlan, is_wanted: bool, services: Services
) -> wire.SandboxOffer | None:
    """What the node has for sandboxes, if every rollout is sure to start one here."""
    runs_program = isinstance(agent.harness, Command | str) and agent.harness != "tools"
    if not (is_wanted or (runs_program and not (plan.play or plan.is_foreign))):
        return None
    if agent.runtime not in (None, "subprocess", "bubblewrap", "docker", "apptainer"):
        return None
    millicpus, memory_bytes = services.sandbox_node.budget.whole
    return wire.SandboxOffer(millicpus // 1000, memory_bytes)
