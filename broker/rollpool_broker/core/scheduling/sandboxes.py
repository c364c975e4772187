"""Choosing the next rollout that needs a sandbox, and the nodes that may take it.

A node is given only what it can start, so the rest stays in the queue for any node that comes
free. One rollout of a task goes ahead to prepare it, and its siblings follow to the same node.
"""

from collections import Counter
from itertools import islice

from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.scheduling.node_matching import places, places_on
from rollpool_broker.core.scheduling.sandbox_node import SandboxNode
from rollpool_broker.core.state import READY, Job, Rollout, Worker
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import Outcome

Choice = tuple[Rollout, list[SandboxNode]]
_LOOKAHEAD = 1024
_SLOW_START_S = 5.0  # A start that takes longer is waiting for the node's CPUs.


def node_of(ledger: Ledger, worker: Worker) -> SandboxNode | None:
    return ledger.sandbox_nodes.get(worker.hello.node) if worker.hello else None


def choose(ledger: Ledger, job: Job, only_preparing: bool = False) -> Choice | None:
    """`only_preparing` passes over the rollouts, which wait for a model server."""
    free = places(ledger, job)
    able = {
        node: None
        for worker in ledger.workers.values()
        if worker.jobs.get(job.spec.id) is READY and _has_room(worker) and places_on(worker, free)
        if (node := node_of(ledger, worker))
    }
    ahead = list(islice(job.queue.values(), _LOOKAHEAD))
    if only_preparing:
        ahead = [rollout for rollout in ahead if rollout.task.rollout_index == wire.PREPARATION]
    if not (able and ahead):
        return None
    if ahead[0].task.rollout_index == wire.WHOLE_GROUP:
        return ahead[0], list(able)
    nodes = [node for node in able if node.can_start]
    job.lacks_nodes = not nodes and all(
        ledger.now - min(node.starting.values()) > _SLOW_START_S for node in able
    )
    choice = _first_that_can_start(ledger, job, ahead, nodes) if nodes else None
    if choice is None and not only_preparing:
        job.sandboxes_blocked_at = ledger.now
    return choice


def forget_lost_nodes(ledger: Ledger) -> None:
    present = {worker.hello.node for worker in ledger.workers.values() if worker.hello}
    for id in ledger.sandbox_nodes.keys() - ledger.nodes.keys() - present:
        del ledger.sandbox_nodes[id]


def _has_room(worker: Worker) -> bool:
    is_usable = worker.connected and worker.exit is None and not worker.quarantine
    return is_usable and len(worker.leases) < worker.capacity


def _first_that_can_start(
    ledger: Ledger, job: Job, ahead: list[Rollout], nodes: list[SandboxNode]
) -> Choice | None:
    everywhere, passed, taken_over = ledger.sandbox_nodes.values(), set[bytes](), None
    largest = max(node.offer.memory_bytes for node in everywhere)
    groups: Counter[bytes] | None = None
    for rollout in ahead:
        key, memory = (needs := rollout.task.needs).key, needs.memory_bytes
        is_preparation = rollout.task.rollout_index == wire.PREPARATION
        if key in passed and not is_preparation:
            continue
        holders = [n for n in everywhere if key and (key in n.prepared or n.is_preparing(key))]
        if is_preparation and holders:
            ledger.conclude(rollout, Outcome("ok", "completed"))
            continue
        # One that fits no node at all is sent to any, which refuses it by name.
        fit = [node for node in nodes if memory <= node.memory_free or memory > largest]
        if not fit:  # Smaller ones may not pass it, or it would never start.
            job.lacks_nodes = not is_preparation
            break
        if ready := [node for node in fit if not key or key in node.prepared]:
            return rollout, ready
        passed.add(key)
        if not (free := [node for node in fit if node.can_prepare(key)]):
            continue
        groups = groups or _groups_by_key(ahead)
        if not holders or groups[key] > len(holders):
            return rollout, free
        if taken_over is None and _has_waited_enough(ledger, rollout, holders):
            taken_over = rollout, free
    return taken_over


def _groups_by_key(rollouts: list[Rollout]) -> Counter[bytes]:
    tasks = (rollout.task for rollout in rollouts if rollout.task.rollout_index >= 0)
    return Counter(key for key, _ in {(task.needs.key, task.group_id) for task in tasks})


def _has_waited_enough(ledger: Ledger, rollout: Rollout, holders: list[SandboxNode]) -> bool:
    """Whether it has waited for the nodes that have its task as long as preparing again takes."""
    found = [node.prepared.get(rollout.task.needs.key) for node in holders]
    waited_s = ledger.history.now - rollout.since
    return all(each and min(waited_s, ledger.now - each.at) > each.took_s for each in found)
