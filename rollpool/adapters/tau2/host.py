"""One of tau2-bench's domains, of which each fork of `forking/server.py` has its own database."""

import os
import signal
import sys
from typing import Any

_TOOL_CPU_S = 10


class _TooSlow(BaseException):
    """No Exception, since tau2 would record that as a result, and run the call again to grade."""


def _interrupt(*_: object) -> None:
    raise _TooSlow


class Domain:
    def __init__(self, name: str, split: str) -> None:
        from tau2.registry import registry

        self.name, self.environment = name, registry.get_env_constructor(name)()
        self.tasks = {task.id: task for task in registry.get_tasks_loader(name)(split)}
        self.actions: list[Any] = []  # Each tool call's message, and then its result.
        for task in self.tasks.values():
            basis = task.evaluation_criteria.reward_basis if task.evaluation_criteria else []
            if task.initial_state or "NL_ASSERTION" in basis:
                raise ValueError(f"task {task.id} needs an initial state, or tau2's own judge.")

    def list_tasks(self) -> list[str]:
        return list(self.tasks)

    def begin(self, id: str) -> dict[str, Any]:
        from tau2.agent.llm_agent import LLMAgent
        from tau2.orchestrator.orchestrator import DEFAULT_FIRST_AGENT_MESSAGE
        from tau2.user.user_simulator import UserSimulator

        self.task, tools = self.tasks[id], self.environment.get_tools()
        agent = LLMAgent(tools=tools, domain_policy=self.environment.get_policy(), llm="")
        user = UserSimulator(instructions=str(self.task.user_scenario), llm="")
        return {
            "tools": [tool.openai_schema["function"] for tool in tools],
            "agent": agent.system_prompt,
            "user": user.system_prompt,
            "greeting": DEFAULT_FIRST_AGENT_MESSAGE.content,
        }

    def is_stop(self, text: str) -> bool:
        from tau2.data_model.message import UserMessage
        from tau2.user.user_simulator import UserSimulator

        return bool(UserSimulator.is_stop(UserMessage(role="user", content=text)))

    def call(self, tool: str, arguments: dict[str, Any]) -> str:
        from tau2.data_model.message import AssistantMessage, ToolCall

        call = ToolCall(id=str(len(self.actions)), name=tool, arguments=arguments)
        signal.signal(signal.SIGPROF, _interrupt)
        signal.setitimer(signal.ITIMER_PROF, _TOOL_CPU_S)  # `calculate` takes 9**9**9**9.
        try:
            result = self.environment.get_response(call)
        except _TooSlow:
            return f"Error: it took over {_TOOL_CPU_S} s"
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        self.actions += AssistantMessage(role="assistant", tool_calls=[call]), result
        return str(result.content)

    def grade(self, said: list[str]) -> dict[str, Any]:
        """Grade a conversation that the user has ended. Words and calls are graded apart."""
        from tau2.data_model.message import AssistantMessage
        from tau2.data_model.simulation import SimulationRun
        from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation

        words = [AssistantMessage(role="assistant", content=text) for text in said]
        run = SimulationRun(
            id="",
            start_time="",
            end_time="",
            duration=0,
            task_id=self.task.id,
            termination_reason="user_stop",
            messages=words + self.actions,
        )
        found = evaluate_simulation(run, self.task, EvaluationType.ALL, False, self.name)
        parts = {kind.value.lower(): part for kind, part in (found.reward_breakdown or {}).items()}
        return {"reward": found.reward, "parts": parts}


def start(domain: str, split: str) -> Domain:
    os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LOGURU_LEVEL="ERROR")
    import tau2.evaluator.evaluator
    import tau2.orchestrator.orchestrator  # noqa: F401 (their imports are paid for once)

    try:
        return Domain(domain, split)
    except ValueError as error:
        sys.exit(str(error))
