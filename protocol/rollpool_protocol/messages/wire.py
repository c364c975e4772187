"""Every message between a broker and its peers.

Fields are positional, and journals store tasks and jobs: only ever append one, with a default.
Times are durations, because hosts' clocks disagree.
"""

import enum

import msgspec

from rollpool_protocol.messages.calls import CallFigures
from rollpool_protocol.messages.events import Overrun
from rollpool_protocol.messages.history import Digest, WireSpan
from rollpool_protocol.messages.requirements import NodeTraits
from rollpool_protocol.messages.status import PoolStatus, ServerStatus


class _Message(msgspec.Struct, array_like=True, gc=False):
    pass


# Work, as a client describes it. The broker opens neither `body` nor `row`.


class Allowance(_Message):
    """Limits on model calls that all jobs with this id share, over all workers."""

    id: int
    requests_per_s: float | None
    tokens: int | None
    spent: int = 0  # What the client has seen used, for a broker that has restarted.


class WireJob(_Message, tag=1):
    """A taskset and an agent, sent once for all the tasks that name it."""

    id: int
    body: bytes
    priority: float = 1.0
    crash_attempts: int = 3
    allowance: Allowance | None = None
    identity: bytes = b""  # Jobs that agree on this may continue each other's rollouts.
    run_name: str = ""  # Filled in by the broker.
    route: str = ""  # Names the agent's model and servers.
    servers: list[str] = []
    requires: NodeTraits | None = None
    confidential: bool = False  # The body may hold a secret, so a journal gets it empty.
    adaptive: bool = False  # Its rollouts are admitted and held by what the model servers can take.
    window: int | None = None  # How many may run at first. None leaves the bound to the client.
    has_group_rewards: bool = False


class Fork(_Message):
    """The part of another rollout that a rollout keeps."""

    parent: str
    at: int  # How many of the main agent's calls are kept.
    log: bytes = b""  # A chunk of events, with those calls.
    frontier: int = -1  # The node in it at which the main agent goes live.


class SandboxNeeds(msgspec.Struct, frozen=True, array_like=True, gc=False):
    key: bytes = b""  # Names the snapshot or the image that its sandbox starts from.
    memory_bytes: int = 0


NO_NEEDS = SandboxNeeds()
# The rollout indexes of steps that travel like rollouts, and call no model of the run's.
WHOLE_GROUP = -1  # Scores a group.
PREPARATION = -2  # Prepares a task ahead of its rollouts.


class WireTask(_Message, tag=2):
    """One rollout. Sending it again while the broker holds it is harmless."""

    id: str
    ticket: int  # Tells this submission from an earlier one of the same id.
    job: int
    row: bytes
    group_id: str
    task_index: int
    rollout_index: int
    history_lost: bool = False  # A broker forgot it, so an earlier attempt may have run unseen.
    due: int = 0  # The trainer's batch that needs it, from 1. Lower goes first, and 0 is no batch.
    expected_tokens: int = 0  # What the model wrote for this task before, if that is known.
    draw: str = ""  # What sets its seeds apart from those of an earlier play, such as its epoch.
    fork: Fork | None = None
    needs: SandboxNeeds = NO_NEEDS


class WireTrace(_Message, tag=3):
    """A finished rollout: its whole log, ending in the outcome."""

    ticket: int
    attempts: int
    log: list[bytes]
    span: WireSpan | None = None


# The trained policy and its servers.


class Weights(enum.IntEnum):
    """The state of the trained model's weights on its servers."""

    SETTLED = 0
    DRAINING = 1  # About to change. New calls wait, and running ones finish first.
    CHANGING = 2  # New calls wait, and running ones are not waited for.
    UNKNOWN = 3  # An update failed, or lost its trainer.


class Policy(msgspec.Struct, tag=80, frozen=True, array_like=True, gc=False):
    """All that a run's client has said of its models. The broker passes it on to every worker."""

    run: str
    serial: int = 0  # The sender's own, for the answer to name. 0: nothing was said.
    version: int = 0  # The last that was known to be served.
    weights: Weights = Weights.SETTLED
    trained: tuple[str, ...] = ()  # Agents' models that this is about. Empty: all of them.
    model: str | None = None  # The name that the version is served under.
    salt: str | None = None
    routes: dict[str, list[str]] = {}  # New base URLs. An empty list keeps the present ones.
    updates: int = 0  # How often the servers have been given weights.
    lost: tuple[str, ...] = ()  # Servers that may have restarted since. The broker keeps this.

    @property
    def held(self) -> bool:
        return self.weights in (Weights.DRAINING, Weights.CHANGING)


class InForce(_Message, tag=81):
    """A policy is obeyed: by the worker that sends this or, from the broker, by all that matter."""

    run: str
    serial: int


class ServerLost(_Message, tag=89):
    """A server of the trained model has refused connections since that many updates."""

    run: str
    server: str
    updates: int


class ServerReport(_Message, tag=82):
    """What has changed of the model servers, as one worker finds them."""

    servers: list[ServerStatus]
    figures: dict[str, CallFigures] = {}  # By URL, of the calls since its last report.
    gone: list[str] = []  # Servers that it no longer uses.


class Survey(_Message, tag=83):
    """An order to ask one of a job's model servers about its KV cache."""

    job: int
    url: str


class ServerFacts(_Message, tag=84):
    """The answer to `Survey`. A server that tells nothing has no `cache_tokens`."""

    url: str
    reached: bool = True
    engine: str = ""  # "vllm" or "sglang".
    cache_tokens: list[int] = []  # For each data-parallel rank.
    requests: int = 0  # Running or waiting.
    hit_rate: float | None = None  # Of recent prompt tokens.
    uptime_s: float | None = None


class Context(_Message):
    """The size and place of one seat's conversation. The main seat's number is 0."""

    lease: int
    seat: int
    server: str
    rank: int | None
    tokens: int
    opening: int  # The tokens of its first prompt.
    turns: int  # Replies so far,
    written: int  # and their tokens.
    calling: bool
    asks: bool  # Its call waits for a `Resume`.


class Contexts(_Message, tag=85):
    contexts: list[Context]


class Resume(_Message, tag=86):
    """Leave for an attempt's next model call, and where it is to go."""

    lease: int
    server: str
    rank: int | None = None
    priority: int | None = None  # In that server's own sense.


class Crowded(_Message, tag=87):
    """Whether a model server is nearly full. While one is, workers ask before each turn."""

    crowded: bool


class Window(_Message, tag=88):
    """How many of a job's rollouts may now run, so that its client can keep enough submitted."""

    job: int
    rollouts: int


# Client and broker.


class ClientHello(_Message, tag=10):
    """A client's first message in each session: its run, and what it still holds."""

    run: str
    named: bool
    token: int | None  # From the last welcome; None for a client that is new to the run.
    tickets: list[int]  # Of the rollouts that it still holds. It has released all others.
    jobs: list[int]


class ClientWelcome(_Message, tag=11):
    """The answer to `ClientHello`: what the broker holds of the run."""

    token: int  # Changes when the broker has forgotten the run.
    bookmarks: dict[str, bytes]
    inherited: list[str]  # Rollouts that wait in a named run for a client to ask for them.
    policy: Policy | None = None


class Cancel(_Message, tag=12):
    id: str
    ticket: int


class Park(_Message, tag=13):
    """Stop work on a rollout, and keep what it has done until it is submitted again."""

    id: str


class Release(_Message, tag=14):
    """The consumer has moved past these rollouts, or no longer wants them."""

    ids: list[str]


class Bookmark(_Message, tag=15):
    """A client's note in a named run, for its successor."""

    key: str
    value: bytes | None


class RunFolder(_Message, tag=21):
    """Where the client saves its traces, for the live page to tell."""

    path: str


class CloseJob(_Message, tag=16):
    job: int


class Rejected(_Message, tag=17):
    ticket: int
    reason: str


def id_in_use(id: str) -> str:
    return (
        f"the id {id!r} is in use in this run for another task or agent. Choose another id, "
        "or read the trace of the first."
    )


class Goodbye(_Message, tag=18):
    """From a peer that is leaving, and back from the broker once it has taken note."""


class Notice(_Message, tag=19):
    """Something that the owner of a job should read."""

    job: int
    text: str
    worker: str = ""  # Filled in by the broker.
    logged: bool = False  # By its sender too, which may share the reader's terminal.


class Unattended(_Message, tag=20):
    """The run's work has waited this long with no worker in the pool, or none that suits a job."""

    seconds: float
    job: int | None = None


# Worker and broker.


class WorkerHello(_Message, tag=30):
    """A worker's first message in each session: who it is, and which leases and jobs it holds."""

    node: str
    host: str
    pid: int
    port: int  # Of its interception server, already bound.
    quarantine: bool
    capacity: int
    leases: list[int]
    jobs: list[int]
    traits: NodeTraits = NodeTraits()  # Its node's.


class WorkerWelcome(_Message, tag=31):
    """The answer to `WorkerHello`: from where to send each log again, and the policies in force."""

    events_held: dict[int, int]  # By lease. A lease that is missing here was superseded.
    policies: list[Policy] = []
    crowded: bool = False


class Grant(_Message, tag=32):
    """How many rollouts the worker will hold at once."""

    capacity: int


class SandboxOffer(_Message):
    """What a node has for all of its sandboxes."""

    cpus: int
    memory_bytes: int


class JobReady(_Message, tag=33):
    job: int
    has_turns: bool = False  # Its episodes can make more than one model call.
    sandboxes: SandboxOffer | None = None  # Set if each of its rollouts starts one on the node.


class JobFailed(_Message, tag=34):
    job: int
    reason: str


class Assign(_Message, tag=35):
    """One attempt at a rollout, with the log of its earlier attempts."""

    lease: int  # Names one attempt, and is never used again, by this broker or a later one.
    attempt: int
    task: WireTask
    history: list[bytes]
    events: int  # In the history.
    server: str = ""  # Where its model calls should go, if there is a choice.
    rank: int | None = None
    priority: int | None = None
    answered: int = 0  # A bit for each seat whose model has answered in any rollout of the job.


class Phase(enum.IntEnum):
    """How far an attempt has got, as its worker reports it."""

    RUNNING = 0  # More events will follow.
    CONFIRM = 1  # Running, and waiting for `Stored`.
    FINISHED = 2  # The log ends in an outcome.
    RETURNED = 3  # To be continued by another attempt.


class Progress(_Message, tag=36):
    """Events `start` to `end` of a rollout's log."""

    lease: int
    start: int
    end: int
    chunk: bytes
    phase: Phase
    outcome: bytes | None = None  # A last chunk, should the worker be lost during the teardown.
    digest: Digest | None = None  # Of the outcome.
    reason: str = ""  # Why it is returned.


class Stages(_Message, tag=43):
    """What a worker's oldest attempts are doing, by lease."""

    stages: dict[int, str]


class Stored(_Message, tag=37):
    """The broker holds this many events of an attempt, durably if it has a journal."""

    lease: int
    events: int


class Settled(_Message, tag=38):
    """The broker has all it needs of these attempts, so the worker may forget them."""

    leases: list[int]


class Revoke(_Message, tag=39):
    """An order to stop an attempt."""

    lease: int
    hand_back: bool  # Otherwise, end it as cancelled.


class AskPermit(_Message, tag=40):
    lease: int


class Permit(_Message, tag=41):
    lease: int
    granted: bool


class Spent(_Message, tag=42):
    lease: int
    tokens: int  # The attempt's total so far.
    permits: int  # How many this gives back.


class Started(_Message, tag=46):
    """An attempt's sandbox is running, so its node can be given another to start."""

    lease: int


class FolderWanted(_Message, tag=44):
    """A worker's request for a part of a task's folder, which the broker passes to the client."""

    lease: int
    digest: str
    offset: int
    worker: str = ""  # Filled in by the broker.


class FolderPart(_Message, tag=45):
    """The client's answer, which the broker passes back."""

    wanted: FolderWanted
    data: bytes
    error: str = ""


# Supervisor and broker.


class NodeHello(_Message, tag=50):
    host: str
    traits: NodeTraits = NodeTraits()


class Demand(_Message, tag=51):
    """The work that waits for a node, by which its supervisor scales the workers."""

    queued: int
    quarantines: int  # Extra workers that this node should run for rollouts under suspicion.


class Vitals(_Message):
    worker: str
    cpu: float
    memory_bytes: int
    loop_lag_s: float


class NodeReport(_Message, tag=52):
    workers: list[Vitals]
    draining: bool = False


class WorkerExited(_Message, tag=53):
    worker: str
    reason: str
    own_fault: bool  # It crashed, stalled or outgrew its memory; it was not killed from outside.
    suspects: list[int]  # The leases and jobs whose user code was running.
    overdue: bool = False  # The one suspect held up the worker until past its deadline.
    overrun: Overrun | None = None  # Set when it did so in a tool call.


class GivenUp(_Message, tag=54):
    """The broker no longer counts on this worker, so its supervisor should kill it."""

    worker: str


class Drain(_Message, tag=55):
    """An order for nodes to leave. The broker passes it on, and answers with the status."""

    nodes: list[str]
    grace_s: float


# Anyone and broker.


class StatusRequest(_Message, tag=60):
    detailed: bool = False  # With the oldest rollouts and the bottleneck.
    rollout: str | None = None  # With the stories of this id.
    serial: int = 0
    run: str | None = None  # With the oldest rollouts of this run alone.


class StatusReply(_Message, tag=61):
    status: PoolStatus
    serial: int = 0  # The request's.


Message = (
    WireJob
    | WireTask
    | WireTrace
    | ClientHello
    | ClientWelcome
    | Cancel
    | Park
    | Release
    | Bookmark
    | RunFolder
    | CloseJob
    | Rejected
    | Goodbye
    | Notice
    | Unattended
    | WorkerHello
    | WorkerWelcome
    | Grant
    | JobReady
    | JobFailed
    | Assign
    | Progress
    | Stored
    | Settled
    | Revoke
    | AskPermit
    | Permit
    | Spent
    | NodeHello
    | Demand
    | NodeReport
    | WorkerExited
    | GivenUp
    | Drain
    | StatusRequest
    | StatusReply
    | Policy
    | InForce
    | ServerReport
    | Stages
    | Survey
    | ServerFacts
    | Contexts
    | Resume
    | Crowded
    | Window
    | ServerLost
    | Started
    | FolderWanted
    | FolderPart
)
