"""Handing queued rollouts to workers."""

from collections import deque

from rollpool_broker.ledger import Ledger
from rollpool_broker.state import Job, Readiness, Worker


def dispatch(ledger: Ledger) -> None:
    if ledger.cohorts:
        _fill_quarantine(ledger)
    if ledger.backlog:
        _fill_workers(ledger)
    for meter in ledger.meters.values():
        for worker, permit in meter.answers(ledger.now):
            ledger.send(worker, permit)


def _share(job: Job) -> float:
    return (job.running + 1) / job.spec.priority


def _fill_workers(ledger: Ledger) -> None:
    """Each free slot goes to the job that is furthest below its share, so none starves."""
    jobs: list[Job] = []
    for id, job in list(ledger.backlog.items()):
        if not job.queue:
            del ledger.backlog[id]
        elif not job.failed:
            if job.offered_at != ledger.roster.generation:
                job.offered_at = ledger.roster.generation
                for other in ledger.workers.values():
                    if other.connected and not other.quarantine:
                        _offer(ledger, job, other)
            if job.hold_until is not None and job.hold_until <= ledger.now:
                jobs.append(job)
    while jobs:
        job = jobs[0] if len(jobs) == 1 else min(jobs, key=_share)
        worker = ledger.roster.lightest(job.spec.id)
        if worker is not None:
            ledger.assign(next(iter(job.queue.values())), worker)
        if worker is None or not job.queue:
            jobs.remove(job)


def _fill_quarantine(ledger: Ledger) -> None:
    """Give each empty quarantine worker one cohort."""
    usable = (w for w in ledger.quarantined.values() if w.connected and w.exit is None)
    idle = [worker for worker in usable if worker.capacity and not worker.leases]
    waiting = deque(cohort for cohort in ledger.cohorts if cohort.queue and not cohort.job.failed)
    for worker, cohort in zip(idle, waiting, strict=False):
        readiness = _offer(ledger, cohort.job, worker)
        if readiness is Readiness.READY:
            for rollout in list(cohort.queue.values())[: worker.capacity]:
                ledger.assign(rollout, worker)
        elif readiness is Readiness.FAILED:
            for rollout in list(cohort.queue.values()):
                ledger.unqueue(rollout)
                ledger.enqueue(rollout)
    ledger.cohorts = deque(cohort for cohort in ledger.cohorts if cohort.queue)


def _offer(ledger: Ledger, job: Job, worker: Worker) -> Readiness:
    if job.spec.id not in worker.jobs:
        worker.jobs[job.spec.id] = Readiness.LOADING
        ledger.send(worker.id, job.spec)
    return worker.jobs[job.spec.id]
