"""A node's CPUs and memory, shared out among the sandboxes of all its workers.

For each resource, a worker publishes one file: what it holds, what its sandboxes are measured to
use besides, and what it has waited longest for. It writes its claim first and then reads the
others', so two that race cannot both win, and no lock is held that a frozen worker could keep. The
node removes a dead worker's files.
"""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from rollpool_episode.api.runtime import Sandbox
from rollpool_protocol.errors import UsageError
from rollpool_worker.process import resources
from rollpool_worker.runtimes.leftovers import CLAIMS

_MEMORY_SHARE = 0.8  # The rest is for the workers themselves.
_BUSY = 0.8  # Of the CPUs. What is measured comes in bursts, which need the rest.
_RECHECK_S = 0.01


class Amounts(NamedTuple):
    millicpus: int
    memory_bytes: int

    @classmethod
    def of(cls, sandbox: Sandbox) -> "Amounts":
        return cls(round((sandbox.cpus or 0) * 1000), sandbox.memory_bytes or 0)


def measure() -> Amounts:
    def slurm(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdigit() else 0

    cpus, memory = resources.cpu_limit(), resources.memory_limit()
    cpus = min(cpus, slurm("CPUS_PER_TASK") or slurm("CPUS_ON_NODE") or cpus)
    allocated_mib = slurm("MEM_PER_NODE") or slurm("MEM_PER_CPU") * cpus
    memory = min(memory, allocated_mib << 20 or memory)
    return Amounts(cpus * 1000, int(memory * _MEMORY_SHARE))


class _Claim(NamedTuple):
    held: int
    measured: int
    waiting: list[tuple[float, int]]  # Since when, and for how much.


class Resource:
    """One worker's claims on one of the node's resources, of which there is `whole`."""

    def __init__(self, folder: Path, worker: str, whole: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.whole, self._own = whole, folder / worker
        self._held = self._measured = 0
        self._waiting: list[tuple[float, int]] = []
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    def take_at_once(self, need: int) -> bool:
        return not need or (not self._waiting and self._try(time.monotonic(), need))

    async def take(self, need: int) -> None:
        """Wait for a share. Shares go in order, so small ones cannot starve a large one."""
        self._waiting.append(ticket := (time.monotonic(), need))
        try:
            async with self._turn:
                self._publish()
                while (began := time.monotonic()) and not self._try(*ticket):
                    self._freed.clear()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_pause_after(began)):
                            await self._freed.wait()
        finally:
            self._waiting.remove(ticket)
            self._publish()

    def change(self, held: int = 0, measured: int = 0) -> None:
        """Add to the claim without waiting or, with negative amounts, give some of it back."""
        if held or measured:
            self._held += held
            self._measured += measured
            self._publish()
            self._freed.set()

    def is_busy(self) -> bool:
        claims = self._claims()
        is_wanted = any(claim.waiting for claim in claims)
        return is_wanted or sum(claim.measured for claim in claims) >= _BUSY * self.whole

    def _try(self, since: float, need: int) -> bool:
        if not self._fits(since, need, need):
            return False
        self._held += need
        self._publish()
        if self._fits(since, need, 0):
            return True
        self._held -= need
        self._publish()
        return False

    def _fits(self, since: float, need: int, more: int) -> bool:
        claims = self._claims()
        ahead = (wanted for claim in claims for began, wanted in claim.waiting if began < since)
        # Measured use counts in whole shares, and never keeps the only claimant out: the programs
        # that cause it may be waiting for that very command.
        measured = round(sum(claim.measured for claim in claims) / need) * need
        held = sum(claim.held for claim in claims) + sum(ahead) + more
        return held + min(measured, self.whole - need) <= self.whole

    def _claims(self) -> list[_Claim]:
        claims = [_Claim(self._held, self._measured, self._waiting[:1])]
        for path in self._own.parent.iterdir():
            if path != self._own and not path.suffix:
                with contextlib.suppress(FileNotFoundError):
                    claims.append(_Claim(*json.loads(path.read_bytes())))
        return claims

    def _publish(self) -> None:
        draft = self._own.with_suffix(".draft")
        draft.write_text(json.dumps([self._held, self._measured, self._waiting[:1]]))
        draft.replace(self._own)


def _pause_after(began: float) -> float:
    """A look reads every worker's file, so on a large node the looks are further apart."""
    return max(_RECHECK_S, 20 * (time.monotonic() - began))


class NodeBudget:
    """One worker's claims on the node's CPUs and memory."""

    def __init__(self, node_folder: Path, worker: str) -> None:
        self.whole = measure()
        self.cpus = Resource(node_folder / CLAIMS / "cpus", worker, self.whole.millicpus)
        self.memory = Resource(node_folder / CLAIMS / "memory", worker, self.whole.memory_bytes)
        self._admitting = asyncio.Lock()

    def check(self, need: Amounts) -> None:
        texts = "{:g} CPUs", "{:,.0f} bytes of memory"
        for text, unit, wanted, most in zip(texts, (1000, 1), need, self.whole, strict=True):
            if wanted > most:
                raise UsageError(
                    f"the sandbox needs {text.format(wanted / unit)}, and this node has "
                    f"{text.format(most / unit)} for all of its sandboxes. Ask for less in the "
                    "agent's sandbox, or use a larger node."
                )

    async def admit(self, memory_bytes: int) -> None:
        """Wait until the CPUs have time for one more sandbox, and take its memory."""
        async with self._admitting:
            while (began := time.monotonic()) and self.cpus.is_busy():
                await asyncio.sleep(_pause_after(began))
            if not self.memory.take_at_once(memory_bytes):
                await self.memory.take(memory_bytes)
