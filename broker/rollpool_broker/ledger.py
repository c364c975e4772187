"""The broker's tables, and every move that a rollout can make between them."""

from collections import deque

from msgspec.structs import replace

from rollpool_broker import records
from rollpool_broker.effects import Effect, Erase, Send, Write
from rollpool_broker.history import History
from rollpool_broker.meter import Meter
from rollpool_broker.placement import Placement
from rollpool_broker.roster import Roster
from rollpool_broker.state import Cohort, Job, Lease, Node, Queue, Rollout, Run, Stage, Worker
from rollpool_protocol import wire
from rollpool_protocol.events import Event, Interrupted, Outcome, Overrun, encode_chunk
from rollpool_protocol.history import Digest

_MOVES = {
    Stage.PARKED: (Stage.QUEUED, Stage.DONE, Stage.GONE),
    Stage.QUEUED: (Stage.LEASED, Stage.PARKED, Stage.DONE, Stage.GONE),
    Stage.LEASED: (Stage.PARKED, Stage.DONE, Stage.GONE),
    Stage.DONE: (Stage.GONE,),
}


class Ledger:
    def __init__(self, first_id: int, liveness_s: float, journaled: bool) -> None:
        self.liveness_s = liveness_s
        self.journaled = journaled
        self.now = 0.0
        self.effects: list[Effect] = []

        self.runs: dict[str, Run] = {}
        self.clients: dict[str, Run] = {}
        self.jobs: dict[int, Job] = {}
        self.workers: dict[str, Worker] = {}
        self.nodes: dict[str, Node] = {}
        self.meters: dict[int, Meter] = {}
        self.history = History()
        self.roster = Roster()
        self.placement = Placement()
        self.backlog: dict[int, Job] = {}  # Jobs that may have rollouts queued.
        self.cohorts: deque[Cohort] = deque()
        self.quarantined: dict[str, Worker] = {}
        self.absent: dict[str, float] = {}  # When each missing peer will be given up.

        self.last_serial = 0
        self.bytes_logged = 0
        self.finished = 0
        self.workers_lost = 0
        self._last_id = first_id

    def new_serial(self) -> int:
        self.last_serial += 1
        return self.last_serial

    def new_id(self) -> int:
        """A number that no earlier broker has used either."""
        self._last_id += 1
        return self._last_id

    def send(self, peer: str, message: wire.Message, urgent: bool = False) -> None:
        self.effects.append(Send(peer, message, urgent))

    def tell_client(self, run: Run, message: wire.Message) -> None:
        if run.attached:
            self.send(run.client, message)

    def tell_worker(self, worker: Worker, message: wire.Message, urgent: bool = False) -> None:
        if worker.connected:
            self.send(worker.id, message, urgent)

    # Rollouts.

    def enqueue(self, rollout: Rollout, cohort: Cohort | None = None) -> None:
        self._move(rollout, Stage.QUEUED)
        self.history.queued(rollout)
        job = rollout.job
        queue: Queue = job.queue if cohort is None else cohort.queue
        queue[rollout.serial] = rollout
        rollout.queue = queue
        if rollout.attempts:
            queue.move_to_end(rollout.serial, last=False)
        self.backlog[job.spec.id] = job

    def assign(self, rollout: Rollout, worker: Worker) -> None:
        self._move(rollout, Stage.LEASED)
        lease = self.new_id()
        self.bind(rollout, lease, worker)
        rollout.attempts += 1
        self.history.leased(rollout, worker.name)
        self.save_standing(rollout)
        message = wire.Assign(lease, rollout.attempts, rollout.task, rollout.log[:], rollout.events)
        message.server = self.placement.place(worker.leases[lease])
        self.send(worker.id, message)

    def bind(self, rollout: Rollout, lease: int, worker: Worker) -> None:
        job = rollout.job
        worker.leases[lease] = rollout.lease = Lease(lease, rollout, job, worker)
        job.running += 1
        if job.spec.requires is not None:
            worker.use(job.spec.requires.resources, 1)
        job.users += 1
        self.roster.touch(worker)

    def end_lease(self, lease: Lease) -> None:
        job = lease.job
        del lease.worker.leases[lease.id]
        lease.rollout.lease = None
        job.running -= 1
        if job.spec.requires is not None:
            lease.worker.use(job.spec.requires.resources, -1)
        if lease.server:
            self.placement.lift(lease)
        if job.meter is not None:
            job.meter.forget(lease.id)
        self.roster.touch(lease.worker)
        self.leave_job(job)

    def salvage(self, lease: Lease) -> bool:
        """Finish a rollout whose worker has gone, if only its teardown was left."""
        rollout = lease.rollout
        if lease.outcome is None or rollout.stage is not Stage.LEASED:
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
        if rollout.stage is Stage.GONE:
            return
        if rollout.cancelled:
            self.conclude(rollout, Outcome("cancelled", "cancelled"))
            return
        if reason is not None:
            self.history.interrupted(rollout, "lost", reason)
            self.note(rollout, Interrupted(reason, overrun=overrun))
        self._move(rollout, Stage.PARKED)
        if not rollout.parked:
            self.enqueue(rollout, cohort)
        self.save_standing(rollout)

    def unqueue(self, rollout: Rollout) -> None:
        self._move(rollout, Stage.PARKED)

    def revoke(self, rollout: Rollout) -> None:
        """Tell its worker to stop, if there is any reason to."""
        if (lease := rollout.lease) and (rollout.cancelled or rollout.parked):
            message = wire.Revoke(lease.id, hand_back=not rollout.cancelled)
            self.tell_worker(lease.worker, message, urgent=True)

    def append(self, rollout: Rollout, chunk: bytes, end: int) -> None:
        if self.journaled:
            part = records.FIRST_CHUNK + len(rollout.log)
            self.effects.append(Write(rollout.serial, part, records.ChunkRecord(end, chunk)))
        rollout.log.append(chunk)
        rollout.events = end
        self.bytes_logged += len(chunk)

    def note(self, rollout: Rollout, event: Event) -> None:
        self.append(rollout, encode_chunk([event]), rollout.events + 1)

    def conclude(self, rollout: Rollout, outcome: Outcome) -> None:
        self.note(rollout, outcome)
        self.finish(rollout, Digest(outcome.status, outcome.error.kind if outcome.error else None))

    def finish(self, rollout: Rollout, digest: Digest | None) -> None:
        self._move(rollout, Stage.DONE)
        self.history.finished(rollout, digest)
        self.finished += 1
        self.save_standing(rollout)
        self.deliver(rollout)

    def deliver(self, rollout: Rollout) -> None:
        if rollout.wanted:
            trace = wire.WireTrace(rollout.task.ticket, rollout.attempts, rollout.log, rollout.span)
            if rollout.steps and rollout.job.run.attached:
                self.history.note(rollout, "delivered")
            self.tell_client(rollout.job.run, trace)

    def release(self, rollout: Rollout) -> None:
        self._move(rollout, Stage.GONE)
        self.history.released(rollout)
        del rollout.job.run.rollouts[rollout.task.id]
        self.erase(rollout.serial)
        if rollout.lease is not None:
            rollout.cancelled = True
            self.revoke(rollout)
        self.leave_job(rollout.job)

    def _move(self, rollout: Rollout, stage: Stage) -> None:
        if stage not in _MOVES[rollout.stage]:
            raise AssertionError(f"{rollout.task.id} cannot go from {rollout.stage} to {stage}")
        if rollout.queue is not None:
            del rollout.queue[rollout.serial]
            rollout.queue = None
        rollout.stage = stage

    # Jobs.

    def add_job(self, serial: int, run: Run, spec: wire.WireJob) -> Job:
        spec.run_name, meter = run.name, None
        if spec.allowance is not None:
            meter = self.meters.setdefault(spec.allowance.id, Meter(spec.allowance))
        job = self.jobs[spec.id] = run.jobs[spec.id] = Job(serial, run, spec, meter)
        return job

    def leave_job(self, job: Job) -> None:
        job.users -= 1
        if not job.open:
            self.close_job(job)

    def close_job(self, job: Job) -> None:
        """No more tasks will come, so the job ends with its last rollout."""
        job.open = False
        if job.users:
            return
        id = job.spec.id
        del self.jobs[id], job.run.jobs[id]
        self.backlog.pop(id, None)
        self.erase(job.serial)
        if job.meter is not None and all(j.meter is not job.meter for j in self.jobs.values()):
            del self.meters[job.meter.allowance.id]
        for worker in self.workers.values():
            if worker.jobs.pop(id, None) is not None:
                self.tell_worker(worker, wire.CloseJob(id))

    def fail_job(self, job: Job, reason: str) -> None:
        job.failed, job.complaint = True, reason
        self.tell_client(job.run, wire.JobFailed(job.spec.id, reason))

    # The journal.

    def save_run(self, run: Run) -> None:
        if self.journaled:
            departed = self.clients.get(run.client) is not run
            record = records.RunRecord(
                run.name,
                run.named,
                run.token,
                run.client,
                dict(run.bookmarks),
                departed,
                run.policy and run.policy.for_the_journal(),
            )
            self.effects.append(Write(run.serial, records.HEAD, record))

    def save_job(self, job: Job) -> None:
        if self.journaled:
            spec = replace(job.spec, body=b"") if job.spec.confidential else job.spec
            record = records.JobRecord(job.run.name, spec)
            self.effects.append(Write(job.serial, records.HEAD, record))

    def save_task(self, rollout: Rollout) -> None:
        if self.journaled:
            run = rollout.job.run
            record = records.TaskRecord(run.name, rollout.owner, rollout.task, rollout.parked)
            self.effects.append(Write(rollout.serial, records.HEAD, record))

    def save_standing(self, rollout: Rollout) -> None:
        if self.journaled:
            lease = rollout.lease
            record = records.StandingRecord(
                rollout.attempts,
                rollout.strikes,
                rollout.losses,
                rollout.cancelled,
                rollout.stage is Stage.DONE,
                lease.id if lease else None,
                lease.worker.id if lease else None,
            )
            self.effects.append(Write(rollout.serial, records.STANDING, record))

    def erase(self, serial: int) -> None:
        if self.journaled:
            self.effects.append(Erase(serial))
