"""The `tools` harness: call the model, run its tool calls, and repeat until it makes none."""

import asyncio
from typing import Any

from rollpool_episode import json_text
from rollpool_episode.trace.history import Message
from rollpool_protocol.messages.events import ROOT, ErrorCode
from rollpool_worker.faults import Fault
from rollpool_worker.harnesses.compaction import compacted
from rollpool_worker.harnesses.prompts import NextTurn
from rollpool_worker.rollout.call_order import run_in_order
from rollpool_worker.rollout.context import RolloutContext
from rollpool_worker.rollout.model_calls import call_model
from rollpool_worker.rollout.tool_calls import run_tool


async def run_tool_loop(
    rollout: RolloutContext, opening: list[Message], next_turn: NextTurn
) -> None:
    recorder, history = rollout.recorder, rollout.recorder.history
    node = _extend(rollout, ROOT, opening)
    while True:
        if rollout.job.agent.compact_within:
            node = await compacted(rollout, opening, node, _ask)
        call, reply = await _ask(rollout, node, rollout.toolbox.options)
        if not (requests := reply.get("tool_calls")):
            if next_turn is None or (messages := await next_turn()) is None:
                return
            node = _extend(rollout, history.calls[call].reply, messages)
            continue
        if len(requests) == 1:
            runs = [await run_tool(rollout, call, 0, requests[0])]
        else:
            runs = await _run_together(rollout, call, requests)
        node = history.calls[call].reply
        for run in runs:
            node = recorder.node(node, history.tool_runs[run].body, run)


async def _ask(
    rollout: RolloutContext, node: int, options: dict[str, Any], notes: tuple[str, ...] = ()
) -> tuple[int, Message]:
    while True:
        try:
            return await call_model(rollout, node, options, notes=notes)
        except Fault as fault:
            if fault.failure.code is not ErrorCode.REQUEST_REFUSED:
                raise
            node, refused = _with_valid_arguments(rollout, node), node
            if node == refused:
                raise


def _extend(rollout: RolloutContext, node: int, messages: list[Message]) -> int:
    for message in messages:
        node = rollout.recorder.node(node, json_text.encode(message))
    return node


async def _run_together(
    rollout: RolloutContext, call: int, requests: list[dict[str, Any]]
) -> list[int]:
    work = [run_in_order(rollout, call, *item) for item in enumerate(requests)]
    try:
        async with asyncio.TaskGroup() as group:
            runs = list(map(group.create_task, work))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [run.result() for run in runs]


def _with_valid_arguments(rollout: RolloutContext, tip: int) -> int:
    """The conversation with broken tool arguments quoted, or the same node if none are broken.

    Some servers parse the arguments of earlier calls, and would make the model's mistake a fault.
    """
    history, node = rollout.recorder.history, ROOT
    for step in history.path(tip):
        message, body = history.message(step), history.bodies[step]
        for request in message.get("tool_calls") or ():
            function = request.get("function", {})
            if isinstance(text := function.get("arguments"), str) and not _is_object(text):
                function["arguments"] = json_text.encode({"invalid_json": text}).decode()
                body = json_text.encode(message)
        node = rollout.recorder.node(node, body)
    return node


def _is_object(text: str) -> bool:
    try:
        return isinstance(json_text.decode(text), dict)
    except (ValueError, RecursionError):
        return False
