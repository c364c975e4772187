"""Who answers for a lost worker.

Bystanders go straight back to the queue. Suspects go to quarantine workers, first all together,
then in smaller cohorts for as long as crashes go on. Only a sole suspect is ever convicted.
"""

from rollpool_broker.ledger import Ledger
from rollpool_broker.state import Cohort, Rollout, Stage, Worker
from rollpool_protocol.events import ErrorKind, Failure, Outcome

_COHORTS_PER_SPLIT = 4
# A rollout that has been on this many lost workers is a suspect even without evidence.
_UNEXPLAINED_LOSSES = 10
# Strikes beyond the limit after which suspects that could not be told apart all fail.
_SPLITS = 12
_LOAD_CRASHES = 3


def settle(ledger: Ledger, worker: Worker, reason: str) -> None:
    leases, exit = list(worker.leases.values()), worker.exit
    marked = set(exit.suspects) if exit else set()
    overdue = exit is not None and exit.overdue
    for id in sorted(marked):
        if job := ledger.jobs.get(id):
            job.crashes += 1
            if overdue or job.crashes >= _LOAD_CRASHES:
                ledger.fail_job(job, f"{reason} while starting the taskset")

    suspects: list[Rollout] = []
    for lease in reversed(leases):  # Each goes to the front of its queue, so this keeps the order.
        rollout = lease.rollout
        ledger.end_lease(lease)
        rollout.losses += 1
        if marked:
            suspected = lease.id in marked
        else:
            suspected = bool(exit and exit.own_fault) or rollout.losses >= _UNEXPLAINED_LOSSES
        if suspected and rollout.stage is Stage.LEASED and not rollout.cancelled:
            suspects.append(rollout)
        else:
            ledger.resume(rollout, reason)

    alone = len(marked or leases) == 1
    cohorts: dict[tuple[int, int], Cohort] = {}
    for place, rollout in enumerate(suspects):
        rollout.strikes += 1
        limit = rollout.job.spec.crash_attempts
        if overdue:
            _convict(ledger, rollout, "timeout", f"{reason}, past this rollout's deadline")
        elif rollout.strikes >= (limit if alone else limit + _SPLITS):
            message = f"{reason} while running this rollout ({rollout.strikes} attempts)"
            _convict(ledger, rollout, "crash", message)
        else:
            key = rollout.job.spec.id, place % _COHORTS_PER_SPLIT if rollout.strikes > 1 else 0
            ledger.resume(rollout, reason, cohorts.setdefault(key, Cohort(rollout.job)))
    ledger.cohorts.extend(cohorts.values())


def _convict(ledger: Ledger, rollout: Rollout, kind: ErrorKind, message: str) -> None:
    ledger.conclude(rollout, Outcome("error", "error", Failure(kind, message)))
