"""The pool's status, as of now."""

from collections import Counter

from rollpool_broker.core.admission.caches import Server
from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.monitor import queries
from rollpool_broker.core.scheduling.demand import demand
from rollpool_broker.core.scheduling.node_matching import waiting
from rollpool_broker.core.state import Node, Run, Stage
from rollpool_protocol.messages.status import (
    NodeStatus,
    PoolStatus,
    RunStatus,
    ServerStatus,
    WorkerStatus,
)
from rollpool_protocol.messages.wire import PREPARATION, Policy, StatusRequest, Vitals, Weights

_UNMEASURED = Vitals("", 0.0, 0, 0.0)
_BRIEFLY = StatusRequest()


def pool_status(ledger: Ledger, pid: int, asked: StatusRequest = _BRIEFLY) -> PoolStatus:
    runs = [_run_status(run) for run in ledger.runs.values()]
    workers = []
    for worker in ledger.workers.values():
        if worker.connected and worker.exit is None and (hello := worker.hello):
            vitals = worker.vitals or _UNMEASURED
            workers.append(
                WorkerStatus(
                    id=worker.id,
                    host=hello.host,
                    pid=hello.pid,
                    port=hello.port,
                    in_flight=len(worker.leases),
                    capacity=worker.capacity,
                    quarantine=hello.quarantine,
                    cpu=vitals.cpu,
                    memory_bytes=vitals.memory_bytes,
                    loop_lag_s=vitals.loop_lag_s,
                    node=hello.node,
                )
            )
    queued = sum(run.queued for run in runs)
    unplaceable = sum(n for job, n in waiting(ledger).items() if job.unplaceable_since is not None)
    return PoolStatus(
        pid=pid,
        queued=queued,
        in_flight=sum(job.running for job in ledger.jobs.values()),
        finished=ledger.finished,
        workers_lost=ledger.workers_lost,
        nodes=[_node_status(node) for node in ledger.nodes.values()],
        workers=workers,
        runs=runs,
        servers=_server_statuses(ledger),
        demand=demand(ledger, workers),
        unplaceable=unplaceable,
        now_at=ledger.history.now,
        totals=ledger.history.copy_totals(),
        oldest=queries.oldest(ledger, run=asked.run) if asked.detailed else [],
        bottleneck=queries.bottleneck(ledger) if asked.detailed else None,
        pace=queries.pace(ledger) if asked.detailed else None,
        stories=[] if asked.rollout is None else queries.stories_of(ledger, asked.rollout),
    )


def take_sample(ledger: Ledger) -> None:
    ledger.history.sample(
        sum(len(job.queue) for job in ledger.backlog.values()),
        sum(job.running for job in ledger.jobs.values()),
        sum(worker.connected for worker in ledger.workers.values()),
    )


def _server_statuses(ledger: Ledger) -> list[ServerStatus]:
    """The workers' reports added up, with the scheduler's counts where it has the server."""
    reports: dict[str, list[ServerStatus]] = {}
    for worker in ledger.workers.values():
        for url, status in worker.servers.items():
            reports.setdefault(url, []).append(status)
    statuses = []
    for url, views in sorted(reports.items()):
        server = ledger.scheduler.servers.get(url) or Server(url)
        load, ranks, capacity = server.load(), len(server.caches), server.capacity
        status = ServerStatus(
            url,
            healthy=server.healthy and all(view.healthy for view in views),
            in_flight=_bounded(sum(view.in_flight for view in views)),
            waiting=server.held,
            limit=capacity.calls and _bounded(capacity.calls),
            latency_s=max(view.latency_s for view in views),
            episodes=load.episodes,
            used_tokens=load.tokens * ranks,
            cache_tokens=capacity.tokens and _bounded(capacity.tokens * ranks),
            hit_rate=server.hit_rate,
        )
        statuses.append(status)
    return statuses


def _bounded(count: int) -> int:
    """Whatever the workers claim, a count must fit on the wire."""
    return max(0, min(count, (1 << 63) - 1))


def _node_status(node: Node) -> NodeStatus:
    traits = node.hello.traits
    return NodeStatus(
        node.id, node.hello.host, traits.labels, traits.resources, node.draining, node.restarts
    )


def _run_status(run: Run) -> RunStatus:
    count = Counter(r.stage for r in run.rollouts.values() if r.task.rollout_index != PREPARATION)
    policy = run.policy or Policy(run.name)
    return RunStatus(
        name=run.name,
        attached=run.attached,
        queued=count[Stage.QUEUED],
        in_flight=count[Stage.LEASED],
        parked=count[Stage.PARKED],
        unread=count[Stage.DONE],
        version=None if policy.weights is Weights.UNKNOWN else policy.version,
        updating=policy.held,
    )
