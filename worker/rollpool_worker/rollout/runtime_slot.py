"""A rollout's runtime from admission to removal."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import re
import shutil
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rollpool_episode.api.named_agents import LOOPS
from rollpool_episode.api.runtime import Process, Result, Runtime, Sandbox
from rollpool_episode.api.seats import MAIN
from rollpool_episode.errors import InfrastructureError, describe, user_traceback
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages.events import Artifact, ErrorCode, Outcome
from rollpool_worker.faults import Fault
from rollpool_worker.rollout import snapshots
from rollpool_worker.rollout.blame import Damage
from rollpool_worker.rollout.parts import RUNTIME, Part, Teardown
from rollpool_worker.rollout.runtime_handle import RuntimeHandle
from rollpool_worker.runtimes.base import LocalRuntime
from rollpool_worker.runtimes.building import built
from rollpool_worker.runtimes.choice import choose
from rollpool_worker.runtimes.folders import Folders
from rollpool_worker.runtimes.node_share import NodeShare
from rollpool_worker.usercode.clock import Expired, Scope

if TYPE_CHECKING:
    from rollpool_worker.rollout.context import RolloutContext

_LEAST_STOP_S = 120.0
_LEAST_FREE_BYTES = 1 << 20
_NO_SANDBOX = (
    "the agent runs commands on the 'subprocess' runtime, which is no sandbox: they can do all "
    "that the worker's user can. Use the runtime 'bubblewrap', 'docker' or 'apptainer'."
)


class RuntimeSlot(Part):
    """One of a rollout's runtimes: chosen at once, started on first use, and stopped at teardown.

    `mark` notes which processes exist, and `sweep` kills those started since, so that nothing
    of the agent's is still running when it is scored.
    """

    order = RUNTIME

    def __init__(
        self,
        rollout: RolloutContext,
        first: RuntimeSlot | None = None,
        sandbox: Sandbox | None = None,
    ) -> None:
        """`first` is the seat's own runtime, if this is a further one."""
        self._rollout, self._node = rollout, rollout.services.sandbox_node
        self._first = first or self
        self._number = sum(isinstance(part, RuntimeSlot) for part in rollout.parts) if first else 0
        agent = rollout.job.agent
        if sandbox is not None:  # The agent's settings are for the agent's own sandbox.
            agent = agent.model_copy(update={"sandbox": None})
        try:
            self.runtime, self.sandbox = choose(agent, sandbox or rollout.task.sandbox, self._node)
        except UsageError as error:
            raise rollout.end(Fault("runtime", str(error), ErrorCode.UNFIT)) from None
        self._local = self.runtime if isinstance(self.runtime, LocalRuntime) else None
        ask = partial(rollout.services.core.ask_for_folder, rollout.attempt)
        self.folders = Folders(self._node, ask)
        if self._local is not None:
            self._local.folders = self.folders
            self._local.hide(rollout.job.plan.packages)
            self._local.programs = rollout.job.programs
            earlier = rollout.assign.attempt > 1 or rollout.recorder.history.interruptions
            self._local.is_retry = bool(earlier or rollout.wire_task.history_lost)
        self._fault: Fault | None = None
        self.artifacts: dict[str, Artifact] = first.artifacts if first else {}
        self.damage: Damage = first.damage if first else Damage(rollout)
        self._oom_kills = _oom_kills()
        self.processes: list[Process] = []  # Started since `mark`, on a user's own runtime.
        is_playing = rollout.seat != MAIN or rollout.timing.stage == "rollout"
        self.agent_is_playing = is_playing and first is None
        self._opening: asyncio.Task[None] | None = None
        self.share = NodeShare(self._node.budget, self.sandbox, rollout.attempt.lease, self.waiting)
        self._is_prepared = rollout.job.plan.prepares and sandbox is None
        self._to_build = None if self.sandbox.image else self.sandbox.build
        self._in_use = contextlib.AsyncExitStack()  # Keeps what it starts from in the node's cache.
        self._start_tried = self.is_open = self._is_for_snapshot = False
        self.handle = cast(Runtime, RuntimeHandle(self))
        rollout.teardowns.insert(0, Teardown(self._close, _LEAST_STOP_S))

    def another(self, sandbox: Sandbox | None) -> RuntimeSlot:
        """One more runtime of the rollout's, which the agent has not touched."""
        self._rollout.add_part(slot := RuntimeSlot(self._rollout, self._first, sandbox))
        return slot

    def for_preparing(self) -> RuntimeSlot:
        """A runtime in which to make this one's snapshot."""
        slot = RuntimeSlot(self._rollout, self._first)
        slot.sandbox = snapshots.for_preparing(self.sandbox)
        slot.artifacts = {}  # Only one of its many rollouts would have them.
        slot._is_for_snapshot, slot._is_prepared, slot._number = True, False, -1 - self._number
        return slot

    async def freeze(self, into: Path) -> int:
        assert self._local is not None
        with self.catching_faults():
            return await self._local.freeze(into)

    async def close_now(self) -> None:
        """Stop it before the teardown. A cancellation leaves the rest to the teardown."""
        await self._close(Scope(self._rollout.services.clock))

    async def make_ready(self) -> None:
        """Make the snapshot, or get the image, that it would start from."""
        with self._rollout.scope.paused():
            await self._guarded(self._provide)
        self.check()

    async def open(self) -> Runtime:
        """Start the runtime once. That has a deadline of its own, so the caller's is paused."""
        if not self.is_open:
            if self._opening is None:
                self._opening = self._rollout.services.spawn(self._guarded(self._start))
            with self._rollout.scope.paused():
                await asyncio.shield(self._opening)
        self.check()
        return self.handle

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Charge a wait for the node to no deadline, or the node's load would change rewards."""
        rollout, began = self._rollout, time.monotonic()
        waits, stage = rollout.timing.sandbox_waits, rollout.timing.stage
        with rollout.services.clock.paused(rollout.attempt.lease):
            yield
        waits[stage] = waits.get(stage, 0.0) + time.monotonic() - began

    def check(self) -> None:
        if self._fault is not None:
            raise self._fault

    def report(self, outcome: Outcome) -> None:
        outcome.artifacts = self.artifacts
        if (ending := self.damage.ending) and outcome.status == "ok" and not outcome.stop_detail:
            outcome.stop_reason, outcome.stop_detail = ending.reason, ending.detail

    def check_node(self, was_killed: bool) -> None:
        """Fail if something that went wrong in the sandbox may be for want of disk or memory."""
        if self.is_open and self._local is not None:
            if shutil.disk_usage(self._node.folder).free < _LEAST_FREE_BYTES:
                self._fail(f"the node's disk is full, at {self._node.folder}")
            elif was_killed and _oom_kills() > self._oom_kills:
                self._fail("a program was killed while the node was out of memory")

    async def before_agent(self) -> None:
        self.agent_is_playing = self._first is self
        await self.mark()

    async def finalize(self) -> None:
        self.agent_is_playing = False
        await self.sweep()
        if self.is_open and self._local is not None:
            with self.catching_faults():
                await self._local.reclaim()

    async def mark(self) -> None:
        self.processes.clear()
        if self.is_open and self._local is not None:
            with self.catching_faults():
                await self._local.mark()

    async def sweep(self) -> None:
        with self.catching_faults():
            if self.is_open and self._local is not None:
                await self._local.sweep()
            while self.processes:
                await self.processes.pop().stop()

    async def _close(self, scope: Scope) -> None:
        try:
            if self._opening is not None and not self._opening.done():
                self._opening.cancel()
                await asyncio.wait([self._opening])
            if self._start_tried:
                await self._call(scope, self.runtime.stop)
                self._start_tried = False
        finally:
            self.share.release()
            await self._in_use.aclose()

    def note_result(self, command: Sequence[str], result: Result) -> None:
        if self._rollout.results is not None:
            self._rollout.results.append((" ".join(map(str, command)), result))

    def note_command(self) -> None:
        if self.agent_is_playing and self._rollout.job.agent.runtime == "subprocess":
            self._rollout.notify_once(_NO_SANDBOX)

    @contextlib.contextmanager
    def catching_faults(self) -> Iterator[None]:
        """Make a fault of the runtime the rollout's outcome, whoever catches the exception."""
        try:
            yield
        except Fault:
            raise
        except InfrastructureError as error:
            self._fail(str(error))
            raise
        except Exception as error:
            is_outage = isinstance(error, ConnectionError | TimeoutError)
            if isinstance(error, OSError) and not is_outage:
                self.damage.note_file_error(error)
            if isinstance(error, OSError | ValueError | TypeError) and not is_outage:
                raise  # A bad path or command, which may be the agent's.
            self._fail(f"the runtime failed: {user_traceback(error)}")
            raise InfrastructureError(describe(error)) from error

    def fail(self, fault: Fault) -> None:
        self._fault = self._fault or fault
        self._rollout.end(self._fault)

    def _fail(self, message: str) -> None:
        self.fail(Fault("runtime", message))

    async def _guarded(self, step: Callable[[Scope], Awaitable[None]]) -> None:
        seconds = self._rollout.timeout("setup")
        try:
            with Scope(self._rollout.services.clock, seconds) as scope:
                await step(scope)
        except Expired:
            self._fail(f"the runtime did not start in {seconds:g} s (timeout 'setup')")
        except Fault as fault:
            self.fail(fault)
        except (InfrastructureError, UsageError) as error:
            self._fail(str(error))
        except Exception as error:
            self._fail(f"the runtime did not start: {user_traceback(error)}")

    async def _provide(self, scope: Scope) -> None:
        if (local := self._local) is not None:
            self._start_tried = True
            local.folder.mkdir(parents=True)
            if self._to_build is not None:
                image = await self._in_use.enter_async_context(built(local, self._to_build))
                self.sandbox = self.sandbox.model_copy(update={"image": image})
            await local.provide(self.sandbox)
            if self._is_prepared and self._first is not self and self._first._local is not None:
                local.snapshot = self._first._local.snapshot
            elif self._is_prepared and local.has_snapshots:
                with scope.paused():  # `prepare` has a deadline of its own.
                    snapshot = snapshots.snapshot(self._rollout, self, local)
                    local.snapshot = await self._in_use.enter_async_context(snapshot)

    async def _start(self, scope: Scope) -> None:
        rollout, local = self._rollout, self._local
        await self._provide(scope)
        async with contextlib.AsyncExitStack() as turn:
            if local is not None:
                with scope.paused():
                    if local.is_on_node:
                        with self.waiting():
                            await self._admit()
                            await turn.enter_async_context(self._node.turn_to_start())
                    else:
                        await local.rent(self._name(), self.sandbox)
            self._start_tried = True
            await self._call(scope, self.runtime.start, self._name(), self.sandbox)
        if local is not None and self.share.is_admitted:
            self.share.measure(local.channel)
        if self._is_prepared and not (local and local.snapshot):
            with scope.paused():
                await snapshots.run_prepare(rollout, self)
            if local is not None:
                await local.sweep()
        self.is_open = True
        if self._first is self and rollout.job.sandbox_offer is not None:
            rollout.services.core.report_started(rollout.attempt)

    def _admit(self) -> Awaitable[None]:
        job = self._rollout.job
        runs_program = self._first is self and job.agent.harness not in LOOPS
        # A seat may wait for this snapshot while its rollout holds the memory that is needed.
        return self.share.admit(runs_program, at_once=self._is_for_snapshot and bool(job.seats))

    def _call(self, scope: Scope, method: Callable[..., Any], *arguments: object) -> Awaitable[Any]:
        return self._rollout.services.user.call(
            self._rollout.attempt.lease, scope, method, *arguments
        )

    def _name(self) -> str:
        rollout = self._rollout
        parts = repr((rollout.id, rollout.job.labels.taskset)).encode(), rollout.job.labels.agent
        seat = b"" if rollout.seat == MAIN else rollout.seat.encode()
        name = hashlib.sha256(b"".join([*parts, rollout.wire_task.row, seat])).hexdigest()[:20]
        return f"{name}-{self._number}" if self._number else name


def _oom_kills() -> int:
    """How many processes the kernel has killed for want of memory. Only Linux says."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"oom_kill (\d+)", Path("/proc/vmstat").read_bytes()):
            return int(found[1])
    return 0
