"""A group's last step: what a worker is sent for `@group_reward`, and what it answers.

The step travels as one more rollout of the group, so it is leased, retried and cancelled like any.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import msgspec

from rollpool_episode.api.seats import MAIN
from rollpool_protocol.messages.events import ROOT, Outcome, SeatOutcome

_Side = TypeVar("_Side", Outcome, SeatOutcome)


class Member(msgspec.Struct, array_like=True, gc=False):
    id: str
    rollout_index: int
    attempts: int
    log: list[bytes]
    origin: tuple[str, int] | None = None  # A fork's parent, and how many calls it kept.


class GroupRow(msgspec.Struct, array_like=True, gc=False):
    task: bytes
    members: list[Member]


Scores = dict[int, dict[str, float]]
Totals = dict[int, float]


def verdict(
    scores: Scores, totals: Totals, seats: Mapping[str, tuple[Scores, Totals]] | None = None
) -> Outcome:
    """The step's outcome, from each member's rewards and their weighted sum, by rollout index."""
    outcome = Outcome("ok", "completed", None, 0.0, {}, {})
    for seat, (by_name, sums) in {MAIN: (scores, totals), **(seats or {})}.items():
        for index, total in sums.items():
            key = _key(index, seat)
            outcome.metrics[key] = total
            outcome.rewards |= {f"{key}/{name}": value for name, value in by_name[index].items()}
    return outcome


def totals_of(verdict: Outcome) -> Totals:
    """What the verdict adds to the reward of each member's main seat."""
    return {int(key): total for key, total in verdict.metrics.items() if key.isdecimal()}


def covers(verdict: Outcome, rollout_indexes: Iterable[int]) -> bool:
    return verdict.status != "ok" or all(str(i) in verdict.metrics for i in rollout_indexes)


def amended(own: Outcome, rollout_index: int, verdict: Outcome) -> Outcome:
    """A member's outcome with its group rewards. If the step failed, it has no reward at all."""
    if own.status != "ok":
        return own
    if verdict.status != "ok":
        ending = {"status": verdict.status, "stop_reason": verdict.stop_reason, "stop_detail": None}
        return msgspec.structs.replace(own, **ending, error=verdict.error, reward=None, rewards={})
    own, seats = _with(own, _key(rollout_index, MAIN), verdict), dict(own.seats)
    for key, value in verdict.metrics.items():
        if key.startswith(prefix := f"{rollout_index}/"):  # One of the member's metrics.
            own.metrics = own.metrics | {key.removeprefix(prefix): value}
        index, _, seat = key.partition(" ")
        if seat and index == str(rollout_index):
            seats[seat] = _with(seats.get(seat) or SeatOutcome("completed", ROOT), key, verdict)
    own.seats = seats
    return own


def _key(rollout_index: int, seat: str) -> str:
    return str(rollout_index) if seat == MAIN else f"{rollout_index} {seat}"


def _with(own: _Side, key: str, verdict: Outcome) -> _Side:
    prefix = f"{key}/"
    named = {k.removeprefix(prefix): v for k, v in verdict.rewards.items() if k.startswith(prefix)}
    reward = (own.reward or 0.0) + verdict.metrics[key]
    return msgspec.structs.replace(own, reward=reward, rewards=own.rewards | named)
