"""What `rollpool validate` and `rollpool debug` do."""

import sys
import textwrap
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rollpool.authoring.debugging import play_one
from rollpool.authoring.session import LocalSession, each, tasks_of
from rollpool.authoring.validating import validate
from rollpool.cli.commands.authoring.foreground import STAND_IN, in_foreground, without_model
from rollpool.cli.flags.options import RawFlags, json_or_text
from rollpool.cli.flags.run_flags import flags_from
from rollpool.cli.flags.taskset_flags import resolve
from rollpool.client.jobs.forks import ForkPoint
from rollpool.formatting import plural, row
from rollpool_episode import json_text
from rollpool_episode.api.agent import Agent
from rollpool_episode.api.task import Task, Taskset, opening_messages, taskset_name
from rollpool_episode.trace.files import read_traces
from rollpool_episode.trace.forking import has_built_in_harness
from rollpool_episode.trace.history import Message, text_of
from rollpool_episode.trace.trace import Trace
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages.events import Event, Node, Seated, ToolRun
from rollpool_protocol.text import printable, shorten
from rollpool_worker.foreground.worker import Foreground

_TASKS_IF_ENDLESS = 100
_VERDICTS = "passed", "not fully checked", "failed"
_FAILURES_IN_FULL, _MOST_CHARACTERS = 20, 4000


def validate_all(configs: list[RawFlags], shortcuts: int) -> int:
    status = 0
    for raw in configs:
        flags = without_model(raw)
        taskset = resolve(flags.taskset, dict(flags.settings), STAND_IN)
        most = flags.tasks or (_TASKS_IF_ENDLESS if taskset.endless else None)
        status |= in_foreground(
            partial(_validate, taskset, flags.agent(), most, flags.concurrency or 16, shortcuts)
        )
    return status


async def _validate(
    taskset: Taskset[Task],
    agent: Agent,
    most: int | None,
    at_once: int,
    shortcuts: int,
    foreground: Foreground,
) -> int:
    foreground.break_stalls()
    session, name = LocalSession(foreground, taskset, agent), taskset_name(taskset)
    verdicts, gaps = Counter[str](), Counter[str]()

    async def check(item: tuple[int, Task]) -> None:
        if item[0] == 0:
            _say("The prompt of task 0:")
            for message in opening_messages(item[1]):
                _show_message(message)
        findings = await validate(session, *item, shortcuts=item[0] < shortcuts)
        failures = [text for verdict, text in findings if verdict == "failed"]
        verdicts["failed" if failures else "not fully checked" if findings else "passed"] += 1
        gaps.update(text for verdict, text in findings if verdict == "unchecked")
        label = f"task {item[0]}" + ("" if item[1].id is None else f" ({item[1].id})")
        for text in failures:
            if verdicts["failed"] > _FAILURES_IN_FULL:
                text = shorten(" ".join(text.split()), 200)
            _say(f"{label}: {shorten(text, 2 * _MOST_CHARACTERS)}")

    await each(tasks_of(taskset, 0, most), check, at_once)
    if not verdicts:
        raise UsageError(f"{name} has no tasks.")
    for text, count in gaps.most_common():
        _say(f"{plural(count, 'task')} not fully checked: {text}")
    counts = ", ".join(f"{verdicts[name]:,} {name}" for name in _VERDICTS if verdicts[name])
    _say(f"{name}: {plural(verdicts.total(), 'task')}: {counts}")
    return int("failed" in verdicts)


class DebugFlags(NamedTuple):
    """The flags that only `rollpool debug` has."""

    task: int
    replies: tuple[str, ...]
    shell: bool
    traces: Path | None
    id: str | None
    at: int | None

    def parent(self) -> Trace | None:
        """The stored trace to take up."""
        if self.traces is None:
            if self.id is not None or self.at is not None:
                raise UsageError("--id and --at are for a stored trace. Give --from.")
            return None
        for trace in read_traces(self.traces):
            if trace.task_index == self.task if self.id is None else trace.id == self.id:
                return trace
        wanted = f"of task {self.task}" if self.id is None else repr(self.id)
        raise UsageError(f"{self.traces} has no trace {wanted}.")


def debug_one(raw: RawFlags, own: DebugFlags) -> int:
    shell, replies, parent = own.shell, own.replies, own.parent()
    if parent and has_built_in_harness(parent) and not raw.keys() & {"harness", "command", "acp"}:
        raw = raw | {"harness": parent.agent["harness"]}
    if shell and replies:
        raise UsageError("with --shell you play the task yourself, so leave out --reply.")
    if "model" not in raw and (raw.get("base_url") or raw.get("local")):
        raise UsageError("name the model to call with --model.")
    is_live = "model" in raw and not (shell or replies)
    flags = flags_from(raw) if is_live else without_model(raw)
    agent, taskset = flags.agent(), resolve(flags.taskset, dict(flags.settings), STAND_IN)
    script = [_reply(text) for text in replies] or None

    async def play(foreground: Foreground) -> Trace:
        task: int | ForkPoint = own.task
        if parent is not None:
            task = ForkPoint(parent, len(parent.calls) if own.at is None else own.at, agent)
        return await play_one(LocalSession(foreground, taskset, agent), task, script, shell)

    with flags.served(agent) as agent:
        trace = in_foreground(play, _show_event)
    rows = {"stopped by": trace.stop_reason}
    rows |= {f"  {name}": f"{value:g}" for name, value in (trace.rewards | trace.metrics).items()}
    rows |= {f"seat {n}": f"{s.reward:g}" for n, s in trace.seats.items() if s.reward is not None}
    rows["reward"] = "none" if trace.reward is None else f"{trace.reward:g}"
    _say("\n".join(row(name, text) for name, text in rows.items()))
    if trace.error is not None:
        print(printable(f"{trace.error.kind} error: {trace.error.message}"), file=sys.stderr)
    return int(trace.status != "ok")


def _reply(text: str) -> str | dict[str, object]:
    """A `--reply` is a message if it is JSON with a role or tool calls, and text otherwise."""
    value = json_or_text(text)
    return value if isinstance(value, dict) and {"role", "tool_calls"} & value.keys() else text


def _show_event(event: Event, seat: str = "") -> None:
    if isinstance(event, Seated):
        _show_event(event.event, f"{event.seat}: ")
    elif isinstance(event, Node | ToolRun) and isinstance(event.body, bytes):
        _show_message(json_text.decode(event.body), seat)


def _show_message(message: Message, seat: str = "") -> None:
    functions = [call.get("function", {}) for call in message.get("tool_calls") or ()]
    parts = [text_of(message), *(f"{f.get('name')}({f.get('arguments')})" for f in functions)]
    text = shorten("\n".join(filter(None, parts)), _MOST_CHARACTERS)
    _say(f"[{seat}{message.get('role')}]\n{textwrap.indent(text, '  ')}\n")


def _say(text: str) -> None:
    print(printable(text), flush=True)
