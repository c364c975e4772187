"""What a pool remembers of its work. These field names are public.

A name that ends in `_at` is seconds since 1970 by the broker's clock, so all nodes share one line.
"""

from typing import Literal

import msgspec

PARTS = ("queue", "setup", "model", "tools", "scoring", "overhead")
"""What a rollout's time is split into. `Span` has each with `_s` added."""


class Digest(msgspec.Struct, array_like=True, gc=False):
    """The figures of an outcome, which a worker states so that the broker need not open it."""

    status: str
    error_kind: str | None = None
    reward: float | None = None
    tokens: int = 0  # That the model wrote.
    replayed_calls: int = 0
    setup_s: float = 0.0
    model_s: float = 0.0
    tools_s: float = 0.0
    scoring_s: float = 0.0
    held_s: float = 0.0
    worker_busy: float = 0.0
    cache_held_s: float = 0.0
    answered: int = 0  # A bit for each seat whose model has answered.
    group_rewards: dict[int, float] | None = None  # From a group's step, by rollout index.
    sandbox_s: float = 0.0  # Waiting for room on the node, which the other parts leave out.


class Span(msgspec.Struct, frozen=True, gc=False):
    """Where and when a rollout's last attempt ran, and where the rollout's time went."""

    worker: str  # HOST:PID.
    queued_at: float
    started_at: float
    ended_at: float
    queue_s: float  # Over all attempts.
    setup_s: float  # With the teardown.
    model_s: float  # While at least one model call was under way.
    tools_s: float  # The rest of the agent's play: its tools, and its harness.
    scoring_s: float  # With finalize.
    overhead_s: float  # Travel, waits for a busy worker, and attempts that were lost.
    held_s: float  # The part of `model_s` spent on the run's request rate or on weight updates.
    worker_busy: float  # From 0 to 1, as the rollout ended.
    # The parts of `queue_s` and of `model_s` spent waiting for room on a model server.
    cache_queue_s: float = 0.0
    cache_held_s: float = 0.0
    sandbox_s: float = 0.0  # The part of `queue_s` spent waiting for a node's memory or CPUs.


class WireSpan(Span, frozen=True, array_like=True, gc=False):
    """Without its field names."""


Happening = Literal[
    "restored",
    "queued",
    "leased",
    "lost",
    "returned",
    "parked",
    "replayed",
    "finished",
    "delivered",
    "released",
]


class Step(msgspec.Struct, frozen=True, gc=False):
    at: float
    what: Happening
    detail: str = ""  # The worker of a lease, the cause of a loss, or the status.


class Story(msgspec.Struct, gc=False):
    """One rollout. The fields after `steps` are set when it finishes."""

    run: str
    id: str
    group_id: str
    steps: list[Step]
    attempts: int = 0
    status: str | None = None
    error_kind: str | None = None
    reward: float | None = None  # None until any group rewards are in it.
    tokens: int = 0
    span: Span | None = None  # None if it ended away from any worker.
    stage: str | None = None  # Of one that is not finished, in an answer to a question.


class Running(msgspec.Struct, frozen=True, gc=False):
    run: str
    id: str
    worker: str
    started_at: float
    attempt: int
    stage: str  # As its worker last reported it, or "running".
    server: str = ""  # The model server that it is calling, if any.


class Moment(msgspec.Struct, frozen=True, gc=False):
    """About a second of the pool's life, up to `at`."""

    at: float
    seconds: float
    finished: int
    errors: int
    tokens: int
    reward: float | None  # The mean of the rewards that became final.
    queued: int
    in_flight: int
    workers: int
    scored: int = 0  # How many rewards `reward` is the mean of.


class Mark(msgspec.Struct, frozen=True, gc=False):
    """An event of the whole pool."""

    at: float
    what: Literal["update_began", "update_ended", "worker_joined", "worker_left", "worker_lost"]
    subject: str  # The run or the worker.
    detail: str = ""  # The policy version, or the cause of a loss.


class Totals(msgspec.Struct):
    """Since the broker started."""

    statuses: dict[str, int] = {}
    errors: dict[str, int] = {}  # By kind, with the `ok` rollouts whose group reward then failed.
    retries: int = 0  # Attempts after a rollout's first.
    replayed_calls: int = 0
    tokens: int = 0
    rewarded: int = 0
    reward_sum: float = 0.0

    def final_statuses(self) -> dict[str, int]:
        """As the traces have them. `statuses` is not corrected, since a counter may only rise."""
        ok, errors = self.statuses.get("ok", 0), self.statuses.get("error", 0)
        late = max(0, sum(self.errors.values()) - errors)
        return self.statuses | {"ok": ok - late, "error": errors + late}


Limit = Literal[
    "no_workers",
    "model_stalled",
    "client",
    "worker_cpu",
    "held",
    "cache",
    "sandboxes",
    "queue",
    "setup",
    "model",
    "tools",
    "scoring",
    "overhead",
]


class Bottleneck(msgspec.Struct, frozen=True):
    limit: Limit
    sentence: str
    shares: dict[str, float]  # Of rollout time, by part. They add up to 1.
    mean_s: float  # Of one rollout, from the queue to its outcome.
    rollouts: int
