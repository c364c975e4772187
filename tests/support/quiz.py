"""A plain taskset, and a way to play one task."""

import rollpool as rp


class Question(rp.Task):
    prompt: str | list[dict] = "What is six times seven?"
    answer: str = "42"

    @rp.reward
    async def exact(self, trace: rp.Trace) -> float:
        return float(trace.last_reply == self.answer)


class Quiz(rp.Taskset[Question]):
    size: int = 4

    def load(self):
        return [Question(prompt=f"question {index}") for index in range(self.size)]


class Steps(rp.Toolset):
    @rp.tool
    async def step(self) -> str:
        """Take a step."""
        return "done"


class Walk(Quiz):
    def toolsets(self):
        return [Steps()]


def play(pool, agent, task=None, taskset=None):
    return pool.submit(taskset or Quiz(), task or Question(), agent).result(240)


def tool_results(trace):
    return [message["content"] for message in trace.messages if message["role"] == "tool"]
