"""Giving finished rollouts their `@group_reward`s.

A worker computes them in a group step, which travels like one more rollout of the group. The
step's outcome is called the verdict.
"""

from collections.abc import Callable, Iterable

import msgspec

from rollpool.client.core import Entry
from rollpool.client.submitting.rollout import Rollout
from rollpool_episode.api.settings import over_limit
from rollpool_episode.trace.group_rewards import GroupRow, Member, covers
from rollpool_episode.trace.trace import Trace
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import (
    ErrorCode,
    Failure,
    Outcome,
    decode_chunk,
    encode_chunk,
)


def score_group(
    group: Iterable[Rollout],
    then: Callable[[list[Trace] | Exception], None],
    bookmark: str | None = None,
) -> None:
    """Score the `ok` rollouts together, and pass the whole group's traces to `then`, in order.

    Releasing one of the rollouts gives the step up. A named run keeps the verdict under
    `bookmark`, since its next client may be left with only a part of the group.
    """
    rollouts = sorted(group, key=lambda rollout: rollout.task.rollout_index)
    members = [
        rollout for rollout in rollouts if rollout.outcome and rollout.outcome.status == "ok"
    ]

    def on_done(step: Entry, delivered: wire.WireTrace | Exception) -> None:
        for rollout in rollouts:
            rollout.release_group_step()
        if isinstance(delivered, Exception):
            then(delivered)
            return
        if bookmark is not None and step.outcome is not None:
            members[0].core.set_bookmark(bookmark, encode_chunk([step.outcome]))
        then([rollout.trace(step.outcome) for rollout in rollouts])

    verdict = _kept_verdict(members, bookmark) if members and bookmark else None
    if verdict is not None or not members:
        then([rollout.trace(verdict) for rollout in rollouts])
        return
    core, limits = members[0].core, members[0].job.package.limits
    step, failure = Entry(_step_task(members), on_done), None
    for rollout in rollouts:
        rollout.group_step = step
    if step.task.id in core.inherited:  # An earlier client's step may have had other members.
        core.discard(step.task.id)
    if (size := len(step.task.row)) > limits.trace_bytes:
        text = over_limit("the group", size, limits, "trace_bytes")
        failure = Failure("scoring", text, ErrorCode.TRACE_BYTES)
    core.submit(step, failure)


def _step_task(members: list[Rollout]) -> wire.WireTask:
    first = members[0].task
    origin = (first.fork.parent, first.fork.at) if first.fork else None
    listed = [
        Member(m.task.id, m.task.rollout_index, m.delivered.attempts, m.delivered.log, origin)
        for m in members
        if m.delivered is not None
    ]
    row = msgspec.msgpack.encode(GroupRow(first.row, listed))
    id = f"{first.group_id}\tgroup"  # No id that a user chooses has a tab in it.
    return wire.WireTask(id, 0, first.job, row, first.group_id, first.task_index, wire.WHOLE_GROUP)


def _kept_verdict(members: list[Rollout], bookmark: str) -> Outcome | None:
    kept = members[0].core.bookmarks.get(bookmark)
    if not kept or any(member.task.history_lost for member in members):
        return None
    [verdict] = decode_chunk(kept)
    assert isinstance(verdict, Outcome)
    return verdict if covers(verdict, (m.task.rollout_index for m in members)) else None
