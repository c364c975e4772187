"""What the broker knows of one node's room for sandboxes, and of what the node has prepared."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from rollpool_protocol.messages import wire

_REMEMBERED = 10_000


class Prepared(NamedTuple):
    at: float
    took_s: float


@dataclass(slots=True, eq=False)
class SandboxNode:
    """It is worked out from the leases, and is only a guide: the node keeps its own budget.

    So nothing breaks if the node has evicted a snapshot, or a new broker has forgotten one.
    """

    offer: wire.SandboxOffer
    hello: wire.WorkerHello  # Of any of its workers.
    memory_used: int = 0
    starting: dict[int, float] = field(default_factory=dict)  # By lease, since when.
    preparing: dict[int, tuple[bytes, float]] = field(default_factory=dict)  # Likewise, with keys.
    prepared: OrderedDict[bytes, Prepared] = field(default_factory=OrderedDict)

    @property
    def memory_free(self) -> int:
        return max(0, self.offer.memory_bytes - self.memory_used)

    @property
    def can_start(self) -> bool:
        return len(self.starting) < 2 * max(1, self.offer.cpus)

    def can_prepare(self, key: bytes) -> bool:
        return len(self.preparing) < max(2, self.offer.cpus) and not self.is_preparing(key)

    def is_preparing(self, key: bytes) -> bool:
        return any(key == other for other, _ in self.preparing.values())

    def add(self, lease: int, task: wire.WireTask, now: float) -> None:
        self.memory_used += (needs := task.needs).memory_bytes
        if needs.key and (needs.key not in self.prepared or task.rollout_index == wire.PREPARATION):
            self.preparing[lease] = needs.key, now
        else:
            self.starting[lease] = now

    def note_started(self, lease: int, now: float) -> None:
        """A lease that fails counts as well, so that siblings do not fail one after another."""
        self.starting.pop(lease, None)
        if preparing := self.preparing.pop(lease, None):
            self.prepared.setdefault(preparing[0], Prepared(now, now - preparing[1]))
            if len(self.prepared) > _REMEMBERED:
                self.prepared.popitem(last=False)
