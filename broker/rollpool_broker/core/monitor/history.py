"""What the broker remembers for people to look at. All of it is bounded, and none is journaled."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import astuple, replace

from rollpool_protocol.messages.history import (
    Digest,
    Happening,
    Mark,
    Moment,
    Span,
    Step,
    Story,
    Totals,
    WireSpan,
)
from rollpool_protocol.text import shorten

if TYPE_CHECKING:
    from rollpool_broker.core.state import Rollout

_STORIES, _MOMENTS, _MARKS, _STEPS, _AWAITED_GROUPS = 10_000, 3600, 1000, 200, 5000
_LONGEST_DETAIL = 300
_STATUSES = ("ok", "error", "cancelled")
_MOST_KINDS = 32
_UNTOLD = Digest("unknown")


class EndedRollout(msgspec.Struct, gc=False):
    """A rollout that has ended. Most take the usual steps, which are spelled out only if asked."""

    run: str
    id: str
    group_id: str
    attempts: int
    steps: list[Step] | None
    digest: Digest | None = None
    span: WireSpan | None = None
    released_at: float | None = None
    awaits_group: bool = False  # Its reward is not final, since its group has yet to be scored.

    def story(self) -> Story:
        steps, digest, span = list(self.steps or ()), self.digest, self.span
        if not steps and digest is not None and span is not None:
            steps = [
                Step(span.queued_at, "queued"),
                Step(span.started_at, "leased", span.worker),
                Step(span.ended_at, "finished", digest.status),
                Step(span.ended_at, "delivered"),
            ]
        if self.released_at is not None:
            steps.append(Step(self.released_at, "released"))
        story = Story(self.run, self.id, self.group_id, steps, self.attempts)
        if digest is not None:
            story.status, story.error_kind = digest.status, digest.error_kind
            story.reward, story.tokens = None if self.awaits_group else digest.reward, digest.tokens
            story.span = span and Span(*astuple(span))
        return story


class PoolHistory:
    """Recent rollouts, a sample for each second, and totals. The ledger tells it of every move."""

    def __init__(self) -> None:
        self.now = 0.0  # Seconds since 1970.
        self.epoch = 0.0  # Added to the core's monotonic time, it gives `now`.
        self.records: deque[EndedRollout] = deque(
            maxlen=_STORIES
        )  # In the order in which they ended.
        self.moments: deque[Moment] = deque(maxlen=_MOMENTS)
        self.marks: deque[Mark] = deque(maxlen=_MARKS)
        self.totals = Totals(dict.fromkeys(_STATUSES, 0))
        self.watchers: list[Callable[[Rollout], None]] = []
        """Each is called with every rollout and group step as it finishes, on the broker's loop."""
        self.on_watcher_error: Callable[[Exception], None] = lambda _: None
        self.folder = ""  # The last run folder that a client has named.
        self._before: tuple[float, Totals] | None = None
        # By run, group and rollout index. A trainer may release a member before the group's step.
        self._awaiting: OrderedDict[tuple[int, str], dict[int, EndedRollout]] = OrderedDict()

    def queued(self, rollout: Rollout) -> None:
        if rollout.queued_at is None:
            rollout.queued_at = self.now
        else:
            self.note(rollout, "queued")
        rollout.since = self.now

    def leased(self, rollout: Rollout, worker: str) -> None:
        if rollout.steps:
            self.note(rollout, "leased", worker)
            self.totals.retries += rollout.attempts > 1
        rollout.queue_s += self.now - rollout.since
        rollout.since, rollout.worker = self.now, worker

    def interrupted(self, rollout: Rollout, what: Happening, why: str) -> None:
        self.note(rollout, what, shorten(why, _LONGEST_DETAIL))
        if rollout.worker:
            rollout.lost_s += self.now - rollout.since
        rollout.worker = ""

    def note(self, rollout: Rollout, what: Happening, detail: str = "") -> None:
        """Record an unusual step. From the first such step on, all of a rollout's are recorded."""
        if not (steps := rollout.steps):
            steps = rollout.steps = story_so_far(rollout).steps
            if rollout.record is not None:
                rollout.record.steps = steps
            if rollout.queued_at is None:
                rollout.queued_at = self.now
        elif len(steps) >= _STEPS:
            del steps[1 : _STEPS // 2]
        steps.append(Step(self.now, what, detail))

    def finished(self, rollout: Rollout, digest: Digest | None) -> None:
        digest, now, task, run = digest or _UNTOLD, self.now, rollout.task, rollout.job.run
        if digest.replayed_calls:
            self.note(rollout, "replayed", f"{digest.replayed_calls} of its model calls")
            self.totals.replayed_calls += digest.replayed_calls
        if rollout.steps or not (rollout.worker and rollout.wanted and run.attached):
            self.note(rollout, "finished", digest.status)
        if rollout.worker and rollout.queued_at is not None:
            told_s = digest.setup_s + digest.model_s + digest.tools_s + digest.scoring_s
            untold_s = now - rollout.since - told_s - digest.sandbox_s
            rollout.span = WireSpan(
                rollout.worker,
                rollout.queued_at,
                rollout.since,
                now,
                rollout.queue_s + digest.sandbox_s,
                digest.setup_s,
                digest.model_s,
                digest.tools_s,
                digest.scoring_s,
                rollout.lost_s + untold_s if untold_s > 0 else rollout.lost_s,
                digest.held_s,
                digest.worker_busy,
                rollout.cache_queue_s,
                digest.cache_held_s,
                rollout.sandbox_queue_s + digest.sandbox_s,
            )
        record = rollout.record = EndedRollout(
            run.name, task.id, task.group_id, rollout.attempts, rollout.steps, digest, rollout.span
        )
        self.records.append(record)
        group = run.serial, task.group_id
        if task.rollout_index < 0:  # The step that scores a group.
            digest.reward = None
            self._settle(self._awaiting.pop(group, {}), digest)
        else:
            if digest.status in self.totals.statuses:
                self.totals.statuses[digest.status] += 1
            self.totals.tokens += digest.tokens
            record.awaits_group = rollout.job.spec.has_group_rewards and digest.status == "ok"
            if record.awaits_group:
                self._awaiting.setdefault(group, {})[task.rollout_index] = record
            else:
                self._count(digest)
        if len(self._awaiting) > _AWAITED_GROUPS:  # A group that is given up is never scored.
            self._awaiting.popitem(last=False)
        if self.watchers:
            self._show(rollout)

    def _settle(self, members: dict[int, EndedRollout], step: Digest) -> None:
        """Give a group's rollouts what the client gives their traces."""
        added = step.group_rewards or {}
        for index, record in members.items():
            if (own := record.digest) and (step.status != "ok" or index in added):
                record.awaits_group, own.status = False, step.status
                own.error_kind = step.error_kind
                own.reward = (own.reward or 0.0) + added[index] if step.status == "ok" else None
                self._count(own)

    def released(self, rollout: Rollout) -> None:
        if (record := rollout.record) is None:
            story = story_so_far(rollout)
            record = EndedRollout(story.run, story.id, story.group_id, story.attempts, story.steps)
            self.records.append(record)
        record.released_at = self.now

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
                totals.final_statuses()["error"] - was.final_statuses()["error"],
                totals.tokens - was.tokens,
                (totals.reward_sum - was.reward_sum) / rewarded if rewarded else None,
                queued,
                in_flight,
                workers,
                rewarded,
            )
            self.moments.append(moment)
        self._before = self.now, self.copy_totals()

    def copy_totals(self) -> Totals:
        totals = self.totals
        return replace(totals, statuses=dict(totals.statuses), errors=dict(totals.errors))

    def _show(self, rollout: Rollout) -> None:
        for watcher in tuple(self.watchers):
            try:
                watcher(rollout)
            except Exception as error:  # A fault in a view must not cost the pool its work.
                self.watchers.remove(watcher)
                self.on_watcher_error(error)

    def _count(self, digest: Digest) -> None:
        totals, kind = self.totals, digest.error_kind
        if kind is not None and (kind in totals.errors or len(totals.errors) < _MOST_KINDS):
            totals.errors[kind] = totals.errors.get(kind, 0) + 1
        if digest.reward is not None:
            totals.rewarded += 1
            totals.reward_sum += digest.reward


def story_so_far(rollout: Rollout) -> Story:
    if rollout.record is not None:
        return rollout.record.story()
    task, steps = rollout.task, list(rollout.steps or ())
    if not steps and rollout.queued_at is not None:
        steps.append(Step(rollout.queued_at, "queued"))
        if rollout.worker:
            steps.append(Step(rollout.since, "leased", rollout.worker))
    return Story(rollout.job.run.name, task.id, task.group_id, steps, rollout.attempts)
