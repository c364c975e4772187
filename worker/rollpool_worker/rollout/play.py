"""What the parts of a running rollout share."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Any

from rollpool_episode.settings import DEFAULT_TIMEOUTS, Timed
from rollpool_episode.task import Task
from rollpool_episode.toolset import State
from rollpool_episode.trace import Trace
from rollpool_protocol import wire
from rollpool_protocol.events import Outcome
from rollpool_worker.clock import Scope
from rollpool_worker.core import Attempt
from rollpool_worker.faults import Fault, Halt
from rollpool_worker.jobs import Job
from rollpool_worker.rollout.recorder import Recorder
from rollpool_worker.services import Services
from rollpool_worker.signatures import Method


class Play:
    __slots__ = (
        "attempt",
        "attempts",
        "ending",
        "group_id",
        "id",
        "job",
        "last_refusal",
        "model_timeout_s",
        "recorder",
        "scope",
        "services",
        "states",
        "stop_reason",
        "task",
        "timeouts",
        "timing",
        "toolbox",
        "turns",
        "unrepeatable",
        "wire",
    )
    task: Task
    scope: Scope  # Of the present stage.

    def __init__(self, services: Services, job: Job, attempt: Attempt, assign: wire.Assign) -> None:
        self.services, self.job, self.attempt = services, job, attempt
        self.wire, self.attempts = assign.task, assign.attempt
        self.id, self.group_id = assign.task.id, assign.task.group_id
        self.recorder = Recorder(assign.history, job.limits, partial(services.core.record, attempt))
        self.toolbox = job.toolbox
        self.states: dict[type, State] = {}
        self.timeouts: dict[Timed, float] = job.agent.timeouts
        self.model_timeout_s = 0.0
        self.timing: dict[str, float] = {}
        self.turns = 0
        self.stop_reason = "completed"
        self.ending: Fault | Halt | None = None  # Once set, no model or tool is called again.
        self.unrepeatable = 0  # Such tools that are running now.
        self.last_refusal: Fault | None = None  # Of a call that a harness has not made good.

    def begin(self, task: Task) -> None:
        self.task = task
        if task.timeouts:
            self.timeouts = task.timeouts | self.timeouts
        self.model_timeout_s = self.timeout("model")

    def timeout(self, name: Timed) -> float:
        return self.timeouts.get(name) or DEFAULT_TIMEOUTS[name]

    def end(self, ending: Fault | Halt) -> Fault | Halt:
        """Fix how the rollout ends, so that a harness cannot swallow it. The first cause stands."""
        self.ending = self.ending or ending
        return self.ending

    def call(
        self, method: Method, target: object, scope: Scope, given: dict[str, Any] | None = None
    ) -> Awaitable[Any]:
        arguments = self.arguments(method)
        if given:
            arguments.update(given)
        lease = self.attempt.lease
        return self.services.user.call(lease, scope, method.function, target, **arguments)

    def arguments(self, method: Method) -> dict[str, object]:
        return {name: self._supply(wanted) for name, wanted in method.wants.items()}

    def permit(self) -> Awaitable[None] | None:
        return self._await_permit() if self.job.metered else None

    def return_permit(self, tokens: int) -> None:
        if self.job.metered:
            self.services.core.return_permit(self.attempt, tokens)

    async def stored(self) -> None:
        """Wait until the broker holds every event so far."""
        done = asyncio.Event()
        self.services.core.when_stored(self.attempt, done.set)
        await done.wait()

    async def _await_permit(self) -> None:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

        def on_answer(granted: bool) -> None:
            if not answer.done():
                answer.set_result(granted)
            elif granted:
                self.return_permit(0)

        self.services.core.ask_permit(self.attempt, on_answer)
        if not await answer:
            raise Fault("model", "the run's token budget is spent", "budget_spent")

    def _supply(self, wanted: type) -> object:
        if wanted is Trace:
            so_far = Outcome("ok", self.stop_reason, timing=dict(self.timing))
            return Trace(self.wire, self.job.labels, self.attempts, so_far, self.recorder.history)
        if wanted is Task:
            return self.task
        if wanted not in self.states:
            self.states[wanted] = wanted()
        return self.states[wanted]
