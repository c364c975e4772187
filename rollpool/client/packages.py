"""Tasksets and agents, packed for the workers as seldom as is safe."""

import hashlib
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from rollpool_episode import shipping
from rollpool_episode.agent import Agent
from rollpool_episode.settings import Limits
from rollpool_episode.task import Task, Taskset
from rollpool_episode.trace import Labels
from rollpool_protocol.errors import UsageError

# Globals that a taskset's code refers to can change unseen, so a package is trusted only briefly.
_FRESH_S = 1.0
_SMALL_BYTES = 1 << 16
_REMEMBERED = 16


@dataclass(frozen=True, slots=True)
class Package:
    key: bytes
    body: bytes
    labels: Labels
    limits: Limits


def make_package(taskset: Taskset[Task], task_class: type, agent: Agent) -> Package:
    require_types(taskset, agent)
    if not issubclass(task_class, Task):
        raise UsageError(f"a task must be an rp.Task, not {task_class.__name__}")
    parcel = shipping.pack(taskset, task_class, agent)
    body = msgspec.msgpack.encode(parcel)
    return Package(hashlib.sha256(body).digest(), body, parcel.labels, Limits(**agent.limits))


def require_types(taskset: object, agent: object) -> None:
    if not isinstance(taskset, Taskset):
        raise UsageError(f"a taskset must be an instance of an rp.Taskset, not {taskset!r}")
    if not isinstance(agent, Agent):
        raise UsageError(f"an agent must be an rp.Agent, not {type(agent).__name__}")


class _Recent(NamedTuple):
    classes: tuple[type, type]
    settings: object
    agent: Agent
    package: Package
    fresh_until: float


class PackageCache:
    """For `submit`, which is given the same taskset and agent over and over. Any thread may ask."""

    def __init__(self) -> None:
        self._recent: list[_Recent] = []

    def get(self, taskset: Taskset[Task], task_class: type, agent: Agent) -> Package:
        classes, now = (type(taskset), task_class), time.monotonic()
        for recent in self._recent:
            if recent.classes == classes and now < recent.fresh_until:
                try:
                    same_agent = recent.agent is agent or recent.agent == agent
                    if same_agent and recent.settings == taskset.__dict__:
                        return recent.package
                except (ValueError, RuntimeError):  # Arrays do not compare to one truth value.
                    continue
        package = make_package(taskset, task_class, agent)
        small = len(package.body) < _SMALL_BYTES
        settings = _copy_containers(taskset.__dict__) if small else dict(taskset.__dict__)
        until = time.monotonic() + _FRESH_S
        fresh = [recent for recent in self._recent if now < recent.fresh_until]
        self._recent = [_Recent(classes, settings, agent, package, until), *fresh][:_REMEMBERED]
        return package


def _copy_containers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    if type(value) in (list, set):
        return type(value)(map(_copy_containers, value))
    return value
