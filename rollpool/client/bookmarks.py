"""Where a call of `run` has got to in a named run, so that a later client can carry on."""

import hashlib
import itertools
import secrets
from collections.abc import Container
from typing import Any

import msgspec

from rollpool.client.core import ClientCore
from rollpool.client.plan import Plan
from rollpool_episode import jsontext
from rollpool_episode.agent import OPERATIONAL, Agent, public_fields
from rollpool_episode.task import public_settings, taskset_name
from rollpool_episode.trace import Labels
from rollpool_protocol.errors import UsageError


class _Header(msgspec.Struct):
    id_prefix: str
    settings: dict[str, Any]


def lasting_settings(plan: Plan) -> dict[str, Any]:
    agent = {name: v for name, v in public_fields(plan.agent).items() if name not in OPERATIONAL}
    taskset = {"name": taskset_name(plan.taskset), "settings": public_settings(plan.taskset)}
    settings = {"taskset": taskset, "agent": agent, "rollouts": plan.rollouts}
    return dict(jsontext.decode(jsontext.encode(settings)))


def describe_changes(stored: dict[str, Any], now: dict[str, Any]) -> str:
    """What differs, or "". An agent field that is newer than the record had its default then."""
    agent = {name: Agent.model_fields[name].default for name in now["agent"] if name != "model"}
    return "; ".join(jsontext.differences(stored | {"agent": agent | stored.get("agent", {})}, now))


def identity(labels: Labels) -> bytes:
    """What a trace says of who played, less the operational settings."""
    fields = jsontext.decode(labels.agent)
    # Defaults are left out, so that a release which adds a field changes no identity.
    agent = {
        name: value
        for name, value in fields.items()
        if name not in OPERATIONAL and value != Agent.model_fields[name].default
    }
    return hashlib.sha256(msgspec.json.encode([labels.taskset, agent], order="sorted")).digest()


class Place:
    """Rollouts before the cursor were submitted. Those that the broker no longer holds are done."""

    def __init__(self, core: ClientCore, plan: Plan, taken: Container[str]) -> None:
        settings = lasting_settings(plan)
        digest = hashlib.sha256(jsontext.encode(settings["taskset"])).hexdigest()[:16]
        # A program that runs one taskset several times is matched call for call.
        keys = (f"{digest}/{number}" for number in itertools.count())
        self.key = next(key for key in keys if key not in taken)
        if stored := core.bookmarks.get(self.key):
            header = msgspec.json.decode(stored, type=_Header)
            if changes := describe_changes(header.settings, settings):
                raise UsageError(
                    f"this named run began with other settings: {changes}. Use those, "
                    "choose another name, or drop what it holds with pool.cancel()."
                )
        else:
            header = _Header(secrets.token_hex(4), settings)
            core.set_bookmark(self.key, jsontext.encode(header))
        self.id_prefix = header.id_prefix
        self._rollouts = plan.rollouts
        self._cursor = int(core.bookmarks.get(f"{self.key}/cursor", b"0"))
        self._held = frozenset(core.inherited)

    def is_done(self, task_index: int, rollout_index: int, _task: object) -> bool:
        submitted = task_index * self._rollouts + rollout_index < self._cursor
        return submitted and f"{self.id_prefix}-{task_index}-{rollout_index}" not in self._held

    def after(self, task_index: int, rollout_index: int) -> tuple[str, bytes]:
        cursor = max(self._cursor, task_index * self._rollouts + rollout_index + 1)
        return f"{self.key}/cursor", b"%d" % cursor
