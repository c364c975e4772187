"""What one sandbox holds of its node: memory for its whole life, and CPUs only as it uses them."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager

from rollpool_episode.api.runtime import Sandbox
from rollpool_episode.errors import InfrastructureError
from rollpool_worker.runtimes.budget import Amounts, NodeBudget
from rollpool_worker.runtimes.init_channel import InitChannel

_UNKNOWN_PROGRAM_MILLICPUS = 250
_FIRST_SAMPLE_S, _LONGEST_SAMPLE_S = 0.25, 2.0
_GUESS_WEIGHT_S, _MEAN_OVER_S = 1.0, 20.0


class _Siblings:
    """One attempt's sandboxes. They may depend on each other, so none waits for another's share."""

    def __init__(self) -> None:
        self.admitted = self.with_cpus = 0
        self.turn = asyncio.Lock()


_by_lease = weakref.WeakValueDictionary[int, _Siblings]()


class NodeShare:
    """A command in the foreground reserves the sandbox's `cpus`. All other use is measured.

    `waiting` surrounds each wait for CPUs.
    """

    def __init__(
        self,
        budget: NodeBudget,
        sandbox: Sandbox,
        lease: int,
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.is_admitted = False
        self._budget, self._need, self._waiting = budget, Amounts.of(sandbox), waiting
        self._mean = 0.0  # Of its recent use outside the foreground, in thousandths of a CPU.
        self._counted = 0  # As much of that as the node's budget now holds.
        self._commands = self._turns = 0
        self._has_cpus = False
        self._siblings = _by_lease.setdefault(lease, _Siblings())
        self._sampling: asyncio.Task[None] | None = None

    async def admit(self, runs_program: bool, at_once: bool = False) -> None:
        async with self._siblings.turn:
            if at_once or self._siblings.admitted:
                self._budget.memory.change(held=self._need.memory_bytes)
            else:
                await self._budget.admit(self._need.memory_bytes)
        self._siblings.admitted += 1
        self.is_admitted = True
        if runs_program:  # Until it is measured, or a thousand would start before the first was.
            self._mean = self._need.millicpus or _UNKNOWN_PROGRAM_MILLICPUS
            self._count()

    def measure(self, channel: InitChannel) -> None:
        self._sampling = asyncio.create_task(self._sample(channel))

    def release(self) -> None:
        if self._sampling is not None:
            self._sampling.cancel()
        if self.is_admitted:
            self.is_admitted, self._mean = False, 0
            self._siblings.admitted -= 1
            self._count()
            self._budget.memory.change(held=-self._need.memory_bytes)

    @contextlib.asynccontextmanager
    async def foreground(self) -> AsyncIterator[None]:
        """Hold the sandbox's CPUs. Its commands that run side by side share them."""
        cpus, need, siblings = self._budget.cpus, self._need.millicpus, self._siblings
        if not (need and self.is_admitted):
            yield
            return
        self._commands += 1
        try:
            self._count()
            async with siblings.turn:
                if siblings.with_cpus:
                    cpus.change(held=0 if self._has_cpus else need)
                elif not cpus.take_at_once(need):
                    with self._waiting():
                        await cpus.take(need)
                siblings.with_cpus += not self._has_cpus
                self._has_cpus = True
            yield
        finally:
            self._commands -= 1
            self._turns += 1
            if self._has_cpus and not self._commands:
                self._has_cpus = False
                siblings.with_cpus -= 1
                cpus.change(held=-need)
            self._count()

    def _count(self) -> None:
        counted = 0 if self._commands else round(self._mean)  # A reservation covers it all.
        self._budget.cpus.change(measured=counted - self._counted)
        self._counted = counted

    async def _sample(self, channel: InitChannel) -> None:
        pause_s, weight_s, used_ms = _FIRST_SAMPLE_S, _GUESS_WEIGHT_S, 0
        with contextlib.suppress(InfrastructureError):
            while True:
                began, turns, before_ms = time.monotonic(), self._turns, used_ms
                await asyncio.sleep(pause_s)
                used_ms = await channel.ask("cpu_time")
                if self._commands or turns != self._turns:  # It cannot be told from theirs.
                    pause_s = _FIRST_SAMPLE_S
                    continue
                seconds, pause_s = time.monotonic() - began, min(2 * pause_s, _LONGEST_SAMPLE_S)
                weight_s = max(seconds, min(weight_s + seconds, _MEAN_OVER_S))
                use = min(max(0, used_ms - before_ms) / seconds, self._budget.cpus.whole)
                self._mean += (use - self._mean) * seconds / weight_s
                self._count()
