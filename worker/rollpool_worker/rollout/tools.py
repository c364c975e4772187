"""Running one tool call. Whatever the model did wrong, it is told, and plays on."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic_core import from_json

from rollpool_episode import jsontext
from rollpool_episode.errors import InfrastructureError, describe, user_traceback
from rollpool_episode.settings import too_deep
from rollpool_protocol.events import ToolRun
from rollpool_protocol.text import shorten
from rollpool_worker.clock import Expired, Scope
from rollpool_worker.faults import Fault
from rollpool_worker.outputs import Output, bad_arguments, chat_content, mistake, output_of, within
from rollpool_worker.placement.keeper import Keeper, ToolsetDown
from rollpool_worker.rollout.play import Play
from rollpool_worker.signatures import Tool
from rollpool_worker.toolbox import Mounted

_Work = Callable[[Scope], Awaitable[Output]]


async def run_tool(
    play: Play, call: int, position: int, request: dict[str, Any], structured: bool = False
) -> int:
    """The number of the tool run that answers one of a reply's tool calls.

    `call` is negative for a program's own call, which no reply asked for. `structured` keeps a
    structured result beside the message.
    """
    if play.ending is not None:
        raise play.ending
    recorder, function = play.recorder, request["function"]
    history, recorded = recorder.history, recorder.recorded_run(call, position)
    if (mounted := play.toolbox.tools.get(function["name"])) is None:
        name, offered = shorten(function["name"], 100), ", ".join(play.toolbox.tools) or "none"
        output = mistake(f"there is no tool named {name!r}. The tools are: {offered}")
    elif isinstance(work := _bind(play, mounted, function["arguments"]), Output):
        output = work
    elif mounted.tool.repeatable:
        output = await _invoke(play, mounted, work)
        if call < 0 and len(history.calls) > history.earlier_calls:
            recorded = None  # This attempt has gone live, so the record may be of another episode.
    elif recorded is not None:
        recorder.owed.discard((call, position))
        return recorded
    else:
        output = await _invoke_once(play, mounted, work, call, position)

    output = within(play.job.limits, output)
    content = chat_content(output)
    body = jsontext.encode({"role": "tool", "content": content, "tool_call_id": request["id"]})
    if recorded is not None:
        # The tool ran again to rebuild its state. The model sees what it saw before.
        before = history.tool_runs[recorded]
        is_strict = play.job.agent.replay == "strict"
        if before.failed == output.failed and (not is_strict or before.body == body):
            return recorded
    kept = output.structured if structured else None
    return recorder.tool_run(ToolRun(call, position, output.failed, body, kept))


def _bind(play: Play, mounted: Mounted, text: str) -> _Work | Output:
    """The call, ready to run, or what is wrong with it."""
    tool, limits, data = mounted.tool, play.job.limits, text.strip().encode() or b"{}"
    try:
        if isinstance(tool, Tool):
            arguments = play.services.user.inline(play.attempt.lease, play.scope, tool.bind, data)
        elif not isinstance(from_json(data, allow_inf_nan=False), dict):
            return mistake(f"bad arguments for {tool.name}: Input should be an object")
    except Exception as error:
        return bad_arguments(tool.name, error)
    deep = limits.nesting
    if jsontext.may_nest_beyond(data, deep) and jsontext.nested_beyond(from_json(data), deep):
        return mistake(too_deep("the argument", limits))
    if mounted.keeper is not None:
        return partial(_call_elsewhere, play, mounted.keeper, tool.name, data)
    assert isinstance(tool, Tool)
    return partial(_call_here, play, mounted.toolset, tool, arguments)


async def _call_here(
    play: Play, toolset: object, tool: Tool, arguments: dict[str, Any], scope: Scope
) -> Output:
    sooner = scope if scope.at < play.scope.at else play.scope
    return output_of(await play.call(tool.method, toolset, sooner, arguments))


async def _call_elsewhere(
    play: Play, keeper: Keeper, name: str, arguments: bytes, scope: Scope
) -> Output:
    if not keeper.is_ready:
        stage = play.scope
        stage.pause()  # A restart uses up none of the agent's time.
        scope.pause()
        try:
            await keeper.make_ready(play.timeout("setup"))
        finally:
            stage.resume()
            scope.resume()
    return await keeper.connection.call(play, name, arguments)


async def _invoke(play: Play, mounted: Mounted, work: _Work) -> Output:
    name, seconds = mounted.tool.name, play.timeout("tool")
    try:
        try:
            with Scope(play.services.clock, seconds) as scope:
                return await work(scope)
        except Expired:
            if mounted.keeper is not None:
                await mounted.keeper.overran(seconds)
            return mistake(f"{name} did not finish in {seconds:g} s")
    except ToolsetDown as down:
        raise play.end(Fault("tool", f"{name}: {down}")) from None
    except InfrastructureError as error:
        raise play.end(Fault("tool", f"{name}: {user_traceback(error)}")) from None
    except Fault as fault:  # Of the runtime that the tool asked for.
        raise play.end(fault) from None
    except BaseException as error:
        task = asyncio.current_task()
        if isinstance(error, GeneratorExit) or task is None or task.cancelling():
            raise
        return mistake(describe(error))


async def _invoke_once(
    play: Play, mounted: Mounted, work: _Work, call: int, position: int
) -> Output:
    owed = play.recorder.owed
    # A program's own call may be an earlier attempt's, with arguments that came out differently.
    if (call, position) in owed or (call < 0 and owed) or play.wire.history_lost:
        name = mounted.tool.name
        message = f"the unrepeatable tool {name} may have run in an attempt that was lost"
        raise play.end(Fault("tool", message, "unrepeatable"))
    scope = play.scope
    play.unrepeatable += 1
    try:
        play.recorder.intend(call, position)
        scope.pause()  # The broker may be away, which is no fault of the agent's.
        try:
            await play.stored()
        finally:
            scope.resume()
        return await _invoke(play, mounted, work)
    finally:
        play.unrepeatable -= 1
