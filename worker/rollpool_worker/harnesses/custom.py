"""Running an `rp.Harness`, which reaches the model through the interception server."""

import asyncio
import copy
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib import import_module
from typing import Any

from rollpool_episode import json_text
from rollpool_episode.api.command import Command, split
from rollpool_episode.api.harness import Harness
from rollpool_episode.errors import describe, outage_code, user_traceback
from rollpool_episode.trace.history import Message
from rollpool_protocol.errors import UsageError
from rollpool_worker.faults import Ending, Fault, Halt
from rollpool_worker.harnesses import program, prompts
from rollpool_worker.harnesses.prompts import NextTurn
from rollpool_worker.interception import start_server
from rollpool_worker.rollout.blame import AGENT_FAILED, blame_policy
from rollpool_worker.rollout.call_order import run_in_order
from rollpool_worker.rollout.context import RolloutContext
from rollpool_worker.rollout.services import Services
from rollpool_worker.usercode.clock import Scope
from rollpool_worker.usercode.loop_bridge import LoopBridge, running_loop

# A harness that has been refused a call gets this long to wind up, and is then ended.
_GRACE_S = 3.0


async def run_custom(
    harness: Harness, rollout: RolloutContext, opening: list[Message], next_turn: NextTurn
) -> None:
    services, scope = rollout.services, rollout.scope
    with scope.paused():
        server = await services.shared(start_server)
        # A program needs no OpenAI client, which is big.
        is_program = type(harness).run is Command.run or isinstance(rollout.job.agent.harness, str)
        client = None if is_program else await services.shared(_start_client)
    loop = asyncio.get_running_loop()
    rollout.on_end = partial(loop.call_later, _GRACE_S, _end, scope)
    async with server.admit(rollout) as secret:
        bridge = LoopBridge("its harness has ended", rollout.end)
        context = HarnessHandle(
            rollout, opening, next_turn, server.base_url, server.port, secret, bridge, client
        )
        try:
            await services.user.call(rollout.attempt.lease, scope, harness.run, context)
        except (Exception, SystemExit) as error:
            if ending := _ending_for(rollout, error):
                raise rollout.end(ending) from None
            raise
        finally:
            rollout.on_end = None
            await bridge.close()


def _ending_for(rollout: RolloutContext, error: BaseException) -> Ending | None:
    """How a harness's exception ends the rollout, or None if it is an error like any other."""
    if rollout.ending or rollout.last_refusal:
        return None
    if isinstance(error, program.ProgramFailed):
        detail = str(error)
    elif isinstance(error, Fault | Halt | UsageError | MemoryError) or outage_code(error):
        return None
    elif rollout.budget.running and "Timeout" in type(error).__name__:
        return Fault("model", f"it gave up while a model call was under way: {describe(error)}")
    else:
        detail = f"the harness raised {user_traceback(error)}"
    if rollout.unserved:
        return Fault("harness", f"its last request was refused: {rollout.unserved}. Then {detail}")
    return blame_policy(rollout, AGENT_FAILED, detail)


def _end(scope: Scope) -> None:
    if not scope.expired:  # A second cancellation would cut its cleaning up short.
        scope.expire()


async def _start_client(services: Services) -> object:
    url = (await services.shared(start_server)).base_url
    sdk = await asyncio.to_thread(import_module, "rollpool_worker.harnesses.sdk")
    return await asyncio.to_thread(sdk.new_async_client, url)


class HarnessHandle:
    """The `rp.HarnessContext` of one run of a harness. In a `def`, its methods block."""

    def __init__(
        self,
        rollout: RolloutContext,
        opening: list[Message],
        next_turn: NextTurn,
        base_url: str,
        port: int,
        secret: str,
        bridge: LoopBridge,
        shared_client: Any,
    ) -> None:
        self.task, self.model = rollout.task, rollout.job.agent.model
        self.messages = copy.deepcopy(opening)
        self.tools = copy.deepcopy(rollout.toolbox.schemas())
        self.base_url, self.api_key, self._port = base_url, secret, port
        self._rollout, self._next_turn = rollout, next_turn
        self._bridge, self._shared_client = bridge, shared_client

    @cached_property
    def client(self) -> Any:
        from rollpool_worker.harnesses import sdk

        if (loop := running_loop()) is None:
            return sdk.blocking_client(self.base_url).with_options(api_key=self.api_key)
        # A connection belongs to one loop, and a `def run` may have started its own.
        if loop is self._bridge.loop and self._shared_client is not None:
            return self._shared_client.with_options(api_key=self.api_key)
        return sdk.new_async_client(self.base_url).with_options(api_key=self.api_key)

    def call_tool(self, tool_call_id: str) -> Any:
        return self._bridge.run("call_tool", partial(self._call_tool, tool_call_id))

    def open_runtime(self) -> Any:
        return self._bridge.run("open_runtime", self._rollout.open_runtime)

    def environment(self) -> Any:
        return self._bridge.run("environment", self._environment)

    def run_program(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None, acp: bool = False
    ) -> Any:
        work = partial(self._run_program, split(command), env or {}, acp)
        return self._bridge.run("run_program", work)

    async def _call_tool(self, tool_call_id: str) -> dict[str, Any]:
        rollout = self._rollout
        history = rollout.recorder.history
        for call in reversed(history.played):
            requests = history.message(history.calls[call].reply).get("tool_calls") or ()
            for position, request in enumerate(requests):
                if request["id"] == tool_call_id:
                    run = await run_in_order(rollout, call, position, request)
                    message: dict[str, Any] = json_text.decode(history.tool_runs[run].body)
                    return message
        raise KeyError(f"the model has made no tool call with the id {tool_call_id!r}")

    async def _environment(self) -> dict[str, str]:
        runtime = await self._rollout.open_runtime()
        origin = await runtime.reach(self._port)
        return await program.prepare(self._rollout, runtime, origin, self.api_key, self.messages)

    async def _run_program(self, command: list[str], env: Mapping[str, str], acp: bool) -> None:
        rollout, secret = self._rollout, self.api_key
        runtime, ours = await rollout.open_runtime(), await self._environment()
        text = prompts.as_text(self.messages)
        command = [command[0], *(text if word == "{prompt}" else word for word in command[1:])]
        talk: program.Talk = program.wait_for_exit
        if acp:
            with rollout.scope.paused():
                module = await asyncio.to_thread(import_module, "rollpool_worker.harnesses.acp")
            server = program.mcp_server(ours["ANTHROPIC_BASE_URL"], secret)
            talk = partial(
                module.converse, rollout, runtime, server, self.messages, self._next_turn
            )
        await program.run(rollout, command, ours | dict(env), secret, talk)
