"""The broker's handling of its clients: their runs, jobs, tasks and cancellations."""

import math

from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.peers import policies
from rollpool_broker.core.state import Job, Lease, Rollout, Run, Stage
from rollpool_protocol.errors import ProtocolError
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import Outcome


def on_hello(ledger: Ledger, peer: str, hello: wire.ClientHello) -> None:
    """Attach a client to its run, and release whatever the client no longer holds."""
    run = ledger.runs.get(hello.run)
    if ledger.clients.get(peer, run) is not run:
        raise ProtocolError("a client cannot change its run")
    if run is None:
        run = Run(ledger.new_serial(), hello.run, hello.named, ledger.new_id(), peer)
        ledger.runs[run.name] = run
    elif run.client != peer:
        taken_over = f"another client has taken over the run {run.name!r}"
        if hello.token is not None or not run.named:
            raise ProtocolError(taken_over)
        if ledger.clients.get(run.client) is run:
            del ledger.clients[run.client]
            ledger.missing_peers.pop(run.client, None)
            ledger.effects.refusals.append((run.client, taken_over))
        policies.on_client_gone(ledger, run)
    run.client, run.attached = peer, True
    ledger.clients[peer] = run
    ledger.missing_peers.pop(peer, None)
    ledger.save_run(run)

    tickets, jobs = set(hello.tickets), set(hello.jobs)
    for rollout in list(run.rollouts.values()):
        rollout.wanted = False
        if rollout.owner == peer and rollout.task.ticket not in tickets:
            ledger.release(rollout)  # The message that said so was lost.
    for job in list(run.jobs.values()):
        if job.spec.id not in jobs:
            ledger.close_job(job)
    inherited = [id for id, rollout in run.rollouts.items() if rollout.owner != peer]
    ledger.send(peer, wire.ClientWelcome(run.token, dict(run.bookmarks), inherited, run.policy))


def on_message(ledger: Ledger, run: Run, message: wire.Message) -> None:
    match message:
        case wire.Release():
            for id in message.ids:
                if (rollout := run.rollouts.get(id)) is not None:
                    ledger.release(rollout)
        case wire.Cancel():
            rollout = run.rollouts.get(message.id)
            if rollout and rollout.owner == run.client and rollout.task.ticket == message.ticket:
                _cancel(ledger, rollout)
        case wire.Park():
            if rollout := run.rollouts.get(message.id):
                _park(ledger, rollout)
        case wire.WireJob():
            _open_job(ledger, run, message)
        case wire.CloseJob():
            if job := run.jobs.get(message.job):
                ledger.close_job(job)
        case wire.Bookmark():
            if message.value is None:
                run.bookmarks.pop(message.key, None)
            else:
                run.bookmarks[message.key] = message.value
            ledger.save_bookmark(run, message.key)
        case wire.RunFolder():
            ledger.history.folder = message.path
        case wire.FolderPart():
            if worker := ledger.workers.get(message.wanted.worker):
                ledger.tell_worker(worker, message)
        case wire.Policy():
            policies.on_policy(ledger, run, message)
        case wire.Goodbye():
            ledger.send(run.client, message)
            lose(ledger, run)
        case _:
            raise ProtocolError(f"a client cannot send {type(message).__name__}")


def ask_for_folder(ledger: Ledger, lease: Lease, wanted: wire.FolderWanted) -> None:
    """Only the client has a task's files. Without one, the rollout waits to be submitted again."""
    run, wanted.worker = lease.job.run, lease.worker.id
    if run.attached:
        ledger.send(run.client, wanted)
    elif run.client not in ledger.clients and lease.rollout.stage is Stage.LEASED:
        _park(ledger, lease.rollout)


def lose(ledger: Ledger, run: Run) -> None:
    """End the run of a client that has gone. A named run with work in it waits for another."""
    del ledger.clients[run.client]
    ledger.missing_peers.pop(run.client, None)
    run.attached = False
    for job in list(run.jobs.values()):
        ledger.close_job(job)
    if run.named and (run.rollouts or run.bookmarks):
        policies.on_client_gone(ledger, run)
        ledger.save_run(run)
        return
    for rollout in list(run.rollouts.values()):
        ledger.release(rollout)
    policies.on_run_ended(ledger, run)
    del ledger.runs[run.name]
    ledger.erase(run.serial)


def _open_job(ledger: Ledger, run: Run, spec: wire.WireJob) -> None:
    rate = spec.allowance.requests_per_s if spec.allowance else None
    if not all(0 < number < math.inf for number in (spec.priority, 1 if rate is None else rate)):
        raise ProtocolError("a priority and a request rate must be positive")
    if spec.window is not None and spec.window < 1:
        raise ProtocolError("a window must be positive")
    if spec.requires is not None and min(spec.requires.resources.values(), default=1) < 1:
        raise ProtocolError("a required resource must be positive")
    job = ledger.jobs.get(spec.id)
    if job is None:
        job = ledger.add_job(ledger.new_serial(), run, spec)
        ledger.save_job(job)
    elif job.run.name != run.name:
        raise ProtocolError(f"job {spec.id} belongs to another run")
    elif job.run is not run:
        # The run was given up and is back, while workers are still winding up its old leases.
        job.run = run
        run.jobs[spec.id] = job
    job.open = True
    if spec.window and spec.window < job.workload.window < math.inf:
        ledger.tell_client(run, wire.Window(spec.id, int(job.workload.window)))
    if spec.confidential and not job.spec.body:  # The journal did not keep it.
        job.spec.body, job.offered_at = spec.body, -1
    if job.rate_limits is not None and spec.allowance is not None:
        job.rate_limits.spent = max(job.rate_limits.spent, spec.allowance.spent)
    if job.failed and job.load_error is not None:
        ledger.fail_job(job, job.load_error)


def on_task(ledger: Ledger, run: Run, task: wire.WireTask) -> None:
    job = run.jobs.get(task.job)
    if job is None or not job.open:
        raise ProtocolError(f"task {task.id!r} names a job that is not open")
    if task.id in run.rollouts:
        _resubmit(ledger, run.rollouts[task.id], task, job)
    else:
        ledger.admit(task, job)


def _resubmit(ledger: Ledger, rollout: Rollout, task: wire.WireTask, job: Job) -> None:
    run = job.run
    if rollout.task.row != task.row or _was_played_otherwise(rollout, job):
        ledger.send(run.client, wire.Rejected(task.ticket, wire.id_in_use(task.id)))
        return
    if rollout.job is not job:
        # A new client's job stands for its code as it is now.
        if rollout.stage is Stage.QUEUED:
            ledger.unqueue(rollout)
        job.references += 1
        earlier, rollout.job = rollout.job, job
        ledger.leave_job(earlier)
    task.history_lost |= rollout.task.history_lost  # A later client cannot know.
    rollout.wanted = True
    # Every reconnection sends every task again, which is no reason to write them all again.
    if rollout.park_requested or rollout.owner != run.client or rollout.task != task:
        rollout.task, rollout.owner, rollout.park_requested = task, run.client, False
        ledger.save_task(rollout)
    if rollout.stage is Stage.PARKED:
        ledger.enqueue(rollout)
    elif rollout.stage is Stage.DONE:
        ledger.deliver(rollout)


def _was_played_otherwise(rollout: Rollout, job: Job) -> bool:
    """Whether another taskset or agent began the rollout, whose replies would be mislabelled."""
    before = rollout.job.spec.identity
    return rollout.attempts > 0 and before not in (b"", job.spec.identity)


def _cancel(ledger: Ledger, rollout: Rollout) -> None:
    if rollout.cancelled or rollout.stage is Stage.DONE:
        return
    rollout.cancelled = True
    if rollout.stage is Stage.LEASED:
        ledger.save_standing(rollout)
        ledger.revoke(rollout)
    else:
        ledger.conclude(rollout, Outcome("cancelled", "cancelled"))


def _park(ledger: Ledger, rollout: Rollout) -> None:
    rollout.park_requested, rollout.wanted = True, False
    ledger.history.note(rollout, "parked")
    ledger.save_task(rollout)
    if rollout.stage is Stage.QUEUED:
        ledger.unqueue(rollout)
    ledger.revoke(rollout)
