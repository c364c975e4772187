"""Answers from the broker's history. Each is a copy, which later changes do not touch."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_low

from msgspec.structs import replace

from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.monitor.bottleneck import diagnose
from rollpool_broker.core.monitor.history import EndedRollout, story_so_far
from rollpool_broker.core.state import Lease, Stage
from rollpool_protocol.messages.history import Bottleneck, Limit, Moment, Running, Span, Story
from rollpool_protocol.messages.wire import PREPARATION

_JUDGED_ROLLOUTS = 2000
_JUDGED_S, _JUDGED_LIFETIMES = 60.0, 5
_MOST_NAMESAKES = 20
_PACE_MOMENTS = 10
# A server has stalled when most of its calls have waited this long, and this many usual replies.
_STALLED_S, _STALLED_REPLIES = 10.0, 5


def stories_of(ledger: Ledger, id: str) -> list[Story]:
    """The stories of the rollouts with this id, oldest first. An id can be used many times."""
    ended = [record for record in ledger.history.records if record.id == id]
    found = [record.story() for record in ended[-_MOST_NAMESAKES:]]
    for run in ledger.runs.values():
        if (rollout := run.rollouts.get(id)) is None or any(r is rollout.record for r in ended):
            continue
        found.append(story := story_so_far(rollout))
        if rollout.lease is not None:
            story.stage = _stage(rollout.lease)
        elif rollout.stage is not Stage.DONE:
            story.stage = rollout.stage.name.lower()
    return found


def leases_by_age(ledger: Ledger) -> Iterable[Lease]:
    """Oldest first. Lease ids rise, and each worker's leases are in their order."""
    by_worker = (worker.leases.values() for worker in ledger.workers.values())
    leases = heapq.merge(*by_worker, key=lambda lease: lease.id)
    return (lease for lease in leases if lease.rollout.task.rollout_index != PREPARATION)


def oldest(ledger: Ledger, most: int = 20, run: str | None = None) -> list[Running]:
    leases = (one for one in leases_by_age(ledger) if run in (None, one.job.run.name))
    return [
        Running(
            lease.job.run.name,
            lease.rollout.task.id,
            lease.worker.name,
            lease.rollout.since,
            lease.rollout.attempts,
            _stage(lease),
            next((e.destination()[0] for e in lease.episodes.values() if e.calling), ""),
        )
        for lease in itertools.islice(leases, most)
    ]


def pace(ledger: Ledger) -> Moment | None:
    """The last few seconds' samples, merged into one."""
    last = list(itertools.islice(reversed(ledger.history.moments), _PACE_MOMENTS))
    return merged(last[::-1]) if last else None


def merged(last: Sequence[Moment]) -> Moment:
    """Consecutive samples, oldest first, as one. Queue and worker counts are the newest's."""
    rewards = [(m.reward, m.scored) for m in last if m.reward is not None]
    weight = sum(count for _, count in rewards)
    return replace(
        last[-1],
        seconds=sum(moment.seconds for moment in last),
        finished=sum(moment.finished for moment in last),
        errors=sum(moment.errors for moment in last),
        tokens=sum(moment.tokens for moment in last),
        reward=sum(mean * count for mean, count in rewards) / weight if weight else None,
        scored=weight,
    )


def bottleneck(ledger: Ledger) -> Bottleneck | None:
    """What limits throughput: a standstill, or else what the rollouts that ended lately show."""
    recent, now = list(_recent(ledger)), ledger.history.now
    unread_s = sum((record.released_at or now) - span.ended_at for record, span in recent)
    found = diagnose([span for _, span in recent], unread_s=unread_s / (len(recent) or 1))
    if (stop := _standstill(ledger)) is None:
        return found
    limit, sentence = stop
    return replace(found or Bottleneck(limit, "", {}, 0.0, 0), limit=limit, sentence=sentence)


def _standstill(ledger: Ledger) -> tuple[Limit, str] | None:
    """What keeps rollouts from ending, which the spans of those that did end cannot show."""
    workers = ledger.workers.values()
    queued = sum(len(job.queue) for job in ledger.backlog.values())
    if queued and not any(w.connected and (w.capacity or w.leases) for w in workers):
        return "no_workers", (
            f"No worker is taking rollouts, with {queued:,} queued: start one with "
            "`rollpool worker`, or look in the log for why they stopped."
        )
    waits: dict[str, list[float]] = {}
    for lease in leases_by_age(ledger):
        for episode in lease.episodes.values():
            if episode.calling and episode.counted and episode.cache is not None:
                waits.setdefault(episode.cache.server.url, []).append(ledger.now - episode.since)
    for url, seconds in waits.items():
        usual_s = max((w.servers[url].latency_s for w in workers if url in w.servers), default=0)
        if (waited_s := median_low(seconds)) > max(_STALLED_S, _STALLED_REPLIES * usual_s):
            before = f"A reply used to take {usual_s:.2g} s" if usual_s else "It has yet to reply"
            return "model_stalled", (
                f"The model server {url} is the limit, with calls unanswered for {waited_s:.0f} s. "
                f"{before}: check that it has not hung."
            )
    return None


def _recent(ledger: Ledger) -> Iterator[tuple[EndedRollout, Span]]:
    history, reach_s = ledger.history, _JUDGED_S
    for record in itertools.islice(reversed(history.records), _JUDGED_ROLLOUTS):
        if (span := record.span) is not None:
            reach_s = max(reach_s, _JUDGED_LIFETIMES * (span.ended_at - span.started_at))
            if span.ended_at < history.now - reach_s:
                return
            yield record, span


def _stage(lease: Lease) -> str:
    return lease.worker.stages.get(lease.id, "running")
