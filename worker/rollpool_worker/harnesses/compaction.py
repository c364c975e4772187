"""Having the policy summarise a built-in loop's history, and going on from its summary.

Every choice here depends on the log alone, so a replay, a fork and a rescore all make it again.
"""

from collections.abc import Awaitable, Callable

from rollpool_episode import json_text
from rollpool_episode.thinking import after_thinking
from rollpool_episode.trace.history import Message, text_of
from rollpool_protocol.messages.events import ROOT
from rollpool_worker.dialects.form import Json, text_part
from rollpool_worker.rollout.context import RolloutContext

Ask = Callable[[RolloutContext, int, Json, tuple[str, ...]], Awaitable[tuple[int, Message]]]

NOTE = "a summary for compaction"
_REQUEST = (
    "Your context is nearly full, so it will be replaced by the opening messages and a summary. "
    "Write that summary now, and call no tool. Say what you are asked to do, what you have done "
    "and found, with every detail that you will need, and what remains."
)
_PREFACE = "You have already worked on this, and wrote this summary. Go on from there.\n\n"
_MOST_DENSITY = 4  # A token is at least a byte, and is estimated at four.


async def compacted(rollout: RolloutContext, opening: list[Message], node: int, ask: Ask) -> int:
    """The node to go on from: this one, or if the context is nearly full, a shorter history."""
    recorder, history = rollout.recorder, rollout.recorder.history
    within, last = rollout.job.agent.compact_within, history.last_turn
    if within is None or last is None or last.reply not in history.path(node):
        return node
    estimate, room = recorder.estimated_tokens, max(1, within // 8)
    counted = last.prompt_tokens + last.completion_tokens if last.prompt_tokens else 0
    density = min(max(counted / estimate(last.reply), 1), _MOST_DENSITY)

    def tokens(end: int) -> float:
        """The server's count down to the last reply, and from there an estimate."""
        return (counted or estimate(last.reply)) + density * (estimate(end) - estimate(last.reply))

    if tokens(node) < within - 2 * room:
        return node
    # The last reply stays, with what follows it, unless that is tool results and they fit.
    if history.message(node)["role"] != "tool":
        end = last.reply
    else:
        end = (
            node
            if tokens(node) + room + len(_REQUEST) // 4 < within
            else history.parents[last.reply]
        )
    path = history.path(node)
    if tokens(end) - tokens(path[len(opening) - 1]) <= room:
        return node  # A summary might be no shorter.
    kept = [] if end == node else path[path.index(last.reply) :]

    request = json_text.encode({"role": "user", "content": _REQUEST})
    options = rollout.toolbox.options | {"max_tokens": room}  # The same tools keep the prefix.
    try:
        _, reply = await ask(rollout, recorder.node(end, request, None, True), options, (NOTE,))
    finally:
        history.tip = node  # If the rollout ends here, the summary is not its answer.
    summary = after_thinking(text_of(reply)).strip()
    node = ROOT
    for body in map(json_text.encode, _with_summary(opening, _PREFACE + summary)):
        node = recorder.node(node, body, None, True)
    for step in kept:
        node = recorder.node(node, history.bodies[step], None, True)
    return node


def _with_summary(opening: list[Message], text: str) -> list[Message]:
    """The summary joins the user's message, since some templates refuse two of those in a row."""
    *before, last = opening
    if last["role"] != "user":
        return [*opening, {"role": "user", "content": text}]
    if isinstance(content := last["content"], str):
        return [*before, last | {"content": f"{content}\n\n{text}"}]
    return [*before, last | {"content": [*content, text_part(text)]}]
