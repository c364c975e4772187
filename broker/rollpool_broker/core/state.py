"""The broker's state: runs, jobs, rollouts, leases, workers and nodes.

These are dataclasses, since the fields of msgspec's structs take ten times as long to set.
"""

from __future__ import annotations

import enum
import math
from collections import OrderedDict
from dataclasses import dataclass, field

from rollpool_broker.core.admission.caches import Episode
from rollpool_broker.core.admission.scheduler import Route
from rollpool_broker.core.admission.workload import Mean, Workload
from rollpool_broker.core.monitor.history import EndedRollout
from rollpool_broker.core.scheduling.rate_limits import RateLimits
from rollpool_broker.core.scheduling.sandbox_node import SandboxNode
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.history import Digest, Step, WireSpan
from rollpool_protocol.messages.status import ServerStatus


class Stage(enum.IntEnum):
    """Where a rollout is in the broker. `Ledger` makes every move between these."""

    QUEUED = enum.auto()  # It waits for a worker, in its job's queue or in a cohort's.
    LEASED = enum.auto()  # A worker is playing one attempt of it.
    PARKED = enum.auto()  # It is in no queue: its client parked it, or it is between two stages.
    DONE = enum.auto()  # Its log ends in an outcome, which is kept until the client releases it.
    RELEASED = enum.auto()  # It is forgotten. A lease on it lasts until the worker has stopped.


class Readiness(enum.Enum):
    """Whether one worker can play one job's rollouts."""

    LOADING = enum.auto()
    READY = enum.auto()
    FAILED = enum.auto()
    UNSUITED = enum.auto()  # Its node lacks what the job requires, so the job was not sent.


# Reading a member from its class costs ten times as much, in code that runs for every rollout.
QUEUED, LEASED, PARKED, DONE, RELEASED = Stage
READY = Readiness.READY


@dataclass(slots=True)
class ServerProcess:
    """What its uptime has shown of a model server, since a run last gave it weights."""

    trusted_at: float  # The time of that update, or else when the server was first seen.
    is_same: bool | None = None  # None until it has been seen to serve after that time.


@dataclass(slots=True, eq=False)
class Run:
    """All the work of one client. A named run outlives its client, for the next to take over."""

    serial: int  # Names it in the journal, as the serials of jobs and rollouts name them.
    name: str
    named: bool  # The user chose the name.
    token: int  # Tells a returning client whether the broker still remembers the run.
    client: str  # The last client to attach, whether or not it is still there.
    attached: bool = False  # That client is connected now.
    rollouts: dict[str, Rollout] = field(default_factory=dict)
    jobs: dict[int, Job] = field(default_factory=dict)
    bookmarks: dict[str, bytes] = field(default_factory=dict)  # A client's notes for the next.
    unattended_since: float | None = None  # Since then its work has waited with no worker at all.
    policy: wire.Policy | None = None  # As the workers are told it.
    asked: int | None = None  # The serial of its client's policy, until that is answered.
    awaited: set[str] = field(default_factory=set)  # Workers that have yet to obey the policy.
    processes: dict[str, ServerProcess] = field(default_factory=dict)  # Of its model servers.
    hold_ends: float | None = None  # When an update counts as failed, unless its client is back.


@dataclass(slots=True, eq=False)
class Job:
    """A taskset and an agent, with the queue of rollouts that they are to play."""

    serial: int
    run: Run
    spec: wire.WireJob
    rate_limits: RateLimits | None
    open: bool = True  # Its client may send more tasks.
    references: int = 0  # From rollouts and leases. A closed job ends when none is left.
    running: int = 0  # Its leases, less those of preparations.
    queue: Queue = field(default_factory=OrderedDict)
    offered_at: int = -1  # The worker index's generation when every worker had been sent the job.
    dispatch_from: float | None = None  # None until a first worker has loaded the job.
    crashes: int = 0  # Workers in a row that died while loading it.
    load_error: str | None = None  # From the last worker that could not load it.
    failed: bool = False  # No worker can load it, and its client has been told.
    notices: set[str] = field(default_factory=set)  # Those already passed on to its client.
    unplaceable_since: float | None = None  # Since then no node has had what it requires.
    # For admission to the model servers.
    workload: Workload = field(default_factory=lambda: Workload(None))
    seats_workload: Workload = field(default_factory=lambda: Workload(None))  # Of other seats.
    # Under that policy: the servers that can take its episodes, and all of its servers.
    route: tuple[wire.Policy | None, Route, Route] | None = None
    answered: int = 0  # A bit for each seat whose model has answered.
    surveyed: bool = False  # Those servers have been asked what they hold, so work may start.
    blocked: bool = False  # The head of its queue waits for a model server, and not for a worker.
    blocked_at: float = -math.inf  # When that was last so.
    # For admission to the nodes' sandboxes.
    has_sandboxes: bool = False
    preparations: Queue = field(default_factory=OrderedDict)  # Steps that prepare tasks ahead.
    awaited_node: SandboxNode | None = None  # Its next rollout waits for memory there.
    stuck_at: int = -1  # The ledger's `sandbox_changes` when none of its rollouts could start.
    sandboxes_blocked_at: float = -math.inf  # When that was last for want of room on the nodes.
    lacks_nodes: bool = False  # The nodes were full then, and not just busy starting others.
    # For the order of a trainer's rollouts.
    length: Mean = field(default_factory=Mean)  # Tokens written in an episode.
    group_lengths: dict[str, list[int]] = field(default_factory=dict)  # Of finished siblings.
    unsorted: bool = False
    next_sort: float = -math.inf

    @property
    def share(self) -> float:
        return (self.running + 1) / self.spec.priority


@dataclass(slots=True, eq=False)
class Rollout:
    """One accepted task, from its submission until its client has moved past its trace."""

    serial: int
    task: wire.WireTask
    job: Job
    owner: str  # The client whose ticket the task carries.
    wanted: bool = False  # The attached client has asked for it in its present session.
    park_requested: bool = False  # No attempt may start until it is submitted again.
    stage: Stage = PARKED
    cancelled: bool = False  # Its client has cancelled it, though a worker may still be stopping.
    log: list[bytes] = field(default_factory=list)  # Chunks of events, from all its attempts.
    events: int = 0  # How many events those chunks hold.
    attempts: int = 0  # How many times a worker has been given it.
    strikes: int = 0  # Crashes that it was suspected of causing.
    losses: int = 0  # Workers that were lost while they held it.
    lease: Lease | None = None  # Its present attempt.
    queue: Queue | None = None  # The queue that it waits in.
    context_tokens: int = 0  # Of its last attempt, which the next one's replay returns to.
    # The rest is for `PoolHistory`.
    steps: list[Step] | None = None  # None for as long as it takes only the usual steps.
    queued_at: float | None = None  # When it was first queued.
    since: float = 0.0  # When it was last queued or leased.
    worker: str = ""  # The name of the worker that has, or finished, its present attempt.
    queue_s: float = 0.0  # Time in queues, over all attempts.
    cache_queue_s: float = 0.0  # The part of that in which no model server had room.
    sandbox_queue_s: float = 0.0  # The part in which no node could start its sandbox.
    lost_s: float = 0.0  # Time in attempts that did not finish.
    span: WireSpan | None = None  # Set when a worker finishes it.
    record: EndedRollout | None = None  # Set when it ends.


Queue = OrderedDict[int, Rollout]


@dataclass(slots=True, eq=False)
class Lease:
    """One worker's right to play one attempt. Events under any other lease are ignored."""

    id: int  # Never used again, by this broker or a later one.
    rollout: Rollout
    job: Job
    worker: Worker
    outcome: bytes | None = None  # Known already, and held back until the teardown has ended.
    episodes: dict[int, Episode] = field(default_factory=dict)  # By the number of their seat.
    digest: Digest | None = None  # The figures of `outcome`.
    node: SandboxNode | None = None  # Where its sandbox is counted, with these needs.
    needs: wire.SandboxNeeds = wire.NO_NEEDS


@dataclass(slots=True, eq=False)
class Cohort:
    """Suspects of one crash, to be run together and apart from all other work."""

    job: Job
    queue: Queue = field(default_factory=OrderedDict)


@dataclass(slots=True, eq=False)
class Worker:
    """A worker process, as the broker knows it."""

    id: str
    hello: wire.WorkerHello | None = None  # None while it is known only from the journal.
    connected: bool = False
    capacity: int = 0  # How many rollouts it will hold at once.
    leases: dict[int, Lease] = field(default_factory=dict)
    jobs: dict[int, Readiness] = field(default_factory=dict)
    vitals: wire.Vitals | None = None  # Its CPU and memory, as its supervisor last measured them.
    exit: wire.WorkerExited | None = None  # Its supervisor's report of its death.
    index_entry: int = 0  # Which of its entries in the worker index is the current one.
    servers: dict[str, ServerStatus] = field(default_factory=dict)  # As it finds them, by URL.
    resources_used: dict[str, int] = field(default_factory=dict)  # By its leases.
    name: str = "unknown"  # HOST:PID.
    stages: dict[int, str] = field(default_factory=dict)  # What its oldest leases are doing.

    @property
    def quarantine(self) -> bool:
        return self.hello is not None and self.hello.quarantine

    def use(self, resources: dict[str, int], times: int) -> None:
        for name, count in resources.items():
            self.resources_used[name] = self.resources_used.get(name, 0) + times * count


@dataclass(slots=True, eq=False)
class Node:
    """A supervisor, which runs the workers of one machine."""

    id: str
    demand: wire.Demand | None = None  # The last that it was sent.
    hello: wire.NodeHello = field(default_factory=lambda: wire.NodeHello(""))
    draining: bool = False
    restarts: int = 0  # Workers that it has lost.
