"""The broker's handling of its workers: their leases, progress, jobs and loss."""

from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.peers import blame, clients, policies
from rollpool_broker.core.scheduling import model_servers
from rollpool_broker.core.scheduling.ordering import note_length
from rollpool_broker.core.scheduling.sandbox_node import SandboxNode
from rollpool_broker.core.state import LEASED, RELEASED, Job, Readiness, Worker
from rollpool_protocol.errors import ProtocolError
from rollpool_protocol.messages import wire

# How long a new job waits for slower workers, so that the first to load it does not get it all.
_EVEN_START_S = 0.5
_MAX_NOTICES = 50
_CONFIRM, _FINISHED = wire.Phase.CONFIRM, wire.Phase.FINISHED


def on_hello(ledger: Ledger, peer: str, hello: wire.WorkerHello) -> None:
    """Register a new or returning worker, and agree with it on the leases that it holds."""
    worker = ledger.workers.setdefault(peer, Worker(peer))
    if worker.hello is None:
        worker.name = f"{hello.host}:{hello.pid}"
        ledger.history.mark("worker_joined", worker.name)
    worker.hello, worker.capacity, worker.connected = hello, hello.capacity, True
    if worker.exit is None:
        ledger.missing_peers.pop(peer, None)
    if hello.quarantine:
        ledger.quarantined[peer] = worker
    else:
        ledger.quarantined.pop(peer, None)
    ledger.worker_index.generation += 1
    ledger.worker_index.touch(worker)

    claimed = set(hello.leases)
    for lease in list(worker.leases.values()):
        if lease.id not in claimed:  # The assignment never arrived.
            ledger.end_lease(lease)
            lease.rollout.attempts -= 1
            ledger.history.interrupted(lease.rollout, "returned", "it never reached the worker")
            ledger.resume(lease.rollout, None)
    held = {id: lease.rollout.events for id, lease in worker.leases.items()}
    worker.servers.clear()  # It reports them all again.
    crowded = ledger.crowded_until is not None
    ledger.send(peer, wire.WorkerWelcome(held, policies.in_force(ledger), crowded))
    for lease in worker.leases.values():
        lease.rollout.worker = worker.name  # A journal does not keep it.
        ledger.revoke(lease.rollout)
        ledger.note_started(lease)  # It may have said so in vain.
        if lease.job.rate_limits is not None:
            lease.job.rate_limits.interrupt(lease.id)

    # The worker says again which of its jobs are ready.
    worker.jobs = {id: Readiness.LOADING for id in hello.jobs if id in ledger.jobs}
    for id in hello.jobs:
        if id not in ledger.jobs:
            ledger.send(peer, wire.CloseJob(id))


def on_messages(ledger: Ledger, worker: Worker, messages: list[wire.Message]) -> None:
    settled: list[int] = []
    for message in messages:
        if type(message) is wire.Progress:
            _progress(ledger, worker, message)
            if message.phase >= _FINISHED:
                settled.append(message.lease)
            continue
        match message:
            case wire.Contexts():
                for context in message.contexts:
                    if lease := worker.leases.get(context.lease):
                        model_servers.on_context(ledger, lease, context)
            case wire.Grant():
                worker.capacity = message.capacity
                ledger.worker_index.touch(worker)
            case wire.AskPermit() | wire.Spent():
                _on_permit_message(ledger, worker, message)
            case wire.JobReady() | wire.JobFailed():
                if message.job in worker.jobs:
                    _loaded(ledger, worker, ledger.jobs[message.job], message)
            case wire.Notice():
                if job := ledger.jobs.get(message.job):
                    _notify(ledger, job, message.text, worker.name, message.logged)
            case wire.Started():
                if lease := worker.leases.get(message.lease):
                    ledger.note_started(lease)
            case wire.FolderWanted():
                if lease := worker.leases.get(message.lease):
                    clients.ask_for_folder(ledger, lease, message)
            case wire.InForce():
                policies.on_answer(ledger, worker, message)
            case wire.ServerReport():
                model_servers.on_report(ledger, worker, message)
            case wire.ServerFacts():
                model_servers.on_facts(ledger, message)
                if message.uptime_s is not None:
                    policies.on_uptime(ledger, message.url, message.uptime_s)
            case wire.ServerLost():
                policies.on_server_lost(ledger, message)
            case wire.Stages():
                worker.stages = message.stages
            case wire.Goodbye():
                ledger.history.mark("worker_left", worker.name)
                ledger.send(worker.id, message)
                remove(ledger, worker)
                for lease in list(worker.leases.values()):
                    ledger.end_lease(lease)
                    if not ledger.finish_if_outcome_known(lease):
                        ledger.resume(lease.rollout, "its worker left the pool")
                return
            case _:
                raise ProtocolError(f"a worker cannot send {type(message).__name__}")
    if settled:
        ledger.worker_index.touch(worker)
        ledger.settled.setdefault(worker.id, []).extend(settled)


def tell_settled(ledger: Ledger, everyone: bool) -> None:
    """Tell workers which ended attempts they may forget.

    That only frees memory, so between ticks the message waits to share a frame with another.
    """
    for peer in list(ledger.settled if everyone else ledger.effects.messages):
        if leases := ledger.settled.pop(peer, None):
            ledger.send(peer, wire.Settled(leases))


def remove(ledger: Ledger, worker: Worker) -> None:
    del ledger.workers[worker.id]
    ledger.quarantined.pop(worker.id, None)
    ledger.settled.pop(worker.id, None)
    ledger.missing_peers.pop(worker.id, None)
    worker.connected = False
    ledger.worker_index.touch(worker)
    policies.on_worker_gone(ledger, worker)


def lose(ledger: Ledger, worker: Worker) -> None:
    """Give up a worker that has died or stayed silent. Its leases are void from here on."""
    remove(ledger, worker)
    ledger.workers_lost += 1
    hello = worker.hello
    name = f"worker {hello.pid} on {hello.host}" if hello else f"worker {worker.id}"
    reason = f"{name} {worker.exit.reason if worker.exit else 'stopped answering'}"
    warning = f"{reason}, holding {len(worker.leases)} rollouts"
    ledger.effects.warnings.append((worker.name, warning))
    ledger.history.mark("worker_lost", worker.name, reason)
    for run, job in {lease.job.run: lease.job for lease in worker.leases.values()}.items():
        ledger.tell_client(run, wire.Notice(job.spec.id, warning, worker.name, logged=True))
    if hello is not None and hello.node in ledger.nodes:
        ledger.nodes[hello.node].restarts += 1
    if hello is not None and worker.exit is None and hello.node in ledger.nodes:
        ledger.send(hello.node, wire.GivenUp(worker.id))
    for id in worker.exit.suspects if worker.exit and worker.exit.own_fault else ():
        if (lease := worker.leases.get(id)) and lease.outcome is not None:
            _notify(ledger, lease.job, f"a teardown was cut short: {reason}")
    blame.assign_blame(ledger, worker, reason)


def fail_if_hopeless(ledger: Ledger, job: Job) -> None:
    """Fail a job that every worker has tried and none could start."""
    if job.load_error is None or job.failed:
        return
    tries = [w.jobs.get(job.spec.id) for w in ledger.workers.values() if not w.quarantine]
    tries = [readiness for readiness in tries if readiness is not Readiness.UNSUITED]
    if tries and all(readiness is Readiness.FAILED for readiness in tries):
        ledger.fail_job(job, job.load_error)


def _progress(ledger: Ledger, worker: Worker, progress: wire.Progress) -> None:
    lease = worker.leases.get(progress.lease)
    if lease is None:
        return  # A superseded attempt.
    rollout, phase = lease.rollout, progress.phase
    if rollout.stage is not RELEASED:
        most = progress.start + len(progress.chunk)  # An event takes at least a byte.
        if not rollout.events == progress.start <= progress.end <= most:
            raise ProtocolError(f"events of {rollout.task.id!r} are out of sequence")
        if progress.end > progress.start:
            ledger.append(rollout, progress.chunk, progress.end)
        lease.outcome, lease.digest = progress.outcome, progress.digest
        if phase is _CONFIRM:
            ledger.send(worker.id, wire.Stored(lease.id, progress.end))
    if phase >= _FINISHED:
        ledger.end_lease(lease)
        if phase is _FINISHED and rollout.stage is LEASED:
            rollout.job.answered |= progress.digest.answered if progress.digest else 0
            ledger.finish(rollout, progress.digest)
            is_played = rollout.task.due and rollout.task.rollout_index >= 0
            if is_played and progress.digest and progress.digest.status == "ok":
                note_length(rollout, progress.digest.tokens)
        else:
            ledger.history.interrupted(rollout, "returned", progress.reason)
            ledger.resume(rollout, None)


def _on_permit_message(
    ledger: Ledger, worker: Worker, message: wire.AskPermit | wire.Spent
) -> None:
    lease = worker.leases.get(message.lease)
    if lease is None:
        return
    if (limits := lease.job.rate_limits) is None:
        # A journal restores a lease under its rollout's latest job, which may have no limits.
        if isinstance(message, wire.AskPermit):
            ledger.send(worker.id, wire.Permit(lease.id, True))
    elif isinstance(message, wire.AskPermit):
        limits.ask(lease.id, worker.id)
    else:
        limits.spend(lease.id, message.tokens, message.permits)


def _loaded(
    ledger: Ledger, worker: Worker, job: Job, report: wire.JobReady | wire.JobFailed
) -> None:
    if isinstance(report, wire.JobReady):
        worker.jobs[job.spec.id] = Readiness.READY
        job.crashes = 0
        if report.has_turns:
            job.workload.expect_turns()
        if report.sandboxes is not None and worker.hello is not None:
            node = SandboxNode(report.sandboxes, worker.hello)
            ledger.sandbox_nodes.setdefault(worker.hello.node, node)
            job.has_sandboxes, job.stuck_at = True, -1
        if job.dispatch_from is None:
            job.dispatch_from = ledger.now + _EVEN_START_S
    else:
        worker.jobs[job.spec.id] = Readiness.FAILED
        job.load_error = report.reason
        fail_if_hopeless(ledger, job)
    tries = [other.jobs.get(job.spec.id) for other in ledger.workers.values()]
    if job.dispatch_from is not None and Readiness.LOADING not in tries:
        job.dispatch_from = ledger.now
    if job.load_error is not None and Readiness.READY in tries:
        _notify(ledger, job, f"some workers are left out of this run: {job.load_error}")


def _notify(ledger: Ledger, job: Job, text: str, worker: str = "", logged: bool = False) -> None:
    if text not in job.notices and len(job.notices) < _MAX_NOTICES:
        job.notices.add(text)
        ledger.tell_client(job.run, wire.Notice(job.spec.id, text, worker, logged))
