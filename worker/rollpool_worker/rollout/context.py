"""What the harness, the model calls and the tool calls of a running rollout share."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from rollpool_episode.api.episode import Episode
from rollpool_episode.api.runtime import Result, Runtime, Sandbox
from rollpool_episode.api.seats import MAIN
from rollpool_episode.api.settings import DEFAULT_TIMEOUTS, Timed
from rollpool_episode.api.task import Task
from rollpool_episode.api.toolset import State
from rollpool_episode.trace.trace import Trace
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import ErrorCode, TurnReward
from rollpool_worker.faults import Ending, Fault
from rollpool_worker.link.core import Attempt
from rollpool_worker.models.sampling import derive_seed
from rollpool_worker.rollout.budget import TurnBudget
from rollpool_worker.rollout.jobs import Job
from rollpool_worker.rollout.kept_turns import KeptTurns
from rollpool_worker.rollout.parts import Part, Teardown
from rollpool_worker.rollout.recorder import Recorder
from rollpool_worker.rollout.services import Services
from rollpool_worker.rollout.timing import Timing
from rollpool_worker.usercode.clock import Scope
from rollpool_worker.usercode.signatures import Method

if TYPE_CHECKING:
    from rollpool_worker.rollout.runtime_slot import RuntimeSlot


class RolloutContext(ABC):
    """One agent's side of one attempt: a `MainSeat`, or a `SecondarySeat` for any other agent.

    Its fields change only through its methods, but for those whose comments name their writer.
    """

    seat = MAIN
    turn_rewards: tuple[TurnReward, ...] = ()  # `reward_turn` adds to it.
    task: Task
    model_timeout_s: float
    scope: Scope  # The deadline of the present stage, or of the agent's turns in a conversation.
    # The main seat makes these, and all seats share them.
    timing: Timing
    states: dict[type, State]
    teardowns: list[Teardown]  # A stack. Runtimes go to the bottom, since the rest may use them.
    unrepeatable_calls: dict[tuple[int, int], asyncio.Event]  # Each is set when its call is over.
    results: list[tuple[str, Result]] | None = None  # Of commands, if `validate` asks for them.
    kept_turns: KeptTurns | None = None  # Of a fork.

    def __init__(
        self,
        services: Services,
        job: Job,
        attempt: Attempt,
        assign: wire.Assign,
        recorder: Recorder,
    ) -> None:
        self.services, self.job, self.attempt, self.assign = services, job, attempt, assign
        self.wire_task, self.id, self.group_id = assign.task, assign.task.id, assign.task.group_id
        self.recorder, self.toolbox, self.limits = recorder, job.toolbox, job.limits
        self.cache_use = services.core.cache_use(attempt, assign, job.seat_number)
        self.budget, self.trainable = TurnBudget(job.agent), job.agent.trainable is not False
        self.calls_asked = 0  # Replayed ones too. `call_model` counts them.
        self.parts: list[Part] = []
        self.stop_reason = "completed"
        self.ending: Ending | None = None  # Once it is set, no model or tool is called again.
        self.on_end: Callable[[], object] | None = None  # Set while an `rp.Harness` runs.
        # Set by the interception server: a refused request that no good one has followed.
        self.last_refusal: Fault | None = None
        self.unserved: str | None = None  # Likewise, for a request that it could not serve at all.
        self._timeouts = job.agent.timeouts
        self.slot: RuntimeSlot | None = None  # Once `runtime_slot` has been called.

    @abstractmethod
    def trace_so_far(self) -> Trace: ...

    @abstractmethod
    def episode(self, caller: RolloutContext) -> object:
        """The `rp.Episode` for user code that runs on behalf of `caller`."""

    def set_task(self, task: Task) -> None:
        self.task = task
        if task.timeouts:
            self._timeouts = task.timeouts | self._timeouts
        self.model_timeout_s = self.timeout("model")

    def timeout(self, name: Timed) -> float:
        return self._timeouts.get(name) or DEFAULT_TIMEOUTS[name]

    @property
    def was_answered_elsewhere(self) -> bool:
        """Whether this seat's model has answered in a finished rollout of the job."""
        return bool(self.assign.answered >> self.job.seat_number & 1)

    def vary_seed(self, settings: dict[str, Any]) -> None:
        """Give a call its own seed, or a group would be copies. A judge's stays as it is."""
        if type(seed := settings["seed"]) is int and (self.trainable or self.seat == MAIN):
            task = self.wire_task
            place = task.task_index, task.rollout_index, task.draw, self.seat, self.calls_asked
            forked_at = [task.fork.at] if task.fork else []  # Or one fork would repeat its parent.
            settings["seed"] = derive_seed(seed, *place, *forked_at)

    @property
    def is_in_kept_turns(self) -> bool:
        return self.kept_turns is not None and not self.kept_turns.are_over

    def leave_kept_turns(self, node: int) -> None:
        """Raises Fault if a fork's conversation, which ends at `node`, is not its parent's."""
        if self.kept_turns and self.is_in_kept_turns and (fault := self.kept_turns.finish(node)):
            self.end(fault)
            raise fault

    def use_scope(self, scope: Scope) -> Scope:
        self.scope, scope.lease = scope, self.attempt.lease
        return scope

    def end(self, ending: Ending) -> Ending:
        """Fix how the rollout ends, so that a harness cannot swallow it. The first cause stands."""
        if self.ending is None and self.on_end is not None:
            self.on_end()
        self.ending = self.ending or ending
        return self.ending

    def notify_once(self, text: str) -> None:
        if text not in self.job.notices:
            self.job.notices.add(text)
            self.services.core.notify(self.job.id, text)

    def call(
        self, method: Method, target: object, scope: Scope, given: dict[str, Any] | None = None
    ) -> Awaitable[Any]:
        """Call a user's method with the `given` arguments, and those that its annotations name."""
        if method.wants_runtime and not (self.slot and self.slot.is_open):
            return self._open_and_call(method, target, scope, given)
        arguments = given or {}
        if method.wants:
            arguments = self.arguments(method) | arguments
        user, lease = self.services.user, self.attempt.lease
        if method.is_async:
            return user.marked(method.function(target, **arguments), lease, scope)
        return user.in_thread(partial(method.function, target, **arguments), lease, scope)

    def arguments(self, method: Method) -> dict[str, object]:
        return {name: self._supply(wanted) for name, wanted in method.wants.items()}

    async def open_runtime(self, sandbox: Sandbox | None = None) -> Runtime:
        """The agent's runtime, or a further one like `sandbox`, until teardown. Raises Fault."""
        slot = self.runtime_slot()
        return await (slot.another(sandbox) if sandbox else slot).open()

    def runtime_slot(self) -> RuntimeSlot:
        """Choose the runtime, without starting it. Raises Fault if it cannot serve the task."""
        if self.slot is None:
            if self.timing.stage == "over":
                raise Fault("runtime", "the rollout is over")
            from rollpool_worker.rollout.runtime_slot import RuntimeSlot

            self.slot = RuntimeSlot(self)
            self.add_part(self.slot)
        return self.slot

    def permit(self) -> Awaitable[None] | None:
        """What a model call must wait for, if the run has a rate limit or a token budget."""
        return self._await_permit() if self.job.metered else None

    def return_permit(self, tokens: int) -> None:
        if self.job.metered:
            self.services.core.return_permit(self.attempt, tokens)

    async def stored(self) -> None:
        """Wait until the broker holds every event so far."""
        done = asyncio.Event()
        self.services.core.when_stored(self.attempt, done.set)
        await done.wait()

    def add_part(self, part: Part) -> None:
        insort(self.parts, part, key=lambda part: part.order)

    def _supply(self, wanted: type) -> object:
        if wanted is Trace:
            return self.trace_so_far()
        if wanted is Task:
            return self.task
        if wanted is Episode:
            return self.episode(self)
        if Runtime in wanted.__mro__:
            return self.runtime_slot().handle
        if wanted not in self.states:
            self.states[wanted] = wanted()
        return self.states[wanted]

    async def _open_and_call(
        self, method: Method, target: object, scope: Scope, given: dict[str, Any] | None
    ) -> Any:
        with scope.paused():
            await self.open_runtime()
        return await self.call(method, target, scope, given)

    async def _await_permit(self) -> None:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

        def on_answer(granted: bool) -> None:
            if not answer.done():
                answer.set_result(granted)
            elif granted:
                self.return_permit(0)

        self.services.core.ask_permit(self.attempt, on_answer)
        asked, granted = time.monotonic(), await answer
        self.attempt.held_s += time.monotonic() - asked
        if not granted:
            raise Fault("model", "the run's token budget is spent", ErrorCode.BUDGET_SPENT)
