"""rollpool, as a user would run it: an embedded pool with its own broker and workers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import meter
import rollpool as rp
from workloads import ANSWER, MAX_TURNS, score, stored_value


class Store(rp.Toolset):
    @rp.tool
    async def lookup(self, key: str) -> str:
        """Fetch the value of a key."""
        return stored_value(key)


class Question(rp.Task):
    answer: str

    @rp.reward
    async def correct(self, trace: rp.Trace) -> float:
        return score(trace.messages, self.answer)


class Questions(rp.Taskset[Question]):
    tools: bool

    def load(self) -> list[Question]:
        return []  # Each task is submitted by itself.

    def toolsets(self) -> list[rp.Toolset]:
        return [Store()] if self.tools else []


@asynccontextmanager
async def system(setup: meter.Setup) -> AsyncIterator[meter.Rollout]:
    taskset = Questions(tools=setup.tools)
    agent = rp.Agent(model="mock", base_url=setup.base_url, max_turns=MAX_TURNS)
    async with rp.AsyncPool(workers=setup.workers) as pool:

        async def rollout(prompt: str) -> float:
            trace = await pool.submit(taskset, Question(prompt=prompt, answer=ANSWER), agent)
            if trace.reward is None:
                raise RuntimeError(f"a rollout ended as {trace.status}: {trace.error}")
            return trace.reward

        yield rollout


if __name__ == "__main__":
    meter.main(system)
