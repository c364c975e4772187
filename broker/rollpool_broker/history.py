"""What the broker remembers for people to look at. All of it is bounded, and none is journaled."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from rollpool_protocol.history import Digest, Happening, Mark, Moment, Step, Story, Totals, WireSpan
from rollpool_protocol.text import shorten

if TYPE_CHECKING:
    from rollpool_broker.state import Rollout

_STORIES, _MOMENTS, _MARKS, _STEPS = 10_000, 3600, 1000, 200
_LONGEST_DETAIL = 300
_STATUSES = ("ok", "error", "cancelled")
_MOST_KINDS = 32
_UNTOLD = Digest("unknown")


class History:
    def __init__(self) -> None:
        self.now = 0.0  # Since 1970.
        self.epoch = 0.0  # What makes the core's time that.
        self.stories: deque[Story] = deque(maxlen=_STORIES)  # In the order in which they ended.
        self.ended = 0  # Stories ever added, so that a reader can ask for the new ones.
        self.moments: deque[Moment] = deque(maxlen=_MOMENTS)
        self.marks: deque[Mark] = deque(maxlen=_MARKS)
        self.totals = Totals(dict.fromkeys(_STATUSES, 0))
        self.watchers: list[Callable[[Rollout], None]] = []
        """Each is shown every rollout as it finishes, on the broker's own time."""
        self._before: tuple[float, Totals] | None = None

    def queued(self, rollout: Rollout) -> None:
        steps = rollout.steps
        if len(steps) > _STEPS:
            del steps[1 : _STEPS // 2]
        steps.append(Step(self.now, "queued"))
        rollout.since = self.now

    def leased(self, rollout: Rollout, worker: str) -> None:
        rollout.steps.append(Step(self.now, "leased", worker))
        rollout.queue_s += self.now - rollout.since
        rollout.since, rollout.worker = self.now, worker
        if rollout.attempts > 1:
            self.totals.retries += 1

    def interrupted(self, rollout: Rollout, what: Happening, why: str) -> None:
        self.note(rollout, what, shorten(why, _LONGEST_DETAIL))
        if rollout.worker:
            rollout.lost_s += self.now - rollout.since
        rollout.worker = ""

    def note(self, rollout: Rollout, what: Happening, detail: str = "") -> None:
        if len(rollout.steps) < 2 * _STEPS:
            rollout.steps.append(Step(self.now, what, detail))

    def finished(self, rollout: Rollout, digest: Digest | None) -> None:
        digest, now, task = digest or _UNTOLD, self.now, rollout.task
        if digest.replayed_calls:
            self.note(rollout, "replayed", f"{digest.replayed_calls} of its model calls")
            self.totals.replayed_calls += digest.replayed_calls
        rollout.steps.append(Step(now, "finished", digest.status))
        if rollout.worker:
            told_s = digest.setup_s + digest.model_s + digest.tools_s + digest.scoring_s
            rollout.span = WireSpan(
                rollout.worker,
                rollout.steps[0].at,
                rollout.since,
                now,
                rollout.queue_s,
                digest.setup_s,
                digest.model_s,
                digest.tools_s,
                digest.scoring_s,
                max(0.0, now - rollout.since - told_s) + rollout.lost_s,
                digest.held_s,
                digest.worker_busy,
            )
        is_rollout = task.rollout_index >= 0  # Or else the step that scores a group.
        rollout.story = Story(
            rollout.job.run.name,
            task.id,
            task.group_id,
            rollout.steps,
            rollout.attempts,
            digest.status,
            digest.error_kind,
            digest.reward if is_rollout else None,
            digest.tokens,
            rollout.span,
        )
        self._keep(rollout.story)
        if is_rollout:
            self._count(digest)
            for watcher in self.watchers:
                watcher(rollout)

    def released(self, rollout: Rollout) -> None:
        rollout.steps.append(Step(self.now, "released"))
        if rollout.story is None:
            self._keep(story_so_far(rollout))

    def mark(self, what: Any, subject: str, detail: str = "") -> None:
        self.marks.append(Mark(self.now, what, subject, shorten(detail, _LONGEST_DETAIL)))

    def sample(self, queued: int, in_flight: int, workers: int) -> None:
        totals = self.totals
        if self._before is not None:
            then, was = self._before
            rewarded = totals.rewarded - was.rewarded
            moment = Moment(
                self.now,
                self.now - then,
                sum(totals.statuses.values()) - sum(was.statuses.values()),
                totals.statuses["error"] - was.statuses["error"],
                totals.tokens - was.tokens,
                (totals.reward_sum - was.reward_sum) / rewarded if rewarded else None,
                queued,
                in_flight,
                workers,
            )
            self.moments.append(moment)
        self._before = self.now, self.copy_totals()

    def copy_totals(self) -> Totals:
        totals = self.totals
        return replace(totals, statuses=dict(totals.statuses), errors=dict(totals.errors))

    def _keep(self, story: Story) -> None:
        self.stories.append(story)
        self.ended += 1

    def _count(self, digest: Digest) -> None:
        totals, kind = self.totals, digest.error_kind
        if digest.status in totals.statuses:
            totals.statuses[digest.status] += 1
        if kind is not None and (kind in totals.errors or len(totals.errors) < _MOST_KINDS):
            totals.errors[kind] = totals.errors.get(kind, 0) + 1
        totals.tokens += digest.tokens
        if digest.reward is not None:
            totals.rewarded += 1
            totals.reward_sum += digest.reward


def story_so_far(rollout: Rollout) -> Story:
    task = rollout.task
    return Story(rollout.job.run.name, task.id, task.group_id, rollout.steps, rollout.attempts)
