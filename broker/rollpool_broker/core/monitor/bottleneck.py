"""Naming what limits throughput, from the spans of finished rollouts."""

from collections.abc import Sequence
from operator import attrgetter

from rollpool_protocol.messages.history import PARTS, Bottleneck, Limit, Span

_BUSY = 0.75
_LEAST_FILLED = 0.4  # Of the room that the client has for rollouts.
_MOST_UNREAD = 0.8  # Groups and batches keep some traces waiting, however quick their reader is.
_LEAST_FEEDING_S = 1.0  # Any client takes a moment to hand in its first tasks.

_ADVICE: dict[Limit, str] = {
    "model": "The model is the limit, with {share} of rollout time: add a server with --base-url, "
    "or remove any --concurrency that keeps the servers short of work.",
    "cache": "Room on the model servers is the limit, with {share} of rollout time spent waiting "
    "for it: add a server with --base-url, or give each a larger KV cache.",
    "sandboxes": "Sandboxes are the limit, with {share} of rollout time spent waiting for a node's "
    "memory or CPUs, or for a task to be prepared: add nodes, or have the tasks ask for less.",
    "held": "Model calls are held back for {share} of rollout time, by a request rate, a token "
    "budget or weight updates: raise --requests-per-minute, or shorten the updates.",
    "tools": "Tools and the agent's own work are the limit, with {share} of rollout time: add "
    "nodes if they compute, or remove any --concurrency if they wait.",
    "setup": "Setup and teardown are the limit, with {share} of rollout time: move shared work "
    "to the task's prepare, or to the taskset's toolsets.",
    "scoring": "Scoring is the limit, with {share} of rollout time: make the rewards quicker, "
    "or add nodes.",
    "queue": "Room on the workers is the limit, with {share} of rollout time spent in the queue: "
    "raise --capacity or --workers, or add nodes with what the taskset requires.",
    "overhead": "Travel and lost attempts are the limit, with {share} of rollout time: look "
    "in the log for lost workers.",
}


def diagnose(
    spans: Sequence[Span],
    concurrency: int | None = None,
    unread_s: float = 0.0,
    whole: bool = False,
) -> Bottleneck | None:
    """What limits these rollouts most, or None if they took no time.

    `concurrency` is how many rollouts the client may have in flight. If it is not known, the most
    that it ever had stands in. `unread_s` is how long a trace waits for its reader, on average.
    `whole` says that the spans go back to the start of the run.
    """
    seconds = {part: sum(map(attrgetter(f"{part}_s"), spans)) for part in PARTS}
    if not (total := sum(seconds.values())) > 0:
        return None
    mean_s = total / len(spans)
    shares = {part: spent / total for part, spent in seconds.items()}
    busy = sum(span.worker_busy for span in spans) / len(spans)
    unread = unread_s / (unread_s + mean_s)
    limit: Limit
    if busy >= _BUSY:
        # It comes first, since a worker that is short of CPU draws out every other part.
        limit = "worker_cpu"
        sentence = (
            f"Worker CPU is the limit, with workers {busy:.0%} busy: raise --workers or add "
            "nodes, and keep blocking calls out of async code."
        )
    elif unread > _MOST_UNREAD:
        limit = "client"
        sentence = (
            f"The client is the limit, since a trace waits {unread_s:.2g} s to be read and takes "
            f"{mean_s:.2g} s to make: speed up the loop that reads traces."
        )
    elif (filled := _filled(spans, concurrency)) < _LEAST_FILLED:
        limit = "client"
        sentence = (
            f"The client is the limit, since it keeps only {filled:.0%} of its room in the pool "
            "filled: speed up the taskset's load() or the loop that reads traces, or, if they wait "
            "for a group or a batch, raise max_staleness or any --concurrency."
        )
    else:
        held, queued, paused, sandboxes = (
            sum(map(attrgetter(part), spans)) / total
            for part in ("held_s", "cache_queue_s", "cache_held_s", "sandbox_s")
        )
        waits = {"held": held, "cache": queued + paused, "sandboxes": sandboxes}
        suspects = shares | waits
        suspects["model"] -= held + paused
        suspects["queue"] -= queued + sandboxes
        starting = 0.0
        if whole:  # Until the first rollout begins, workers are starting, and are not full.
            begun = min(span.started_at for span in spans)
            starting = sum(max(0, begun - span.queued_at) for span in spans) / total
            suspects["queue"] -= starting
        limit = max(_ADVICE, key=suspects.__getitem__)
        share = (shares | waits)[limit] - starting * (limit == "queue")
        sentence = _ADVICE[limit].format(share=f"{min(1, share / (1 - starting or 1)):.0%}")
    return Bottleneck(limit, sentence, shares, mean_s, len(spans))


def _filled(spans: Sequence[Span], concurrency: int | None) -> float:
    """The share of its room that the client used, for as long as it was handing in work.

    The time after that is left out: the last stragglers are no fault of the client's.
    """
    first = min(span.ended_at for span in spans)  # Any that ended sooner are not here to count.
    last = max(span.queued_at for span in spans)
    end = max(span.ended_at for span in spans)
    if last - first < max(_LEAST_FEEDING_S, (end - first) / 2):
        return 1.0
    used = sum(min(span.ended_at, last) - max(span.queued_at, first) for span in spans)
    return used / (last - first) / min(concurrency or _most_at_once(spans), len(spans))


def _most_at_once(spans: Sequence[Span]) -> int:
    changes = [(span.queued_at, 1) for span in spans] + [(span.ended_at, -1) for span in spans]
    most, level = 1, 0
    for _, change in sorted(changes):
        level += change
        most = max(most, level)
    return most
