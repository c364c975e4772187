"""The order in which a trainer's rollouts start: by their batch, and within it the longest first.

A batch ends with its last episode, so a long one that starts late leaves the servers idle. The
order never crosses a batch, and so does not change which episodes are trained on.
"""

import math

from rollpool_broker.core.state import Job, Rollout
from rollpool_protocol.messages import wire

_SORTED_PER_S = 100_000  # Sorting is put off so as to stay within this many rollouts a second.


def note_length(rollout: Rollout, tokens: int) -> None:
    """Learn from a finished rollout how long its queued siblings may be."""
    job = rollout.job
    job.length.add(tokens)
    if job.queue:
        job.group_lengths.setdefault(rollout.task.group_id, []).append(tokens)
        job.unsorted = True


def sort_queue(job: Job, now: float) -> None:
    if now < job.next_sort:
        return
    job.unsorted, job.next_sort = False, now + len(job.queue) / _SORTED_PER_S
    groups = {rollout.task.group_id for rollout in job.queue.values()}
    job.group_lengths = {id: seen for id, seen in job.group_lengths.items() if id in groups}
    for rollout in sorted(job.queue.values(), key=_urgency):
        job.queue.move_to_end(rollout.serial)


def _urgency(rollout: Rollout) -> tuple[float, float]:
    job, task = rollout.job, rollout.task
    if rollout.attempts or task.rollout_index == wire.WHOLE_GROUP:
        return -math.inf, 0
    seen = job.group_lengths.get(task.group_id, [])
    if not (seen or task.expected_tokens or task.rollout_index):
        return task.due, -math.inf  # One of each unknown group goes first, to show its length.
    usual = task.expected_tokens or job.length.value
    return task.due, -(usual + sum(seen)) / (1 + len(seen))
