"""A rollout in the foreground, and a group's last step."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rollpool_episode import json_text
from rollpool_episode.api.settings import Timed
from rollpool_episode.trace.history import Message
from rollpool_episode.trace.trace import Trace
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import ErrorKind, Outcome, encode_chunk
from rollpool_worker.link.core import Attempt
from rollpool_worker.models.apis.api import Prompt
from rollpool_worker.models.replies import Reply, reply_of
from rollpool_worker.rollout.context import RolloutContext
from rollpool_worker.rollout.jobs import Job
from rollpool_worker.rollout.services import Services
from rollpool_worker.runner.scoring import compare
from rollpool_worker.runner.stages import RolloutRunner, Stage
from rollpool_worker.seats.main_seat import MainSeat

T = TypeVar("T")


class LocalRollout(RolloutRunner):
    """A runner with no broker. Subclasses replace its model (`answer`) or its agent (`act`)."""

    def __init__(self, job: Job, task: wire.WireTask) -> None:
        self.job, self.task, self.over = job, task, asyncio.Event()
        self.lacked_model: str | None = None  # A seat that was asked, and had no model.

    def start(self, services: Services, lease: int, on_end: Callable[[int], None]) -> None:
        super().__init__(services, self.job, Attempt(lease), on_end)
        services.spawn(self.run(wire.Assign(lease, 1, self.task, [], 0)))

    @property
    def outcome(self) -> Outcome:
        outcome = self._attempt.events[-1]
        assert isinstance(outcome, Outcome)
        return outcome

    def trace(self, outcome: Outcome | None = None) -> Trace:
        log = [encode_chunk(self._attempt.events)]
        return Trace(self.task, self.job.labels, 1, outcome or self.outcome, log)

    async def answer(self, rollout: RolloutContext, prompt: Prompt) -> Reply | None:
        """A reply in place of the model's, or None to have the seat's own model called."""
        return None

    async def act(self, rollout: MainSeat, agent: Stage[object]) -> None:
        """The rollout stage, of which `agent` is the usual one."""
        await agent(rollout)

    async def _stage(self, rollout: MainSeat, stage: Timed, kind: ErrorKind, work: Stage[T]) -> T:
        chosen: Any = partial(self.act, agent=work) if stage == "rollout" else work
        result: T = await super()._stage(rollout, stage, kind, chosen)
        return result


class GroupStep(LocalRollout):
    """Runs the task's group rewards over the traces of finished rollouts."""

    def __init__(self, member: LocalRollout, traces: list[Trace]) -> None:
        task = member.task
        place = task.group_id, task.task_index, wire.WHOLE_GROUP
        super().__init__(member.job, wire.WireTask(task.group_id, 0, task.job, task.row, *place))
        self._traces = traces

    async def _run_stages(self, rollout: MainSeat) -> Outcome:
        return await self._stage(rollout, "scoring", "scoring", self._compare)

    async def _compare(self, rollout: MainSeat) -> Outcome:
        rollout.load_task(self.task.row, "scoring")
        return await compare(rollout, self._traces)


def messages_in(prompt: Prompt) -> list[Message]:
    return [json_text.decode(body) for body in prompt.bodies]


def as_reply(rollout: RolloutContext, message: Message, finish_reason: str | None = None) -> Reply:
    """A message, read as if a model server had sent it. Raises BadReply."""
    finish_reason = finish_reason or ("tool_calls" if message.get("tool_calls") else "stop")
    data = json_text.encode({"choices": [{"message": message, "finish_reason": finish_reason}]})
    return reply_of(json_text.decode(data), rollout.limits, [])
