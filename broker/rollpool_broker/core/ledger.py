"""The broker's tables, and every move that a rollout can make between them."""

from collections import deque

from rollpool_broker.core.admission.caches import Cache, Episode
from rollpool_broker.core.admission.scheduler import Scheduler
from rollpool_broker.core.admission.workload import Workload
from rollpool_broker.core.effects import no_effects
from rollpool_broker.core.monitor.history import PoolHistory, story_so_far
from rollpool_broker.core.records import (
    BookmarkRecord,
    ChunkRecord,
    EndRecord,
    job_record,
    run_record,
    standing_record,
    task_record,
)
from rollpool_broker.core.scheduling.rate_limits import RateLimits
from rollpool_broker.core.scheduling.sandbox_node import SandboxNode
from rollpool_broker.core.scheduling.worker_index import WorkerIndex
from rollpool_broker.core.state import (
    DONE,
    LEASED,
    PARKED,
    QUEUED,
    RELEASED,
    Cohort,
    Job,
    Lease,
    Node,
    Rollout,
    Run,
    Stage,
    Worker,
)
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import Event, Interrupted, Outcome, Overrun, encode_chunk
from rollpool_protocol.messages.history import Digest

_MOVES = {
    PARKED: (QUEUED, DONE, RELEASED),
    QUEUED: (LEASED, PARKED, DONE, RELEASED),
    LEASED: (PARKED, DONE, RELEASED),
    DONE: (RELEASED,),
}


class Ledger:
    """All of the broker's state, and the only code that changes a rollout's stage.

    Each change also adds its messages and journal records to `effects`, for the shell to carry out.
    """

    def __init__(self, first_id: int, liveness_s: float, journaled: bool) -> None:
        self.liveness_s = liveness_s
        self.journaled = journaled
        self.now = 0.0
        self.effects = no_effects()

        self.runs: dict[str, Run] = {}
        self.clients: dict[str, Run] = {}
        self.jobs: dict[int, Job] = {}
        self.workers: dict[str, Worker] = {}
        self.nodes: dict[str, Node] = {}
        self.rate_limits: dict[int, RateLimits] = {}
        self.history = PoolHistory()
        self.worker_index = WorkerIndex()
        self.scheduler = Scheduler()
        self.crowded_until: float | None = None  # Until then, workers ask before each turn.
        self.workers_are_busy = False  # They are short of CPU, so more rollouts would not help.
        self.sandbox_nodes: dict[str, SandboxNode] = {}
        self.sandbox_changes = 0  # Rises with whatever may let another sandbox start.
        self.backlog: dict[int, Job] = {}  # Jobs that may have rollouts queued.
        self.cohorts: deque[Cohort] = deque()
        self.quarantined: dict[str, Worker] = {}
        self.missing_peers: dict[str, float] = {}  # When each will be given up.
        self.settled: dict[str, list[int]] = {}  # Ended leases, by the worker that is yet to hear.

        self.last_serial = 0
        self.bytes_logged = 0
        self.finished = 0
        self.workers_lost = 0
        self._last_id = first_id

    def set_time(self, now: float) -> None:
        self.now = self.scheduler.now = now
        self.history.now = now + self.history.epoch

    def new_serial(self) -> int:
        self.last_serial += 1
        return self.last_serial

    def new_id(self) -> int:
        """A number that neither this broker nor an earlier one has used."""
        self._last_id += 1
        return self._last_id

    def send(self, peer: str, message: wire.Message) -> None:
        self.effects.messages[peer].append(message)

    def tell_client(self, run: Run, message: wire.Message) -> None:
        if run.attached:
            self.send(run.client, message)

    def tell_worker(self, worker: Worker, message: wire.Message) -> None:
        if worker.connected:
            self.send(worker.id, message)

    # Rollouts.

    def admit(self, task: wire.WireTask, job: Job) -> None:
        run = job.run
        rollout = run.rollouts[task.id] = Rollout(self.new_serial(), task, job, run.client, True)
        job.references += 1
        self.save_task(rollout)
        self.enqueue(rollout)

    def enqueue(self, rollout: Rollout, cohort: Cohort | None = None) -> None:
        self._move(rollout, QUEUED)
        self.history.queued(rollout)
        job = rollout.job
        queue = job.preparations if rollout.task.rollout_index == wire.PREPARATION else job.queue
        queue = rollout.queue = queue if cohort is None else cohort.queue
        queue[rollout.serial] = rollout
        job.unsorted |= rollout.task.due > 0
        job.stuck_at = -1
        if rollout.attempts or rollout.task.rollout_index == wire.WHOLE_GROUP:  # It needs no model.
            queue.move_to_end(rollout.serial, last=False)
        self.backlog[job.spec.id] = job

    def assign(self, rollout: Rollout, worker: Worker, episode: Episode | None = None) -> None:
        """Lease a rollout to a worker. `episode` has its place in a cache, if one was chosen."""
        job, waited_s = rollout.job, self.history.now - rollout.since
        if job.blocked_at >= self.now - waited_s and job.blocked_at >= job.sandboxes_blocked_at:
            rollout.cache_queue_s += waited_s
        elif job.sandboxes_blocked_at >= self.now - waited_s:
            rollout.sandbox_queue_s += waited_s
        self._move(rollout, LEASED)
        lease = self.bind(rollout, self.new_id(), worker)
        if job.has_sandboxes and worker.hello and rollout.task.rollout_index != wire.WHOLE_GROUP:
            lease.node, lease.needs = self.sandbox_nodes.get(worker.hello.node), rollout.task.needs
            if lease.node is not None:
                lease.node.add(lease.id, rollout.task, self.now)
        rollout.attempts += 1
        self.history.leased(rollout, worker.name)
        self.save_standing(rollout)
        log, events = rollout.log.copy(), rollout.events
        message = wire.Assign(lease.id, rollout.attempts, rollout.task, log, events)
        message.answered = rollout.job.answered
        if episode is not None and episode.cache is not None:
            self.start_episode(lease, 0, episode, episode.cache)
            message.server, message.rank, message.priority = episode.destination()
        self.effects.messages[worker.id].append(message)

    def start_episode(self, lease: Lease, seat: int, episode: Episode, cache: Cache) -> None:
        episode.owner, lease.episodes[seat] = lease, episode
        self.scheduler.start(episode, cache)

    def bind(self, rollout: Rollout, id: int, worker: Worker) -> Lease:
        job = rollout.job
        lease = worker.leases[id] = rollout.lease = Lease(id, rollout, job, worker)
        job.running += rollout.task.rollout_index != wire.PREPARATION
        if job.spec.requires is not None:
            worker.use(job.spec.requires.resources, 1)
        job.references += 1
        return lease

    def note_started(self, lease: Lease) -> None:
        if lease.node is not None:
            lease.node.note_started(lease.id, self.now)
            self.sandbox_changes += 1

    def end_lease(self, lease: Lease) -> None:
        """Forget a lease. The caller updates the worker index, once for all that it ends."""
        job = lease.job
        del lease.worker.leases[lease.id]
        lease.rollout.lease = None
        job.running -= lease.rollout.task.rollout_index != wire.PREPARATION
        if job.spec.requires is not None:
            lease.worker.use(job.spec.requires.resources, -1)
        if lease.node is not None:
            if lease.rollout.cancelled or not lease.worker.connected:  # It may have made nothing.
                lease.node.preparing.pop(lease.id, None)
            self.note_started(lease)
            lease.node.memory_used -= lease.needs.memory_bytes
        if 0 in lease.episodes:
            lease.rollout.context_tokens = lease.episodes[0].tokens
        for episode in lease.episodes.values():
            self.scheduler.release(episode, finished=lease.digest is not None)
            episode.owner = None  # A cycle would keep the rollout's log until the next collection.
        if job.rate_limits is not None:
            job.rate_limits.forget(lease.id)
        self.leave_job(job)

    def finish_if_outcome_known(self, lease: Lease) -> bool:
        """Finish a rollout whose worker has gone, if only its teardown was left."""
        rollout = lease.rollout
        if lease.outcome is None or rollout.stage is not LEASED:
            return False
        self.append(rollout, lease.outcome, rollout.events + 1)
        self.finish(rollout, lease.digest)
        return True

    def resume(
        self,
        rollout: Rollout,
        reason: str | None,
        cohort: Cohort | None = None,
        overrun: Overrun | None = None,
    ) -> None:
        """Decide what follows an attempt that ended without an outcome."""
        if rollout.stage is RELEASED:
            return
        if rollout.cancelled:
            self.conclude(rollout, Outcome("cancelled", "cancelled"))
            return
        if reason is not None:
            self.history.interrupted(rollout, "lost", reason)
            self.note(rollout, Interrupted(reason, overrun=overrun))
        self._move(rollout, PARKED)
        if not rollout.park_requested:
            self.enqueue(rollout, cohort)
        self.save_standing(rollout)

    def unqueue(self, rollout: Rollout) -> None:
        self._move(rollout, PARKED)

    def revoke(self, rollout: Rollout) -> None:
        """Tell the rollout's worker to stop, if the rollout has been cancelled or parked."""
        lease = rollout.lease
        if (
            lease is not None
            and lease.worker.connected
            and (rollout.cancelled or rollout.park_requested)
        ):
            message = wire.Revoke(lease.id, hand_back=not rollout.cancelled)
            self.send(lease.worker.id, message)
            self.effects.urgent.append((lease.worker.id, message))

    def append(self, rollout: Rollout, chunk: bytes, end: int) -> None:
        if self.journaled:
            self.effects.records.append(ChunkRecord(rollout.serial, len(rollout.log), end, chunk))
        rollout.log.append(chunk)
        rollout.events = end
        self.bytes_logged += len(chunk)

    def note(self, rollout: Rollout, event: Event) -> None:
        self.append(rollout, encode_chunk([event]), rollout.events + 1)

    def conclude(self, rollout: Rollout, outcome: Outcome) -> None:
        """End a rollout with an outcome of the broker's own, and not of a worker's."""
        self.note(rollout, outcome)
        self.finish(rollout, Digest(outcome.status, outcome.error.kind if outcome.error else None))

    def finish(self, rollout: Rollout, digest: Digest | None) -> None:
        self._move(rollout, DONE)
        if rollout.task.rollout_index != wire.PREPARATION:
            self.history.finished(rollout, digest)
            self.finished += 1
        self.save_standing(rollout)
        self.deliver(rollout)

    def deliver(self, rollout: Rollout) -> None:
        run = rollout.job.run
        if rollout.wanted and run.attached:
            if rollout.steps is not None:
                self.history.note(rollout, "delivered")
            trace = wire.WireTrace(rollout.task.ticket, rollout.attempts, rollout.log, rollout.span)
            self.effects.messages[run.client].append(trace)

    def release(self, rollout: Rollout) -> None:
        self._move(rollout, RELEASED)
        if rollout.task.rollout_index != wire.PREPARATION:
            self.history.released(rollout)
        del rollout.job.run.rollouts[rollout.task.id]
        self.erase(rollout.serial)
        if rollout.lease is not None:
            rollout.cancelled = True
            self.revoke(rollout)
        self.leave_job(rollout.job)

    def _move(self, rollout: Rollout, stage: Stage) -> None:
        if stage not in _MOVES[rollout.stage]:
            move = f"from {rollout.stage.name} to {stage.name}"
            raise AssertionError(f"a rollout cannot go {move}: {story_so_far(rollout)}")
        if rollout.queue is not None:
            del rollout.queue[rollout.serial]
            rollout.queue = None
        rollout.stage = stage

    # Jobs.

    def add_job(self, serial: int, run: Run, spec: wire.WireJob) -> Job:
        spec.run_name, limits = run.name, None
        if spec.allowance is not None:
            limits = self.rate_limits.setdefault(spec.allowance.id, RateLimits(spec.allowance))
        job = self.jobs[spec.id] = run.jobs[spec.id] = Job(serial, run, spec, limits)
        job.workload = Workload(spec.window)
        return job

    def leave_job(self, job: Job) -> None:
        job.references -= 1
        if not job.open:
            self.close_job(job)

    def close_job(self, job: Job) -> None:
        """Note that no more tasks will come, so that the job ends with its last rollout."""
        job.open = False
        if job.references:
            return
        id = job.spec.id
        del self.jobs[id], job.run.jobs[id]
        self.backlog.pop(id, None)
        self.erase(job.serial)
        if job.rate_limits is not None and all(
            j.rate_limits is not job.rate_limits for j in self.jobs.values()
        ):
            del self.rate_limits[job.rate_limits.allowance.id]
        for worker in self.workers.values():
            if worker.jobs.pop(id, None) is not None:
                self.tell_worker(worker, wire.CloseJob(id))

    def fail_job(self, job: Job, reason: str) -> None:
        job.failed, job.load_error = True, reason
        self.tell_client(job.run, wire.JobFailed(job.spec.id, reason))

    # The journal.

    def save_run(self, run: Run) -> None:
        if self.journaled:
            self.effects.records.append(run_record(run, self.clients))

    def save_bookmark(self, run: Run, key: str) -> None:
        if self.journaled:
            self.effects.records.append(BookmarkRecord(run.serial, key, run.bookmarks.get(key)))

    def save_job(self, job: Job) -> None:
        if self.journaled:
            self.effects.records.append(job_record(job))

    def save_task(self, rollout: Rollout) -> None:
        if self.journaled:
            self.effects.records.append(task_record(rollout))

    def save_standing(self, rollout: Rollout) -> None:
        if self.journaled:
            self.effects.records.append(standing_record(rollout))

    def erase(self, serial: int) -> None:
        if self.journaled:
            self.effects.records.append(EndRecord(serial))
