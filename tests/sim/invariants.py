"""Cross-checks of the ledger's tables, which must hold after every stimulus."""

from collections import Counter

from rollpool_broker.core.state import Stage
from rollpool_protocol.messages.wire import PREPARATION


def check_ledger(ledger):
    users, running, leases = Counter(), Counter(), {}
    for id, worker in ledger.workers.items():
        assert worker.id == id and id not in ledger.clients and id not in ledger.nodes
        assert worker.connected or id in ledger.missing_peers, "nothing would give this worker up"
        assert worker.jobs.keys() <= ledger.jobs.keys()
        assert (ledger.quarantined.get(id) is worker) == worker.quarantine
        for lease in worker.leases.values():
            assert lease.worker is worker and lease.rollout.lease is lease
            assert lease.rollout.stage in (Stage.LEASED, Stage.RELEASED)
            leases[lease.id] = lease
            users[lease.job] += 1
            running[lease.job] += lease.rollout.task.rollout_index != PREPARATION

    queues = [job.queue for job in ledger.backlog.values()] + [c.queue for c in ledger.cohorts]
    queues += [job.preparations for job in ledger.backlog.values()]
    queued = 0
    for run in ledger.runs.values():
        if ledger.clients.get(run.client) is run:
            assert run.attached or run.client in ledger.missing_peers, (
                "nothing would give this client up"
            )
        else:
            assert run.named and not run.attached
        assert run.awaited <= ledger.workers.keys(), "an update waits for a worker that has gone"
        for rollout in run.rollouts.values():
            users[rollout.job] += 1
            assert rollout.job.run is run and rollout.stage is not Stage.RELEASED
            assert (rollout.stage is Stage.LEASED) == (rollout.lease is not None)
            assert rollout.lease is None or leases[rollout.lease.id] is rollout.lease
            assert rollout.stage is not Stage.PARKED or rollout.park_requested
            if rollout.stage is Stage.QUEUED:
                queued += 1
                assert rollout.queue[rollout.serial] is rollout
                assert any(queue is rollout.queue for queue in queues)
    assert queued == sum(map(len, queues))

    assert users.keys() <= set(ledger.jobs.values())
    for id, job in ledger.jobs.items():
        assert (job.references, job.running) == (users[job], running[job])
        assert job.run.jobs[id] is job and (job.open or job.references)
    assert ledger.backlog.keys() <= ledger.jobs.keys()
    assert set(ledger.rate_limits.values()) == {job.rate_limits for job in ledger.jobs.values()} - {
        None
    }
    assert all(ledger.runs[run.name] is run for run in ledger.clients.values())
    assert ledger.quarantined.keys() <= ledger.workers.keys()
    assert ledger.settled.keys() <= ledger.workers.keys()
    assert all(peer in ledger.workers or peer in ledger.clients for peer in ledger.missing_peers)
    for node in ledger.sandbox_nodes.values():
        here = {id: lease for id, lease in leases.items() if lease.node is node}
        assert node.memory_used == sum(lease.needs.memory_bytes for lease in here.values())
        assert node.starting.keys() | node.preparing.keys() <= here.keys()
    check_caches(
        ledger.scheduler, [e for lease in leases.values() for e in lease.episodes.values()]
    )


def check_caches(scheduler, episodes):
    """Each cache's running totals are what its live episodes add up to."""
    assert scheduler.held.keys() <= set(episodes), "an episode that has ended is held"
    for episode in scheduler.held:
        assert episode.report.asks and not episode.counted
    for server in scheduler.servers.values():
        assert server.held == sum(episode.cache.server is server for episode in scheduler.held)
        for cache in server.caches:
            here = [episode for episode in episodes if episode.counted and episode.cache is cache]
            openings = sum(opening for _, opening in {(e.group, e.opening) for e in here})
            assert cache.tokens == openings + sum(e.tokens - e.opening for e in here)
            assert cache.reserved == sum(episode.reserve for episode in here)
            assert (cache.episodes, cache.calls) == (len(here), sum(e.calling for e in here))
            assert cache.resting.keys() == {episode for episode in here if not episode.calling}


def rollouts_of(ledger):
    return [rollout for run in ledger.runs.values() for rollout in run.rollouts.values()]


def lasting_state(ledger):
    """What a journal must bring back."""
    runs = {r.name: (r.token, r.client, r.bookmarks, r.policy) for r in ledger.runs.values()}
    return runs, {
        r.serial: (
            (r.task, r.owner, r.park_requested, r.stage, r.cancelled, r.log, r.events),
            (r.attempts, r.strikes, r.losses, r.lease and (r.lease.id, r.lease.worker.id)),
        )
        for r in rollouts_of(ledger)
    }


def leftovers(ledger):
    tables = (
        "runs",
        "clients",
        "jobs",
        "rate_limits",
        "backlog",
        "cohorts",
        "missing_peers",
        "settled",
    )
    found = {name: table for name in tables if (table := getattr(ledger, name))}
    return found | {w.id: w for w in ledger.workers.values() if w.leases or w.jobs}
