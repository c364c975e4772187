"""Running a task's `@group_reward` methods over the finished rollouts of its group."""

import math
import reprlib
from collections.abc import Callable, Mapping, Set
from typing import Any

import msgspec

from rollpool_episode.errors import user_traceback
from rollpool_episode.grouping import GroupRow, Member, verdict
from rollpool_episode.marks import marked
from rollpool_episode.rows import decode_task
from rollpool_episode.trace import Trace
from rollpool_protocol.events import Outcome, decode_chunk
from rollpool_protocol.text import encodable
from rollpool_worker.faults import Fault
from rollpool_worker.rollout.play import Play


async def score_group(play: Play) -> Outcome:
    row, cls = msgspec.msgpack.decode(play.wire.row, type=GroupRow), play.job.plan.cls
    play.begin(
        play.services.user.inline(play.attempt.lease, play.scope, decode_task, cls, row.task)
    )
    play.scope.restart(play.timeout("scoring"))
    return await compare(play, [_trace(play, row.task, member) for member in row.members])


async def compare(play: Play, traces: list[Trace]) -> Outcome:
    scores: dict[int, dict[str, float]] = {trace.rollout_index: {} for trace in traces}
    totals = dict.fromkeys(scores, 0.0)
    for name, method, mark in marked(play.job.plan.cls, "group_reward"):
        for index, value in zip(scores, await _measure(play, name, method, traces), strict=True):
            scores[index][name] = value
            totals[index] += value * mark.weight
    if not all(math.isfinite((t.reward or 0.0) + totals[t.rollout_index]) for t in traces):
        raise Fault("scoring", "the weighted sum of the group's rewards is not finite")
    return verdict(scores, totals)


def _trace(play: Play, row: bytes, member: Member) -> Trace:
    task = msgspec.structs.replace(
        play.wire, id=member.id, row=row, rollout_index=member.rollout_index
    )
    outcome = decode_chunk(member.log[-1])[-1]
    assert isinstance(outcome, Outcome)
    return Trace(task, play.job.labels, member.attempts, outcome, member.log)


async def _measure(
    play: Play, name: str, method: Callable[..., Any], traces: list[Trace]
) -> list[float]:
    call = play.services.user.call
    try:
        # A copy, so that a method which sorts its list does not mislead the next.
        values = await call(play.attempt.lease, play.scope, method, play.task, list(traces))
    except (Exception, SystemExit) as error:
        raise Fault("scoring", f"{name}: {user_traceback(error)}") from None
    numbers = play.services.user.inline(play.attempt.lease, play.scope, _numbers, values)
    if len(numbers) != len(traces) or not all(map(math.isfinite, numbers)):
        raise Fault(
            "scoring",
            f"{name} returned {encodable(reprlib.repr(values))}, and must return a list of "
            f"{len(traces)} finite numbers, one for each trace",
        )
    return numbers


def _numbers(values: Any) -> list[float]:
    text = str, bytes, bytearray
    if isinstance(values, (*text, Mapping, Set)):
        return []
    try:
        return [math.nan if isinstance(value, text) else float(value) for value in values]
    except Exception:
        return []
