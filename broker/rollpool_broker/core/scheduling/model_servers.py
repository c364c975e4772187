"""The scheduler's place in the broker: jobs and leases on one side, episodes on the other."""

from rollpool_broker.core.admission.caches import MOST_RANKS, Episode
from rollpool_broker.core.admission.scheduler import Route
from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.state import READY, Job, Lease, Rollout, Worker
from rollpool_protocol.errors import ProtocolError
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.status import server_name

# A server is asked again after this long: while no answer has come, if it told its size, if not.
_UNANSWERED_S, _RESURVEY_S, _RESURVEY_SILENT_S = 3.0, 5.0, 300.0
_CROWDED_FILL, _CROWDED_FOR_S = 0.5, 10.0
_BUSY_CPU = 0.8
_BYTES_PER_TOKEN = 4
_WIDEST, _MOST_TOKENS = 1 << 17, 1 << 44


def route_of(ledger: Ledger, job: Job) -> Route:
    """The job's model servers, less those that may have lost their weights."""
    return _routes(ledger, job)[1]


def uses_server(ledger: Ledger, job: Job, url: str) -> bool:
    return ledger.scheduler.servers.get(url) in _routes(ledger, job)[2].servers


def _routes(ledger: Ledger, job: Job) -> tuple[wire.Policy | None, Route, Route]:
    policy = job.run.policy
    if job.route is None or job.route[0] is not policy:
        urls = policy and policy.routes.get(job.spec.route)
        names = [server_name(url) for url in urls] if urls else job.spec.servers
        kept = [name for name in names if name not in policy.lost] if policy else names
        job.route = policy, ledger.scheduler.route(kept or names), ledger.scheduler.route(names)
        job.surveyed = False
    return job.route


def is_surveyed(ledger: Ledger, job: Job) -> bool:
    """Have a worker ask the job's servers what they hold, and say whether all have been asked."""
    servers = _routes(ledger, job)[2].servers if job.spec.adaptive else []
    if due := [server for server in servers if server.survey_at <= ledger.now]:
        ready = [w for w in ledger.workers.values() if w.jobs.get(job.spec.id) is READY]
        for number, server in enumerate(due if ready else (), int(ledger.now)):
            server.surveyed |= server.survey_at > 0  # Work waits for one try only.
            server.survey_at = ledger.now + _UNANSWERED_S
            ledger.tell_worker(ready[number % len(ready)], wire.Survey(job.spec.id, server.url))
    job.surveyed |= all(server.surveyed for server in servers)
    return job.surveyed


def room_in_window(ledger: Ledger, job: Job) -> float:
    """How many more of the job's rollouts may run. This widens a full window if it can."""
    workload = job.workload
    can_widen = job.spec.adaptive and not ledger.workers_are_busy and workload.window < _WIDEST
    if job.running >= workload.window and can_widen:
        window = workload.window
        ledger.scheduler.widen(route_of(ledger, job), workload)
        if workload.window != window:
            ledger.tell_client(job.run, wire.Window(job.spec.id, int(workload.window)))
    return workload.window - job.running


def admit(ledger: Ledger, rollout: Rollout) -> Episode | None:
    """An episode whose `cache` has room for the rollout, or None if the rollout must wait."""
    job, scheduler = rollout.job, ledger.scheduler
    # Until a reply has counted a first prompt, the size of the task stands in for it.
    tokens = int(job.workload.opening.value) or len(rollout.task.row) // _BYTES_PER_TOKEN
    episode, route = _episode(ledger, rollout, 0, tokens), route_of(ledger, job)
    if rollout.attempts or not job.spec.adaptive:  # An episode is admitted once.
        episode.tokens = max(tokens, rollout.context_tokens)
        episode.cache = scheduler.place_regardless(route, episode)
    else:
        episode.cache = scheduler.place(route, episode)
    return None if episode.cache is None else episode


def note_blocked(ledger: Ledger, job: Job) -> None:
    """The job has queued rollouts for which its model servers have no room."""
    job.blocked_at, job.blocked = ledger.now, True
    if job.spec.adaptive and route_of(ledger, job).is_limited:
        _set_crowded(ledger)


def resume_held(ledger: Ledger) -> None:
    for episode in ledger.scheduler.resume():
        _let_call(ledger, episode)


def on_context(ledger: Ledger, lease: Lease, context: wire.Context) -> None:
    scheduler, job, episode = ledger.scheduler, lease.job, lease.episodes.get(context.seat)
    route = route_of(ledger, job)
    if (server := scheduler.servers.get(context.server)) is None:
        if context.asks:  # No job names its server, so nothing is known that could hold it.
            ledger.send(lease.worker.id, wire.Resume(lease.id, context.server))
        return
    counts = context.opening, context.tokens - context.opening, context.turns, context.written
    if not (min(counts) >= 0 and max(counts) < _MOST_TOKENS):
        raise ProtocolError("a context has impossible counts")
    cache = server.cache(context.rank)
    if episode is None:
        episode = _episode(ledger, lease.rollout, context.seat, context.opening)
        ledger.start_episode(lease, context.seat, episode, cache)
    scheduler.update(episode, cache, context)
    if context.asks and not (job.spec.adaptive and scheduler.hold_if_crowded(route, episode)):
        _let_call(ledger, episode)


def on_report(ledger: Ledger, worker: Worker, report: wire.ServerReport) -> None:
    servers = ledger.scheduler.servers
    for status in report.servers:
        was = worker.servers.get(status.url)
        worker.servers[status.url] = status
        is_news = not status.healthy and (was is None or was.healthy)
        if is_news and (server := servers.get(status.url)):
            server.healthy, server.survey_at = False, min(server.survey_at, ledger.now + 1)
        elif status.healthy and was and not was.healthy and status.url in servers:
            servers[status.url].healthy = True
    for url in report.gone:
        worker.servers.pop(url, None)
    for url, figures in report.figures.items():
        if (server := servers.get(url)) and figures.make_sense():
            ledger.scheduler.observe(server, figures)
            if server.capacity.calls:
                _set_crowded(ledger)


def on_facts(ledger: Ledger, facts: wire.ServerFacts) -> None:
    if (server := ledger.scheduler.servers.get(facts.url)) is None:
        return
    server.surveyed, server.healthy = True, facts.reached
    if not facts.reached:
        return
    sizes = [tokens for tokens in facts.cache_tokens[:MOST_RANKS] if tokens > 0]
    reports = (worker.servers.get(facts.url) for worker in ledger.workers.values())
    sent = sum(status.in_flight for status in reports if status)
    server.capacity.report(min(sizes, default=None), facts.requests, sent)
    server.set_ranks(len(sizes) if server.capacity.is_reported else 1)
    server.engine = facts.engine
    server.hit_rate = server.hit_rate if facts.hit_rate is None else facts.hit_rate
    server.survey_at = ledger.now + (_RESURVEY_S if sizes else _RESURVEY_SILENT_S)


def on_tick(ledger: Ledger) -> None:
    scheduler = ledger.scheduler
    for episode in scheduler.tick():
        _let_call(ledger, episode)
    caches = (cache for server in scheduler.servers.values() for cache in server.caches)
    if scheduler.held or any(cache.fill() > _CROWDED_FILL for cache in caches):
        _set_crowded(ledger)
    elif ledger.crowded_until is not None and ledger.crowded_until <= ledger.now:
        ledger.crowded_until = None
        _tell_workers(ledger, wire.Crowded(False))


def on_second(ledger: Ledger) -> None:
    cpu = [w.vitals.cpu for w in ledger.workers.values() if w.vitals and w.leases]
    ledger.workers_are_busy = sum(cpu) > _BUSY_CPU * len(cpu)
    ledger.scheduler.keep_only(
        [r for job in ledger.jobs.values() for r in _routes(ledger, job)[1:]]
    )
    for job in ledger.jobs.values():
        job.surveyed &= job.references > 0  # Its servers may change before it has work again.
        if job.references:
            is_surveyed(ledger, job)


def _episode(ledger: Ledger, rollout: Rollout, seat: int, tokens: int) -> Episode:
    job, task = rollout.job, rollout.task
    workload = job.workload if seat == 0 else job.seats_workload
    group = job.run.serial, job.spec.route, task.group_id, seat
    return Episode(workload, group, task.due, tokens, tokens, ledger.now)


def _let_call(ledger: Ledger, episode: Episode) -> None:
    lease: Lease = episode.owner
    ledger.tell_worker(lease.worker, wire.Resume(lease.id, *episode.destination()))


def _set_crowded(ledger: Ledger) -> None:
    if ledger.crowded_until is None:
        _tell_workers(ledger, wire.Crowded(True))
    ledger.crowded_until = ledger.now + _CROWDED_FOR_S


def _tell_workers(ledger: Ledger, message: wire.Message) -> None:
    for worker in ledger.workers.values():
        ledger.tell_worker(worker, message)
