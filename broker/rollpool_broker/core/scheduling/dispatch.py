"""Handing queued rollouts to workers."""

from collections import deque
from functools import partial
from itertools import islice
from operator import attrgetter

from rollpool_broker.core.admission.caches import Episode
from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.scheduling import model_servers, sandboxes
from rollpool_broker.core.scheduling.node_matching import lacks_body, places, places_on, suits
from rollpool_broker.core.scheduling.ordering import sort_queue
from rollpool_broker.core.state import Job, Readiness, Worker


def dispatch(ledger: Ledger) -> None:
    """Lease every queued rollout that can start now, and send the permits that are due."""
    if ledger.scheduler.held:
        model_servers.resume_held(ledger)
    if ledger.cohorts:
        _fill_quarantine(ledger)
    if ledger.backlog:
        _fill_workers(ledger)
    ledger.scheduler.settle()
    for limits in ledger.rate_limits.values():
        for worker, permit in limits.answers(ledger.now):
            ledger.send(worker, permit)


def _fill_workers(ledger: Ledger) -> None:
    """Each free slot goes to the job that is furthest below its share, so none starves."""
    jobs: list[Job] = []
    for id, job in list(ledger.backlog.items()):
        if job.stuck_at == ledger.sandbox_changes:
            continue
        job.blocked = False
        while job.preparations and job.dispatch_from is not None and not job.has_sandboxes:
            sandboxes.skip(ledger, next(iter(job.preparations.values())))
        if not (job.queue or job.preparations):
            del ledger.backlog[id]
        elif not job.failed:
            if job.offered_at != ledger.worker_index.generation:
                job.offered_at = ledger.worker_index.generation
                for other in ledger.workers.values():
                    if other.connected and not other.quarantine:
                        _offer(ledger, job, other)
            if job.dispatch_from is not None and job.dispatch_from <= ledger.now:
                jobs.append(job)
            if job.unsorted:
                sort_queue(job, ledger.now)
    last, free = None, None
    while jobs:
        job = jobs[0] if len(jobs) == 1 else min(jobs, key=attrgetter("share"))
        if job.has_sandboxes:
            last = None
            if not _start_sandbox(ledger, job):
                job.stuck_at = ledger.sandbox_changes
                jobs.remove(job)
            continue
        count, episode = _admissible(ledger, job, len(job.queue) if len(jobs) == 1 else 1)
        if job.spec.requires is None or not job.spec.requires.resources or not count:
            workers = ledger.worker_index.take(job.spec.id, count)
        else:
            if job is not last or free is None:
                last, free = job, places(ledger, job) or {}
            workers = _take_place(ledger, job, free)
        first = list(islice(job.queue.values(), len(workers)))
        for rollout, worker in zip(first, workers, strict=True):
            ledger.assign(rollout, worker, episode)
        if not (workers and job.queue):
            jobs.remove(job)


def _start_sandbox(ledger: Ledger, job: Job) -> bool:
    """Lease a rollout of a job that has sandboxes, or else a preparation. Says if there was one."""
    episode = None
    if choice := sandboxes.choose(ledger, job):
        job.queue.move_to_end(choice[0].serial, last=False)
        count, episode = _admissible(ledger, job, 1)
        choice = choice if count else None
    if not (choice := choice or sandboxes.choose_preparation(ledger, job)):
        return False
    rollout, nodes = choice
    node_of = partial(sandboxes.node_of, ledger)
    workers = ledger.worker_index.take(job.spec.id, 1, lambda worker: node_of(worker) in nodes)
    for worker in workers:
        ledger.assign(rollout, worker, episode)
    return bool(workers)


def _admissible(ledger: Ledger, job: Job, most: int) -> tuple[int, Episode | None]:
    """How many of a job's first rollouts its model servers can take now.

    Where that takes a decision for each, it is one at most, which comes with its episode.
    """
    first = next(iter(job.queue.values()))
    if first.task.rollout_index < 0:
        return 1, None
    route = model_servers.route_of(ledger, job)
    if not (job.surveyed or model_servers.is_surveyed(ledger, job)):
        return 0, None
    room = 1 if first.attempts else model_servers.room_in_window(ledger, job)
    if room > 0 and route.is_trivial:
        return int(min(most, room)), None
    if room > 0 and (episode := model_servers.admit(ledger, first)):
        return 1, episode
    model_servers.note_blocked(ledger, job)
    return 0, None


def _take_place(ledger: Ledger, job: Job, free: dict[str, float]) -> list[Worker]:
    if max(free.values(), default=0) < 1:
        return []
    workers = ledger.worker_index.take(job.spec.id, 1, partial(places_on, free=free))
    if workers and (hello := workers[0].hello) is not None:
        free[hello.node] -= 1
    return workers


def _fill_quarantine(ledger: Ledger) -> None:
    """Give each empty quarantine worker one cohort."""
    usable = (w for w in ledger.quarantined.values() if w.connected and w.exit is None)
    idle = [worker for worker in usable if worker.capacity and not worker.leases]
    waiting = deque(cohort for cohort in ledger.cohorts if cohort.queue and not cohort.job.failed)
    for worker in idle:
        cohort = next((cohort for cohort in waiting if suits(worker.hello, cohort.job)), None)
        if cohort is None:
            continue
        waiting.remove(cohort)
        readiness = _offer(ledger, cohort.job, worker)
        if readiness is Readiness.READY:
            room = min(worker.capacity, places_on(worker, places(ledger, cohort.job)))
            for rollout in list(cohort.queue.values())[: int(room)]:
                ledger.assign(rollout, worker)
        elif readiness is Readiness.FAILED:
            for rollout in list(cohort.queue.values()):
                ledger.unqueue(rollout)
                ledger.enqueue(rollout)
    ledger.cohorts = deque(cohort for cohort in ledger.cohorts if cohort.queue)


def _offer(ledger: Ledger, job: Job, worker: Worker) -> Readiness:
    if job.spec.id not in worker.jobs:
        if lacks_body(job):
            return Readiness.LOADING
        if suits(worker.hello, job):
            worker.jobs[job.spec.id] = Readiness.LOADING
            ledger.send(worker.id, job.spec)
        else:
            worker.jobs[job.spec.id] = Readiness.UNSUITED
    return worker.jobs[job.spec.id]
