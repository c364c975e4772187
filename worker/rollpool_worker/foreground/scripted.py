"""A rollout whose replies are written down, or are the task's own solution."""

import reprlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollpool_episode.api.runtime import Result
from rollpool_episode.api.seats import MAIN
from rollpool_episode.trace.history import Message
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages import wire
from rollpool_worker.faults import Fault, Halt, error_text
from rollpool_worker.foreground.local_rollout import LocalRollout, as_reply, messages_in
from rollpool_worker.models.apis.api import Prompt
from rollpool_worker.models.replies import BadReply, Reply
from rollpool_worker.rollout.context import RolloutContext
from rollpool_worker.rollout.jobs import Job
from rollpool_worker.runner.stages import Stage
from rollpool_worker.seats.main_seat import MainSeat

Script = str | Message | Sequence[str | Message] | Callable[[list[Message]], Any]
Replies = Script | Mapping[str, Script]
Scripts = dict[str, deque[Message] | Callable[[list[Message]], Any]]


def by_seat(replies: object, job: Job) -> Scripts:
    """The script of each seat, from the `replies` of `rp.debug`. Raises UsageError."""
    seated = (
        replies if isinstance(replies, Mapping) and not _is_message(replies) else {MAIN: replies}
    )
    scripts: Scripts = {}
    for seat, script in seated.items():
        if seat != MAIN and seat not in job.seats:
            raise UsageError(
                f"there are replies for the seat {seat!r}, and the seats are: "
                f"{', '.join([MAIN, *job.seats])}."
            )
        listed = script if isinstance(script, list | tuple) else [script]
        scripts[seat] = script if callable(script) else deque(map(_message, listed))
    return scripts


class Scripted(LocalRollout):
    """Answers each seat from its script. With `solve`, the task's solution adds scripts.

    A `shortcut` is a shell script that runs first, as the agent's work, if there is a sandbox.
    """

    def __init__(
        self, job: Job, task: wire.WireTask, scripts: Scripts, solve: bool, shortcut: str = ""
    ) -> None:
        super().__init__(job, task)
        self.lacked_solution = self.had_sandbox = False
        self.results: list[tuple[str, Result]] = []  # Of the commands that ran after setup.
        self._scripts, self._solve, self._shortcut = scripts, solve, shortcut

    async def act(self, rollout: MainSeat, agent: Stage[object]) -> None:
        rollout.results = self.results
        self.had_sandbox = rollout.slot is not None and rollout.slot.runtime.isolated
        if self._shortcut and self.had_sandbox:
            await (await rollout.open_runtime()).run(["sh", "-c", self._shortcut], timeout=60)
        if self._solve:
            self._scripts = await self._solution(rollout) | self._scripts
        await agent(rollout)

    async def answer(self, rollout: RolloutContext, prompt: Prompt) -> Reply | None:
        if (script := self._scripts.get(rollout.seat)) is None:
            return None
        if isinstance(script, deque) and not script:
            raise rollout.end(Halt("script_ended"))
        try:
            if isinstance(script, deque):
                return as_reply(rollout, script.popleft())
            call = rollout.services.user.call
            made = await call(rollout.attempt.lease, rollout.scope, script, messages_in(prompt))
            return as_reply(rollout, _message(made))
        except Exception as error:
            text = str(error) if isinstance(error, BadReply) else error_text(error)
            raise rollout.end(Fault("model", f"the script failed: {text}")) from None

    async def _solution(self, rollout: RolloutContext) -> Scripts:
        try:
            if (method := self.job.plan.solution()) is not None:
                if (replies := await rollout.call(method, rollout.task, rollout.scope)) is not None:
                    return by_seat(replies, self.job)
                if method.wants_runtime:  # The solution has done its work in the runtime.
                    return by_seat("", self.job)
        except NotImplementedError:
            pass
        except Fault:
            raise
        except (Exception, SystemExit) as error:
            raise Fault("task", f"solution: {error_text(error)}") from None
        self.lacked_solution = True
        raise Fault("task", "the task has no solution")


def _is_message(value: Mapping[Any, Any]) -> bool:
    return "content" in value or "tool_calls" in value


def _message(reply: object) -> Message:
    if isinstance(reply, str):
        return {"content": reply}
    if isinstance(reply, Mapping) and _is_message(reply):
        return {"content": None, **reply}
    raise UsageError(
        f"a reply is text, or a message with 'content' or 'tool_calls', not {reprlib.repr(reply)}."
    )
