"""Choosing the next rollout that needs a sandbox, and the nodes that may take it.

A node is given only what it can start, so the rest stays in the queue for any node that comes
free. One rollout of a task goes ahead to prepare it, and its siblings follow to the same node.
"""

from collections import Counter
from itertools import islice
from operator import attrgetter

from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.scheduling.node_matching import places, places_on, suits
from rollpool_broker.core.scheduling.sandbox_node import SandboxNode
from rollpool_broker.core.state import READY, Job, Readiness, Rollout, Worker
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import Outcome

Choice = tuple[Rollout, list[SandboxNode]]
_LOOKAHEAD = 1024
_SLOW_START_S = 5.0  # A start that takes longer is waiting for the node's CPUs.


def node_of(ledger: Ledger, worker: Worker) -> SandboxNode | None:
    return ledger.sandbox_nodes.get(worker.hello.node) if worker.hello else None


def choose(ledger: Ledger, job: Job) -> Choice | None:
    job.awaited_node = None
    if not (job.queue and (able := _able(ledger, job))):
        return None
    ahead = list(islice(job.queue.values(), _LOOKAHEAD))
    if ahead[0].task.rollout_index == wire.WHOLE_GROUP:
        return ahead[0], able
    nodes = [node for node in able if node.can_start]
    job.lacks_nodes = not nodes and all(
        ledger.now - min(node.starting.values()) > _SLOW_START_S for node in able
    )
    choice = _first_that_can_start(ledger, job, ahead, nodes) if nodes else None
    if choice is None:
        job.sandboxes_blocked_at = ledger.now
    return choice


def choose_preparation(ledger: Ledger, job: Job) -> Choice | None:
    """A node that has had the task gets its step, since that node may have evicted it."""
    if not job.preparations:
        return None
    awaited, suited = {job.awaited_node for job in _waiting(ledger)}, _suited(ledger, job)
    nodes = [node for node in _able(ledger, job) if node.can_start and node not in awaited]
    for step in list(islice(job.preparations.values(), _LOOKAHEAD)):
        key, memory = step.task.needs.key, step.task.needs.memory_bytes
        if any(node.is_preparing(key) for node in suited):
            skip(ledger, step)
            continue
        best = [node for node in suited if key in node.prepared] or nodes
        fit = [n for n in best if n in nodes and n.can_prepare(key) and memory <= n.memory_free]
        if fit:
            return step, fit
    return None


def skip(ledger: Ledger, step: Rollout) -> None:
    ledger.conclude(step, Outcome("ok", "completed"))


def forget_lost_nodes(ledger: Ledger) -> None:
    present = {worker.hello.node for worker in ledger.workers.values() if worker.hello}
    for id in ledger.sandbox_nodes.keys() - ledger.nodes.keys() - present:
        del ledger.sandbox_nodes[id]


def _able(ledger: Ledger, job: Job) -> list[SandboxNode]:
    """The nodes with a worker that could take one of the job's rollouts now."""
    free = places(ledger, job)
    able = (
        node_of(ledger, worker)
        for worker in ledger.workers.values()
        if worker.jobs.get(job.spec.id) is READY and _has_room(worker) and places_on(worker, free)
    )
    return list(dict.fromkeys(filter(None, able)))


def _has_room(worker: Worker) -> bool:
    is_usable = worker.connected and worker.exit is None and not worker.quarantine
    return is_usable and len(worker.leases) < worker.capacity


def _suited(ledger: Ledger, job: Job) -> list[SandboxNode]:
    """The nodes that are worth waiting for."""
    tries = {(node_of(ledger, w), w.jobs.get(job.spec.id)) for w in ledger.workers.values()}
    return [
        node
        for node in ledger.sandbox_nodes.values()
        if suits(node.hello, job)
        and ((node, READY) in tries or (node, Readiness.FAILED) not in tries)
    ]


def _waiting(ledger: Ledger) -> list[Job]:
    return [job for job in ledger.backlog.values() if job.queue and not job.failed]


def _turn(job: Job) -> tuple[float, float]:
    return job.share, next(iter(job.queue.values())).since


def _first_that_can_start(
    ledger: Ledger, job: Job, ahead: list[Rollout], nodes: list[SandboxNode]
) -> Choice | None:
    suited, passed, taken_over = _suited(ledger, job), set[bytes](), None
    # Small sandboxes may not take the memory that a large one waits for, or it would never start.
    awaited = {other.awaited_node for other in _waiting(ledger) if _turn(other) < _turn(job)}
    groups: Counter[bytes] | None = None
    for rollout in ahead:
        key, memory = (needs := rollout.task.needs).key, needs.memory_bytes
        if key in passed:
            continue
        fit = [node for node in nodes if memory <= (node not in awaited) * node.memory_free]
        if not fit and (large := [node for node in suited if memory <= node.offer.memory_bytes]):
            job.lacks_nodes, job.awaited_node = True, max(large, key=attrgetter("memory_free"))
            break
        fit = fit or nodes  # One that fits no node at all is sent to any, which refuses it by name.
        if ready := [node for node in fit if not key or key in node.prepared]:
            return rollout, ready
        passed.add(key)
        if not (free := [node for node in fit if node.can_prepare(key)]):
            continue
        holders = [node for node in suited if key in node.prepared or node.is_preparing(key)]
        groups = groups or _groups_by_key(ahead)
        if not holders or groups[key] > len(holders):
            return rollout, free
        if taken_over is None and _has_waited_enough(ledger, rollout, holders):
            taken_over = rollout, free
    return taken_over


def _groups_by_key(rollouts: list[Rollout]) -> Counter[bytes]:
    groups = {(rollout.task.needs.key, rollout.task.group_id) for rollout in rollouts}
    return Counter(key for key, _ in groups)


def _has_waited_enough(ledger: Ledger, rollout: Rollout, holders: list[SandboxNode]) -> bool:
    """Whether it has waited for the nodes that have its task as long as preparing again takes."""
    found = [node.prepared.get(rollout.task.needs.key) for node in holders]
    waited_s = ledger.history.now - rollout.since
    return all(each and min(waited_s, ledger.now - each.at) > each.took_s for each in found)
