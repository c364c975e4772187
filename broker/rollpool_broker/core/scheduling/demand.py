"""The one figure that Ray, Slurm or Kubernetes scales nodes by."""

import math
from collections.abc import Sequence

from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.scheduling.node_matching import is_offered, suits, waiting, wants_workers
from rollpool_protocol.messages.status import WorkerStatus

# A pool of the wanted size has this share of its slots, and of each worker's core, in use.
_SLOTS_USED, _CPU_USED = 0.8, 0.6


def demand(ledger: Ledger, workers: Sequence[WorkerStatus]) -> int:
    queued = sum(
        count
        for job, count in waiting(ledger).items()
        if wants_workers(job) and job.unplaceable_since is None
    )
    for_sandboxes = (
        math.ceil(len(workers) * (1 + len(job.queue) / max(job.running, 1)))
        for job in ledger.backlog.values()
        if job.lacks_nodes and job.queue and wants_workers(job)
    )
    return max(workers_wanted(workers, queued), workers_for_resources(ledger), *for_sandboxes)


def workers_wanted(workers: Sequence[WorkerStatus], queued: int) -> int:
    """How many workers the present work calls for, by slots or by CPU, whichever needs more.

    Rollouts that wait on a slow model server use no CPU, so they ask for no more than their slots.
    """
    regular = [worker for worker in workers if not worker.quarantine]
    rollouts = queued + sum(worker.in_flight for worker in regular)
    if capacities := [worker.capacity for worker in regular if worker.capacity]:
        for_slots = rollouts / (_SLOTS_USED * sum(capacities) / len(capacities))
    else:  # There is no worker, or each is leaving or short of memory.
        for_slots = len(regular) + bool(queued)
    for_cpu = sum(min(worker.cpu, 1.0) for worker in regular if worker.in_flight) / _CPU_USED
    wanted = min(rollouts, math.ceil(max(for_slots, for_cpu)))
    return max(wanted, int(any(worker.in_flight for worker in workers)))


def workers_for_resources(ledger: Ledger) -> int:
    """The workers that would come with enough nodes for the rollouts that hold their resources."""
    wanted = 0.0
    for job in ledger.jobs.values():
        needs = job.spec.requires.resources if job.spec.requires else None
        if not (needs and is_offered(job)):
            continue
        regular = (w.hello for w in ledger.workers.values() if w.connected and not w.quarantine)
        hellos = [hello for hello in regular if hello and suits(hello, job)]
        owned = {hello.node: hello.traits.resources for hello in hellos}
        places = sum(min(has[name] // n for name, n in needs.items()) for has in owned.values())
        if places:
            wanted += len(hellos) * (job.running + len(job.queue) * (not job.blocked)) / places
    return math.ceil(wanted)
