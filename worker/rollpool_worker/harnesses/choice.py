"""Playing a rollout with the harness that its agent names."""

from rollpool_episode.api.command import Command
from rollpool_episode.api.named_agents import LOOPS
from rollpool_episode.api.task import opening_messages
from rollpool_episode.trace.history import Message, text_of
from rollpool_episode.trace.transcript import main_messages
from rollpool_protocol.messages.events import Call
from rollpool_worker.dialects.form import canonical
from rollpool_worker.harnesses.custom import run_custom
from rollpool_worker.harnesses.prompts import NextTurn
from rollpool_worker.harnesses.skills import with_skills
from rollpool_worker.harnesses.tool_loop import run_tool_loop
from rollpool_worker.rollout.context import RolloutContext


async def run_harness(
    rollout: RolloutContext, opening: list[Message] | None = None, next_turn: NextTurn = None
) -> None:
    harness, opening = rollout.job.agent.harness, opening or opening_messages(rollout.task)
    if rollout.job.skills:
        opening = await with_skills(rollout, opening)
    if harness in LOOPS:  # They differ only in their tools.
        await run_tool_loop(rollout, opening, next_turn)
        return
    if isinstance(harness, str):
        from rollpool_worker.harnesses.named import NamedHarness

        harness = NamedHarness(harness, rollout)
    while True:
        before = rollout.recorder.history.last_turn
        await run_custom(harness, rollout, opening, next_turn)
        if next_turn is None or (messages := await next_turn()) is None:
            return
        # A harness that has ended takes its next turn by running again.
        opening = _conversation_since(rollout, opening, before) + messages


def _conversation_since(
    rollout: RolloutContext, opening: list[Message], before: Call | None
) -> list[Message]:
    """The conversation after a turn: whole if the harness built on `opening`, else its reply."""
    history = rollout.recorder.history
    if (last := history.last_turn) is None or last is before:
        return opening
    if not isinstance(rollout.job.agent.harness, Command | str):
        whole = main_messages(history)
        if whole[: len(opening)] in (opening, list(map(canonical, opening))):
            return whole
    return [*opening, {"role": "assistant", "content": text_of(history.message(last.reply))}]
