"""One attempt, from its task to its outcome: setup, rollout, finalize, scoring, teardown."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar, cast

from rollpool_episode.api.settings import Timed
from rollpool_episode.errors import outage_code
from rollpool_episode.trace.group_rewards import totals_of
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import (
    KEPT,
    ErrorCode,
    ErrorKind,
    Failure,
    Interrupted,
    Outcome,
)
from rollpool_protocol.messages.history import Digest
from rollpool_protocol.text import shorten
from rollpool_worker.faults import Fault, Halt, Lost, bug, error_text
from rollpool_worker.harnesses.choice import run_harness
from rollpool_worker.link.core import FINISHED, RETURNED, RUNNING, Attempt
from rollpool_worker.rollout.jobs import Job
from rollpool_worker.rollout.model_calls import check_stops
from rollpool_worker.rollout.parts import Teardown
from rollpool_worker.rollout.services import Services
from rollpool_worker.runner.foreign import ForeignTask
from rollpool_worker.runner.scoring import score, score_group
from rollpool_worker.seats.main_seat import MainSeat
from rollpool_worker.usercode.clock import Expired, Scope, seconds_since
from rollpool_worker.usercode.signatures import Method

T = TypeVar("T")
Stage = Callable[[MainSeat], Awaitable[T]]
_RECHECK_S = 0.05
_EARLY_OUTCOME_S = 5.0  # How long a teardown waits for a broker that is away.


class RolloutRunner:
    """Takes one attempt through its stages, and logs exactly one result for it.

    The result is an `Outcome`, or `Interrupted` if another attempt is to continue the rollout.
    """

    def __init__(
        self, services: Services, job: Job, attempt: Attempt, on_end: Callable[[int], None]
    ) -> None:
        self._services, self._job, self._attempt, self._on_end = services, job, attempt, on_end
        self._rollout: MainSeat | None = None
        self._scope: Scope | None = None  # Expiring it cancels whichever stage is running.
        self._revoked: Outcome | Interrupted | None = None  # The result, if stopped from outside.
        self._task_teardown: Method | None = None  # Set once setup has come far enough to need it.
        job.retain()

    @property
    def activity(self) -> str:
        """The stage, for status reports. In the rollout stage it is "model" or "tools"."""
        if self._rollout is None:
            return "setup"
        if (timing := self._rollout.timing).stage == "rollout":
            return "model" if timing.calls_in_flight else "tools"
        return timing.stage

    def spawn(self, assign: wire.Assign) -> None:
        # Not through the loop's factory, which is for the tasks of users' code.
        self._task = asyncio.Task(self.run(assign), loop=self._services.clock.loop)

    def cancel(self) -> None:
        self._revoke(Outcome("cancelled", "cancelled"))

    def hand_back(self, reason: str) -> None:
        """Return the rollout to the broker, once no unrepeatable tool of it is running."""
        calls = self._rollout.unrepeatable_calls.values() if self._rollout else ()
        is_ours = self._attempt.lease in self._services.core.attempts
        if is_ours and not all(over.is_set() for over in calls):
            # No attempt can continue a log that has such a call's intent without its result.
            asyncio.get_running_loop().call_later(_RECHECK_S, self.hand_back, reason)
        else:
            self._revoke(Interrupted(reason))

    async def run(self, assign: wire.Assign) -> None:
        job, result = self._job, self._revoked
        try:
            if result is None:
                with Scope(self._services.clock, on_stuck=self._give_up) as self._scope:
                    if not job.loaded.is_set():
                        await job.loaded.wait()
                    if job.failure is not None:
                        result = Interrupted("its worker could not start the taskset")
                    else:
                        self._rollout = MainSeat(self._services, job, self._attempt, assign)
                        result = await self._run_stages(self._rollout)
        except Expired:
            result = self._revoked
        except Exception as error:
            result = self._failed(error if isinstance(error, Fault) else bug(error))
        self._scope, teardown_s = None, 0.0
        assert result is not None
        if (rollout := self._rollout) is not None:
            if rollout.parts or self._task_teardown is not None:
                started = time.monotonic()
                await self._tear_down(rollout, result)
                teardown_s = seconds_since(started)
            rollout.timing.stage = "over"
        self._finish(result, teardown_s)
        if rollout is not None:
            rollout.parts.clear()  # They refer back to it, which would leave it to the collector.

    def _revoke(self, result: Outcome | Interrupted) -> None:
        if self._revoked is None:
            self._revoked = result
            if self._rollout is not None:
                self._rollout.end(Halt("cancelled"))
            if self._scope is not None:
                self._scope.expire()

    async def _run_stages(self, rollout: MainSeat) -> Outcome:
        if rollout.wire_task.rollout_index == wire.WHOLE_GROUP:
            return await self._stage(rollout, "scoring", "scoring", score_group)
        if rollout.wire_task.rollout_index == wire.PREPARATION:
            return await self._stage(rollout, "setup", "task", _prepare_ahead)
        await self._stage(rollout, "setup", "task", self._setup)
        try:
            await self._stage(rollout, "rollout", "harness", _run_agent)
            rollout.stop_agent("completed")
        except Halt as halt:
            rollout.stop_agent(halt.reason, halt.detail)
        rollout.recorder.require_intents_replayed()
        rollout.leave_kept_turns(rollout.recorder.history.tip)
        if rollout.parts or self._job.plan.finalize is not None:
            await self._stage(rollout, "finalize", "task", _finalize)
        else:
            rollout.timing.seconds["finalize"] = 0.0
        # A scoring stage that the agent's code has hung gives no outcome. The second runs nothing.
        outcome = await self._stage(rollout, "scoring", "scoring", score)
        return outcome or await self._stage(rollout, "scoring", "scoring", score)

    async def _stage(self, rollout: MainSeat, stage: Timed, kind: ErrorKind, work: Stage[T]) -> T:
        """Run a stage under its timeout. An exception that is no Fault becomes one of `kind`."""
        rollout.timing.stage, started = stage, time.monotonic()
        try:
            if self._revoked is not None:  # User code has swallowed the cancellation.
                raise asyncio.CancelledError
            scope = Scope(self._services.clock, rollout.timeout(stage), self._give_up)
            with rollout.use_scope(scope):
                return await work(rollout)
        except Expired:
            if stage == "rollout":
                raise rollout.end(Halt("time_budget")) from None
            seconds = rollout.timeout(stage)
            if rollout.slot is not None and rollout.slot.damage.explains_timeout(seconds):
                rollout.is_ungradable = True
                return cast(T, None)
            raise Fault("timeout", f"{stage} took over {seconds:g} s (timeout {stage!r})") from None
        except (Fault, Halt, GeneratorExit):
            raise
        except BaseException as error:
            if self._revoked is not None:
                raise
            raise Fault(kind, error_text(error), outage_code(error)) from None
        finally:
            rollout.timing.seconds[stage] = seconds_since(started)
            if rollout.parts and self._revoked is None:
                for part in reversed(rollout.parts):  # A runtime's fault explains a seat's.
                    part.check()

    async def _setup(self, rollout: MainSeat) -> None:
        plan, scope = self._job.plan, rollout.scope
        rollout.load_task(rollout.wire_task.row, "setup")
        if self._job.seats:
            rollout.seats()
        if rollout.task.sandbox is not None:
            rollout.runtime_slot()
        if self._job.wants_runtime:
            await rollout.open_runtime()
        self._task_teardown = plan.teardown
        if plan.has_toolsets:
            invoke = partial(self._services.user.call, self._attempt.lease, scope)
            rollout.add_own_toolbox()
            await rollout.toolbox.start(await invoke(rollout.task.toolsets), invoke)
            if rollout.toolbox.wants_runtime:
                await rollout.open_runtime()
        if plan.setup is not None:
            await rollout.call(plan.setup, rollout.task, scope)
        if plan.has_toolsets:
            await rollout.toolbox.start_in_runtime(invoke, rollout.open_runtime)
        for part in rollout.parts:
            await part.before_agent()

    async def _tear_down(self, rollout: MainSeat, result: Outcome | Interrupted) -> None:
        """Close what the rollout holds. This runs in no scope, so no cancellation cuts it short."""
        for part in rollout.parts:
            await part.stop()
        stack, seconds = rollout.teardowns, rollout.timeout("finalize")
        if self._task_teardown is not None:
            stack.append(Teardown(partial(rollout.call, self._task_teardown, rollout.task)))
        if stack and isinstance(result, Outcome):
            await self._send_outcome_early(rollout, result)
        while stack:  # A teardown may open the runtime, and so add to the stack.
            close, least_s = stack.pop()
            await self._services.tear_down(self._job.id, max(seconds, least_s), close)

    async def _send_outcome_early(self, rollout: MainSeat, outcome: Outcome) -> None:
        """Leave the outcome with the broker, in case a teardown kills the worker."""
        if self._revoked is None and self._attempt.phase is RUNNING:
            self._attempt.digest = _complete(outcome, rollout)
            self._services.core.send_outcome_early(self._attempt, outcome)
            scope = Scope(self._services.clock, _EARLY_OUTCOME_S)
            with contextlib.suppress(Expired), scope as self._scope:
                await rollout.stored()
            self._scope = None

    def _failed(self, fault: Fault) -> Outcome | Interrupted:
        """The result for a fault: `Interrupted` while the agent has retries left for its kind."""
        failure = fault.failure
        if failure.code is ErrorCode.BUDGET_SPENT:
            return Outcome("cancelled", "budget_spent")
        failure = Failure(failure.kind, self._job.redact(failure.message), failure.code)
        retryable = failure.code is None or failure.code.retryable
        if self._rollout is not None and retryable and failure.kind != "crash":
            earlier = self._rollout.recorder.history.interruptions
            retries = self._job.agent.retries.get(failure.kind, 0)
            if isinstance(fault, Lost):
                retries = max(retries, self._job.limits.crash_attempts - 1)
            if sum(event.kind == failure.kind for event in earlier) < retries:
                reason = f"{failure.kind} error: {shorten(failure.message, 500)}"
                return Interrupted(reason, failure.kind)
        stop_reason = "context" if failure.code is ErrorCode.CONTEXT else "error"
        return Outcome("error", stop_reason, failure)

    def _give_up(self) -> None:
        """End a rollout whose code survives every cancellation, and have the worker replaced."""
        message = "its code went on running after it was cancelled"
        self._finish(self._revoked or Outcome("error", "error", Failure("timeout", message)))
        self._services.recycle(f"a rollout's {message.removeprefix('its ')}")

    def _finish(self, result: Outcome | Interrupted, teardown_s: float = 0.0) -> None:
        core, attempt = self._services.core, self._attempt
        if attempt.phase is not RUNNING:
            return
        if isinstance(result, Outcome):
            attempt.digest = _complete(result, self._rollout, teardown_s)
        core.record(attempt, result)
        core.end(attempt, FINISHED if type(result) is Outcome else RETURNED)
        self._rollout = None
        self._job.release()
        self._on_end(attempt.lease)


async def _prepare_ahead(rollout: MainSeat) -> Outcome:
    rollout.load_task(rollout.wire_task.row, "setup")
    await rollout.runtime_slot().make_ready()
    return Outcome("ok", "completed")


async def _run_agent(rollout: MainSeat) -> None:
    """The rollout stage. Raises Halt if the agent stopped for any reason but being done."""
    plan = rollout.job.plan
    try:
        if plan.is_foreign:
            await cast(ForeignTask, rollout.task).conduct(rollout)
        elif plan.play is None:
            await run_harness(rollout)
        else:
            await rollout.seats().drive(plan.play)
    except Exception as error:
        # An SDK turns our answer into an exception of its own.
        raise rollout.ending or rollout.last_refusal or error from error.__cause__
    if ending := rollout.ending or rollout.last_refusal:
        raise ending
    if plan.stops:
        await check_stops(rollout)
    if rollout.recorder.history.was_cut_off:
        raise Halt("length")
    if not (rollout.recorder.history.played or plan.is_foreign or plan.play):
        raise Halt("no_model_call", "the harness sent nothing to the base URL that it was given")


async def _finalize(rollout: MainSeat) -> None:
    for part in rollout.parts:
        await part.finalize()
    if (finalize := rollout.job.plan.finalize) is not None:
        try:
            await rollout.call(finalize, rollout.task, rollout.scope)
        except Exception as error:
            if not rollout.is_agents_doing(error):
                raise
            rollout.is_ungradable = True  # The rewards might run what the agent has planted.


def _complete(outcome: Outcome, rollout: MainSeat | None, teardown_s: float = 0.0) -> Digest:
    """Add the rollout's timing, artifacts and seats to its outcome, and make its digest."""
    kind = None if outcome.error is None else outcome.error.kind
    if rollout is None:
        return Digest(outcome.status, kind)
    timing, seconds, history = rollout.timing, rollout.timing.seconds, rollout.recorder.history
    outcome.timing, outcome.tip = seconds, history.tip
    if outcome.status == "ok":
        outcome.stop_detail = outcome.stop_detail or rollout.stop_detail
    for part in rollout.parts:
        part.report(outcome)
    outcome.stop_detail = outcome.stop_detail and rollout.job.redact(outcome.stop_detail)
    waited_s = 0.0
    if waits := timing.sandbox_waits:
        left = {stage: max(0.0, spent - waits.get(stage, 0.0)) for stage, spent in seconds.items()}
        waited_s, seconds = sum(seconds.values()) - sum(left.values()), left
    agent_s = seconds.get("rollout", 0.0)
    model_s = min(timing.model_s, agent_s)
    replayed = history.earlier_calls and sum(
        n < history.earlier_calls and history.calls[n].options != KEPT for n in history.played
    )
    return Digest(
        outcome.status,
        kind,
        outcome.reward,
        timing.tokens_written,
        replayed,
        seconds.get("setup", 0.0) + teardown_s,
        model_s,
        agent_s - model_s,
        seconds.get("finalize", 0.0) + seconds.get("scoring", 0.0),
        min(rollout.attempt.held_s, model_s),
        rollout.services.clock.busy_since(timing.load_at_start),
        min(rollout.cache_use.held_s, model_s),
        sum(
            [
                1 << seat
                for seat, use in rollout.attempt.cache_uses.items()
                if use.turns and seat < 63
            ]
        ),
        totals_of(outcome) if rollout.wire_task.rollout_index == wire.WHOLE_GROUP else None,
        waited_s,
    )
