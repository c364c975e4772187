"""Rebuilding the ledger from a journal's records."""

from collections.abc import Iterable

from rollpool_broker import records
from rollpool_broker.ledger import Ledger
from rollpool_broker.state import Rollout, Run, Stage, Worker

# A trainer in mid-step cannot greet a restarted broker until its event loop runs again.
_CLIENT_RETURN_S = 300.0


def restore(ledger: Ledger, rows: Iterable[tuple[int, records.Record]]) -> None:
    """`rows` must give runs first, then jobs, then each rollout's parts in order."""
    rollouts: dict[int, Rollout] = {}
    for serial, record in rows:
        ledger.last_serial = max(ledger.last_serial, serial)
        match record:
            case records.RunRecord():
                run = Run(serial, record.name, record.named, record.token, record.client)
                run.bookmarks, run.policy = record.bookmarks, record.policy
                ledger.runs[run.name] = run
                if not record.departed:
                    ledger.clients[run.client] = run
                    ledger.absent[run.client] = ledger.now + _CLIENT_RETURN_S
            case records.JobRecord():
                if record.run in ledger.runs:
                    ledger.add_job(serial, ledger.runs[record.run], record.job)
                else:  # It outlived its run, waiting for a worker to wind up a lease.
                    ledger.erase(serial)
            case records.TaskRecord():
                job = ledger.jobs[record.task.job]
                job.users += 1
                rollout = Rollout(serial, record.task, job, record.owner, record.parked)
                rollouts[serial] = job.run.rollouts[record.task.id] = rollout
                ledger.history.note(rollout, "restored")
                rollout.since = ledger.history.now
            case records.StandingRecord():
                _restore_standing(ledger, rollouts[serial], record)
            case records.ChunkRecord():
                rollouts[serial].log.append(record.chunk)
                rollouts[serial].events = record.end
                ledger.bytes_logged += len(record.chunk)
    for rollout in rollouts.values():
        if rollout.stage is Stage.PARKED and not rollout.parked:
            ledger.enqueue(rollout)
    for job in list(ledger.jobs.values()):
        if ledger.clients.get(job.run.client) is not job.run:
            ledger.close_job(job)


def _restore_standing(ledger: Ledger, rollout: Rollout, record: records.StandingRecord) -> None:
    rollout.attempts, rollout.cancelled = record.attempts, record.cancelled
    rollout.strikes, rollout.losses = record.strikes, record.losses
    if record.done:
        rollout.stage = Stage.DONE
    elif record.lease is not None and record.worker is not None:
        rollout.stage = Stage.LEASED
        worker = ledger.workers.setdefault(record.worker, Worker(record.worker))
        ledger.bind(rollout, record.lease, worker)
        ledger.absent[worker.id] = ledger.now + ledger.liveness_s
