"""Running one tool call. Whatever the model did wrong, it is told, and plays on."""

import asyncio
import json
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_jsonable_python

from rollpool_episode import jsontext
from rollpool_episode.errors import InfrastructureError, complaints, describe, user_traceback
from rollpool_episode.settings import too_deep
from rollpool_protocol.events import ToolRun
from rollpool_protocol.text import encodable, shorten
from rollpool_worker.clock import Expired, Scope
from rollpool_worker.faults import Fault
from rollpool_worker.rollout.play import Play
from rollpool_worker.toolbox import Mounted


class _Mistake(Exception):
    """The call cannot be run as the model made it."""


async def run_tool(play: Play, call: int, position: int, request: dict[str, Any]) -> int:
    """The number of the tool run that answers one of a reply's tool calls."""
    if play.ending is not None:
        raise play.ending
    recorder = play.recorder
    recorded = recorder.recorded_run(call, position)
    try:
        mounted, arguments = _bind(play, request["function"])
    except _Mistake as mistake:
        failed, text = True, f"Error: {mistake}"
    else:
        if mounted.tool.repeatable:
            failed, text = await _invoke(play, mounted, arguments)
        elif recorded is not None:
            recorder.owed.discard((call, position))
            return recorded
        else:
            failed, text = await _invoke_once(play, mounted, arguments, call, position)
    # The tool ran again to rebuild its state. The model sees what it saw before.
    if recorded is not None and recorder.history.tool_runs[recorded].failed == failed:
        return recorded
    content = _cut(text, play.job.limits.tool_result_bytes)
    body = jsontext.encode({"role": "tool", "content": content, "tool_call_id": request["id"]})
    return recorder.tool_run(ToolRun(call, position, failed, body))


def _bind(play: Play, function: dict[str, Any]) -> tuple[Mounted, dict[str, Any]]:
    name, text, limits = function["name"], function["arguments"], play.job.limits
    if (mounted := play.toolbox.tools.get(name)) is None:
        offered = ", ".join(play.toolbox.tools) or "none"
        raise _Mistake(f"there is no tool named {shorten(name, 100)!r}. The tools are: {offered}")
    tool, data = mounted.tool, text.strip().encode() or b"{}"
    try:
        parsed = play.services.user.inline(
            play.attempt.lease, play.scope, tool.arguments.model_validate_json, data
        )
    except ValidationError as error:
        raise _Mistake(f"bad arguments for {name}: {complaints(error)}") from None
    except Exception as error:
        raise _Mistake(f"bad arguments for {name}: {describe(error)}") from None
    deep = limits.nesting
    if jsontext.may_nest_beyond(data, deep) and jsontext.nested_beyond(from_json(data), deep):
        raise _Mistake(too_deep("the argument", limits))
    values = parsed.__dict__
    return mounted, {parameter: values[field] for field, parameter in tool.parameters.items()}


async def _invoke(play: Play, mounted: Mounted, arguments: dict[str, Any]) -> tuple[bool, str]:
    method, seconds = mounted.tool.method, play.timeout("tool")
    try:
        with Scope(play.services.clock, seconds) as scope:
            sooner = scope if scope.at < play.scope.at else play.scope
            return False, _as_text(await play.call(method, mounted.toolset, sooner, arguments))
    except Expired:
        return True, f"Error: {method.name} did not finish in {seconds:g} s"
    except InfrastructureError as error:
        raise play.end(Fault("tool", f"{method.name}: {user_traceback(error)}")) from None
    except BaseException as error:
        task = asyncio.current_task()
        if isinstance(error, GeneratorExit) or task is None or task.cancelling():
            raise
        return True, f"Error: {describe(error)}"


async def _invoke_once(
    play: Play, mounted: Mounted, arguments: dict[str, Any], call: int, position: int
) -> tuple[bool, str]:
    if (call, position) in play.recorder.owed or play.wire.history_lost:
        name = mounted.tool.method.name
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
        return await _invoke(play, mounted, arguments)
    finally:
        play.unrepeatable -= 1


def _as_text(result: object) -> str:
    if isinstance(result, str):
        return result
    if isinstance(result, bytes | bytearray):
        return result.decode(errors="replace")
    if result is None:
        return ""
    # The standard encoder lets half a surrogate pair through, for `_cut` to replace.
    plain = to_jsonable_python(result, fallback=_plain)
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":"))


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _cut(text: str, limit: int) -> str:
    kept = encodable(text[: limit + 1])
    if len(kept) * 4 <= limit or len(data := kept.encode()) <= limit:
        return kept
    kept = data[:limit].decode(errors="ignore")
    return f"{kept}\n[cut: {len(text) - len(kept):,} more characters; limit 'tool_result_bytes']"
