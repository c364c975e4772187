"""Rewards and metrics. A grader that gives no number is an error, never a zero."""

import math
import reprlib
from typing import Any

from rollpool_episode.errors import user_traceback
from rollpool_protocol.events import Outcome
from rollpool_protocol.text import encodable
from rollpool_worker.faults import Fault
from rollpool_worker.rollout.play import Play
from rollpool_worker.signatures import Method


async def score(play: Play) -> Outcome:
    plan = play.job.plan
    rewards = {method.name: await _measure(play, method) for method in plan.rewards}
    metrics = {method.name: await _measure(play, method) for method in plan.metrics}
    total = sum((rewards[method.name] * method.weight for method in plan.rewards), 0.0)
    if not math.isfinite(total):
        raise Fault("scoring", f"the weighted sum of {rewards} is not finite")
    return Outcome("ok", play.stop_reason, None, total, rewards, metrics)


async def _measure(play: Play, method: Method) -> float:
    try:
        value = await play.call(method, play.task, play.scope)
    except (Exception, SystemExit) as error:
        raise Fault("scoring", f"{method.name}: {user_traceback(error)}") from None
    number = _number(value)
    if not math.isfinite(number):
        shown = encodable(reprlib.repr(value))
        raise Fault("scoring", f"{method.name} returned {shown}, which is not a finite number")
    return number


def _number(value: Any) -> float:
    try:
        # `float` would also read text, and a grader that returns "1" has gone wrong.
        return math.nan if isinstance(value, str | bytes | bytearray) else float(value)
    except Exception:
        return math.nan
