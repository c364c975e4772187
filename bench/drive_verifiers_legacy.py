"""verifiers 0.1.14 in this process, its cheapest mode: no server, and tools called directly."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import verifiers as vf
from datasets import Dataset
from verifiers.clients import resolve_client

import meter
from workloads import ANSWER, MAX_TURNS, QUESTION, score, stored_value


async def lookup(key: str) -> str:
    """Fetch the value of a key."""
    return stored_value(key)


async def correct(completion: list[Any], answer: str) -> float:
    return score(completion, answer)


@asynccontextmanager
async def system(setup: meter.Setup) -> AsyncIterator[meter.Rollout]:
    vf.setup_logging("ERROR")
    parts = {
        "dataset": Dataset.from_list([{"question": QUESTION, "answer": ANSWER}]),
        "rubric": vf.Rubric(funcs=[correct]),
    }
    if setup.tools:
        environment = vf.ToolEnv(tools=[lookup], max_turns=MAX_TURNS, **parts)
    else:
        environment = vf.SingleTurnEnv(**parts)
    # Left out, these two would be a hosted service and the user's key to it.
    client = resolve_client(vf.ClientConfig(api_base_url=setup.base_url, api_key_var="NO_API_KEY"))

    async def rollout(prompt: str) -> float:
        task = vf.RolloutInput(
            prompt=[{"role": "user", "content": prompt}], answer=ANSWER, example_id=0
        )
        return float((await environment.run_rollout(task, client, "mock", {}))["reward"])

    yield rollout


if __name__ == "__main__":
    meter.main(system)
