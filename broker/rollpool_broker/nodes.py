"""What the broker and the supervisors tell each other."""

from rollpool_broker import workers
from rollpool_broker.ledger import Ledger
from rollpool_protocol import wire
from rollpool_protocol.errors import ProtocolError

# A dead worker's last frames may still be on their way, and they save model calls.
_LAST_FRAMES_S = 0.1


def on_message(ledger: Ledger, message: wire.Message) -> None:
    match message:
        case wire.NodeReport():
            for vitals in message.workers:
                if worker := ledger.workers.get(vitals.worker):
                    worker.vitals = vitals
        case wire.WorkerExited():
            if (worker := ledger.workers.get(message.worker)) and worker.exit is None:
                worker.exit = message
                if worker.connected:
                    ledger.roster.touch(worker)
                    ledger.absent[worker.id] = ledger.now + _LAST_FRAMES_S
                else:
                    workers.lose(ledger, worker)
        case _:
            raise ProtocolError(f"a supervisor cannot send {type(message).__name__}")


def publish_demand(ledger: Ledger) -> None:
    """Tell each node what waits, if that has changed. Quarantines are dealt out in turn."""
    queued = sum(len(job.queue) for job in ledger.backlog.values() if not job.failed)
    cohorts = sum(not cohort.job.failed for cohort in ledger.cohorts)
    busy = [w.hello.node for w in ledger.quarantined.values() if w.hello and w.leases]
    each, extra = divmod(cohorts, len(ledger.nodes) or 1)
    for place, node in enumerate(ledger.nodes.values()):
        demand = wire.Demand(queued, busy.count(node.id) + each + (place < extra))
        if demand != node.demand:
            node.demand = demand
            ledger.send(node.id, demand)
