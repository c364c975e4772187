"""Checking a task with no model: only its solution may earn full marks."""

import math
import os
import secrets
import textwrap
from typing import Literal, NamedTuple

from rollpool.authoring.session import LocalSession
from rollpool.authoring.shortcuts import SHORTCUTS
from rollpool_episode.api.seats import MAIN
from rollpool_episode.api.task import Task
from rollpool_episode.secrets import Secrets
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages.events import Outcome
from rollpool_protocol.text import shorten
from rollpool_worker.foreground.scripted import Scripted, by_seat
from rollpool_worker.rollout.jobs import Job

_EMPTY_REPLIES = [""] * 20  # A game that goes on for longer is scored as it stands.
_SHOWN_CHARACTERS = 1500


class Finding(NamedTuple):
    verdict: Literal["failed", "unchecked"]
    text: str


async def validate(session: LocalSession, index: int, task: Task, shortcuts: bool) -> list[Finding]:
    job, name = await session.job(task), secrets.token_hex(4)
    try:
        sent = [session.wire_task(task, name, index, rollout) for rollout in range(2)]
    except UsageError as error:
        return [Finding("failed", str(error))]
    rollouts = {
        "an empty answer": Scripted(job, sent[0], by_seat(_EMPTY_REPLIES, job), solve=False)
    }
    findings, has_solution = [], job.plan.solution() is not None
    if has_solution:
        rollouts["the solution"] = Scripted(job, sent[1], {}, solve=True)
    for what, rollout in rollouts.items():
        await session.play(rollout)
        outcome = rollout.outcome
        if rollout.lacked_solution:
            has_solution = False
        elif rollout.lacked_model is not None:
            findings.append(
                Finding("unchecked", f"{what} needs a model for the seat {rollout.lacked_model!r}")
            )
        elif outcome.error is not None:
            cause = f"{outcome.error.kind} error: {outcome.error.message}"
            if "rollout" not in outcome.timing:
                return [Finding("failed", f"setup ends in a {cause}")]
            findings.append(_failure(rollout, f"{what} ends in a {cause}"))
        elif what == "the solution" and outcome.stop_detail:
            findings.append(_failure(rollout, f"{what} cannot be graded: {outcome.stop_detail}"))
        elif _is_full(outcome, job) != (what == "the solution"):
            findings.append(_failure(rollout, f"{what} {_scores(outcome)}"))
    idle, solution = rollouts["an empty answer"], job.plan.solution()
    has_shell = job.agent.harness != "tools" or (solution is not None and solution.wants_runtime)
    is_sound = idle.outcome.status == "ok" and not _is_full(idle.outcome, job)
    if shortcuts and has_shell and idle.had_sandbox and is_sound:
        findings += await _try_shortcuts(session, idle)
    if not has_solution:
        findings.append(Finding("unchecked", "there is no solution()"))
    group = await session.as_group(
        [rollout for rollout in rollouts.values() if rollout.outcome.status == "ok"]
    )
    if group and (failure := group[0].error) is not None:
        findings.append(
            Finding("failed", f"its group ends in a {failure.kind} error: {failure.message}")
        )
    return findings


async def _try_shortcuts(session: LocalSession, idle: Scripted) -> list[Finding]:
    """None may earn more than doing nothing, nor end in an error, which would dodge its score."""
    findings, job = [], idle.job
    for name, script in SHORTCUTS.items():
        await session.play(
            tried := Scripted(job, idle.task, by_seat(_EMPTY_REPLIES, job), False, script)
        )
        if (error := tried.outcome.error) is not None:
            findings.append(f"the shortcut of {name} ends in a {error.kind} error: {error.message}")
        elif (tried.outcome.reward or 0) > (idle.outcome.reward or 0) + 1e-9:
            findings.append(f"the shortcut of {name} is paid: it {_scores(tried.outcome)}")
    return [Finding("failed", text) for text in findings]


def _scores(outcome: Outcome) -> str:
    parts = ", ".join(f"{reward} {value:g}" for reward, value in outcome.rewards.items())
    return f"scores {outcome.reward:g} ({parts or 'no reward'})"


def _failure(rollout: Scripted, text: str) -> Finding:
    """With the end of each log that was kept, of the first command to fail, and of the last."""
    kept = rollout.outcome.artifacts.items()
    shown = {name: file.content for name, file in kept if name.endswith((".log", ".txt"))}
    logs, failed = "".join(shown.values()), [r for r in rollout.results if r[1].exit_code]
    for line, result in failed[:1] + rollout.results[-1:]:
        if not (result.stdout and result.stdout[-_SHOWN_CHARACTERS:] in logs):
            label = f"$ {shorten(' '.join(line.split()), 200)}  (exit status {result.exit_code})"
            shown[label] = result.stdout + result.stderr
    for label, output in shown.items():
        tail = Secrets(dict(os.environ)).redact(output[-2 * _SHOWN_CHARACTERS :]).strip()
        text += f"\n  {label}\n{textwrap.indent(tail[-_SHOWN_CHARACTERS:], '    ')}".rstrip()
    return Finding("failed", text)


def _is_full(outcome: Outcome, job: Job) -> bool:
    """Whether the reward is 1, or the most that the weights allow."""
    most = sum(m.weight for m in job.plan.rewards if m.seat == MAIN and m.weight > 0) or 1
    reward = outcome.reward or 0.0
    return reward >= most or math.isclose(reward, most) or math.isclose(reward, 1)
