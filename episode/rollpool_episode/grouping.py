"""A group's last step: what a worker is sent for `@group_reward`, and what it answers.

The step travels as one more rollout of the group, so it is leased, retried and cancelled like any.
"""

from collections.abc import Iterable

import msgspec

from rollpool_protocol.events import Outcome

WHOLE_GROUP = -1
"""The `rollout_index` that marks the step."""


class Member(msgspec.Struct, array_like=True, gc=False):
    id: str
    rollout_index: int
    attempts: int
    log: list[bytes]


class GroupRow(msgspec.Struct, array_like=True, gc=False):
    task: bytes
    members: list[Member]


def verdict(scores: dict[int, dict[str, float]], totals: dict[int, float]) -> Outcome:
    """The step's outcome, from each member's rewards and their weighted sum, by rollout index."""
    rewards = {f"{i}/{name}": v for i, named in scores.items() for name, v in named.items()}
    return Outcome("ok", "completed", None, 0.0, rewards, {str(i): v for i, v in totals.items()})


def covers(verdict: Outcome, rollout_indexes: Iterable[int]) -> bool:
    return verdict.status != "ok" or all(str(i) in verdict.metrics for i in rollout_indexes)


def amended(own: Outcome, rollout_index: int, verdict: Outcome) -> Outcome:
    """A member's outcome with its group rewards. Without them it has no reward at all."""
    if own.status != "ok":
        return own
    if verdict.status != "ok":
        ending = {"status": verdict.status, "stop_reason": verdict.stop_reason}
        return msgspec.structs.replace(own, **ending, error=verdict.error, reward=None, rewards={})
    prefix = f"{rollout_index}/"
    named = {k.removeprefix(prefix): v for k, v in verdict.rewards.items() if k.startswith(prefix)}
    reward = (own.reward or 0.0) + verdict.metrics[str(rollout_index)]
    return msgspec.structs.replace(own, reward=reward, rewards=own.rewards | named)
