"""The context of any agent but the main one: a judge, a simulated user or a second player."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rollpool_episode.api.runtime import Runtime, Sandbox
from rollpool_episode.trace.trace import Trace
from rollpool_worker.rollout.context import RolloutContext
from rollpool_worker.rollout.recorder import Recorder
from rollpool_worker.tools.bash.toolset import BashHarness, Terminal
from rollpool_worker.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from rollpool_worker.rollout.runtime_slot import RuntimeSlot


class SecondarySeat(RolloutContext):
    """A seat with its own agent, limits and log, which harnesses treat like any other rollout."""

    def __init__(
        self,
        main: RolloutContext,
        seat: str,
        recorder: Recorder,
        *,
        task_tools: bool = False,
        shell: bool = False,
        own_runtime: bool = False,
    ) -> None:
        super().__init__(main.services, main.job.seats[seat], main.attempt, main.assign, recorder)
        self.seat, self.own_runtime, self._main = seat, own_runtime, main
        self.timing, self.states = main.timing, main.states
        self.kept_turns = main.kept_turns
        self.teardowns, self.unrepeatable_calls = main.teardowns, main.unrepeatable_calls
        self.toolbox, self._terminal = Toolbox(), Terminal()
        if task_tools:
            self.toolbox.offer_tools_of(main.toolbox, but=BashHarness)
        if shell or self.job.agent.harness == "bash":
            self.toolbox.offer(BashHarness())
        self.set_task(main.task)

    def trace_so_far(self) -> Trace:
        return self._main.trace_so_far()

    def episode(self, caller: RolloutContext) -> object:
        return self._main.episode(caller)

    def runtime_slot(self) -> RuntimeSlot:
        if not self.own_runtime:
            self.slot = self._main.runtime_slot()
        return super().runtime_slot()

    async def open_runtime(self, sandbox: Sandbox | None = None) -> Runtime:
        with self.scope.paused():  # A shared runtime pauses only the main agent's scope.
            return await super().open_runtime(sandbox)

    def _supply(self, wanted: type) -> object:
        return self._terminal if wanted is Terminal else super()._supply(wanted)
