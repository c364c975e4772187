"""One seat's saved replies, and whether a new conversation is the one that they answered."""

from rollpool_episode.api.named_agents import LOOPS
from rollpool_episode.trace.history import Message, is_failed_result, text_of
from rollpool_episode.trace.trace import Trace
from rollpool_episode.trace.transcript import CallRecord, message_tree
from rollpool_protocol.messages.events import ROOT
from rollpool_protocol.text import shorten
from rollpool_worker.dialects.form import calls_of, canonical
from rollpool_worker.rollout.comparison import gist
from rollpool_worker.rollout.context import RolloutContext


class SavedReplies:
    """The calls of a saved trace. Each answers one prompt that matches its own."""

    def __init__(self, saved: Trace) -> None:
        self.unplayed = list(saved.calls)
        self.drifted = False  # It has answered a conversation that was not quite the saved one.
        self._messages, self._parents = message_tree(saved.messages, saved.branches)

    def take(
        self, prompt: list[Message], rollout: RolloutContext | None
    ) -> tuple[CallRecord, Message] | None:
        """The saved call for a prompt: an exact one, or else one that `rollout` may pass for it."""
        for lenient in dict.fromkeys([None, rollout]):
            for call in self.unplayed:
                if first_difference(self._before(call.message), prompt, lenient) is None:
                    self.unplayed.remove(call)
                    self.drifted |= lenient is not None
                    return call, self._messages[call.message]
        return None

    def nearest_difference(self, prompt: list[Message], rollout: RolloutContext) -> str:
        """Why `take` found nothing, by the next call that was to be played."""
        saved = self._before(self.unplayed[0].message) if self.unplayed else self._messages
        return first_difference(saved, prompt, rollout) or "it asked for one more reply"

    def _before(self, place: int) -> list[Message]:
        path = []
        while (parent := self._parents[place]) != ROOT:
            path.append(self._messages[place := parent])
        return path[::-1]


def first_difference(
    saved: list[Message], now: list[Message], rollout: RolloutContext | None
) -> str | None:
    """Where two conversations part, by the rules of a rollout's replay, or else exactly."""
    for place, (before, message) in enumerate(zip(saved, now, strict=False)):
        if before == message or canonical(before) == canonical(message):
            continue
        if rollout is None or not _may_stand(before, message, now[:place], rollout):
            texts = (shorten(text_of(each), 200) for each in (before, message))
            return "message {} was {!r}, and is now {!r}".format(place, *texts)
    return None if len(saved) == len(now) else f"it has {len(now)} messages, not {len(saved)}"


def _may_stand(
    before: Message, now: Message, earlier: list[Message], rollout: RolloutContext
) -> bool:
    if (agent := rollout.job.agent).replay == "strict":
        return False
    if before["role"] != "tool" or now["role"] != "tool":
        return agent.harness not in LOOPS and gist(before) == gist(now)
    reply = next((message for message in reversed(earlier) if message["role"] == "assistant"), {})
    names = {id: name for id, name, _ in calls_of(reply)}
    mounted = rollout.toolbox.find(names.get(now.get("tool_call_id", ""), ""))
    if mounted is None or mounted.stateful:
        return gist(before) == gist(now)
    return is_failed_result(before) == is_failed_result(now)
