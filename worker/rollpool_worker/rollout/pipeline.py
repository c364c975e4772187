"""The way of every model call: limits, replay, the model server, the record."""

import time
from typing import Any

from rollpool_episode.errors import user_traceback
from rollpool_episode.history import Message
from rollpool_protocol.events import Call
from rollpool_worker.faults import Fault, Halt
from rollpool_worker.rollout.play import Play


async def call_model(
    play: Play, prompt: int, options: dict[str, Any], checksum: int = 0
) -> tuple[int, Message]:
    """The number of the call that answers the conversation down to `prompt`, and its reply.

    `checksum` stands for the options, where they may differ between calls with one prompt.
    """
    job, recorder = play.job, play.recorder
    if play.ending is not None:
        raise play.ending
    if play.turns and job.plan.stops:
        await check_stops(play)
    if job.agent.max_turns is not None and play.turns >= job.agent.max_turns:
        raise play.end(Halt("max_turns"))
    play.turns += 1

    history = recorder.history
    if (index := recorder.replay(prompt, checksum)) is not None:
        return index, history.message(history.calls[index].reply)
    recorder.require_nothing_owed()

    scope, started = play.scope, time.monotonic()
    scope.pause()
    try:
        reply = await job.model.complete(play, history.conversation(prompt), options)
    except Fault as fault:
        play.turns -= 1
        # A first prompt that does not fit is no doing of the policy's, so it stays an error.
        if fault.failure.code == "context" and history.played:
            raise play.end(Halt("context")) from None
        raise
    finally:
        scope.resume()
    call = Call(
        recorder.node(prompt, reply.body),
        checksum,
        reply.finish_reason,
        reply.prompt_tokens,
        reply.completion_tokens,
        round(time.monotonic() - started, 6),
        reply.tries,
        reply.notes,
    )
    return recorder.call(call), reply.message


async def check_stops(play: Play) -> None:
    for method in play.job.plan.stops:
        try:
            stopped = bool(await play.call(method, play.task, play.scope))
        except (Exception, SystemExit) as error:
            raise play.end(Fault("task", f"{method.name}: {user_traceback(error)}")) from None
        if stopped:
            raise play.end(Halt(method.name))
