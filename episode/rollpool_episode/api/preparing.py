"""A task's `prepare` method, and what its result depends on."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from rollpool_episode.api.agent import Agent
from rollpool_episode.api.sandbox import overridden
from rollpool_episode.api.task import Task
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages import wire

Method = TypeVar("Method", bound=Callable[..., Any])
_FIELDS = "__rollpool_depends_on__"


def depends_on(*fields: str) -> Callable[[Method], Method]:
    """Show a task's `prepare` only these fields, so that tasks which agree on them share it."""
    if not all(isinstance(name, str) for name in fields):
        raise TypeError('give the names of fields, as in @rp.depends_on("repo", "commit")')

    def decorate(method: Method) -> Method:
        if method.__name__ != "prepare":
            raise TypeError("@rp.depends_on goes on a task's prepare method")
        setattr(method, _FIELDS, fields)
        return method

    return decorate


@functools.lru_cache(maxsize=64)
def prepared_from(cls: type[Task]) -> tuple[str, ...] | None:
    """The fields that `prepare` sees, or None if the class has no such method for a runtime."""
    if not inspect.isfunction(method := getattr(cls, "prepare", None)):
        return None
    parameters = list(inspect.signature(method).parameters.values())[1:]
    if not any(each.name == "runtime" or "Runtime" in str(each.annotation) for each in parameters):
        return None
    if len(parameters) > 1:
        raise UsageError(
            f"{cls.__name__}.prepare runs once for many rollouts, so it takes only the runtime. "
            "If it is a helper of your own, rename it."
        )
    fields: tuple[str, ...] = getattr(method, _FIELDS, tuple(cls.model_fields))
    if unknown := [name for name in fields if name not in cls.model_fields]:
        raise UsageError(f"{cls.__name__}.prepare depends on {unknown[0]!r}, which is no field.")
    return fields


def inputs_of(cls: type[Task], row: bytes) -> bytes:
    """The part of a task's row that its `prepare` sees."""
    fields = from_json(row)
    return to_json([fields.get(name) for name in prepared_from(cls) or ()])


def sandbox_needs(task: Task, row: bytes, agent: Agent) -> wire.SandboxNeeds:
    """What the broker must know to place a task's rollouts."""
    prepares = prepared_from(cls := type(task)) is not None
    if not (prepares or task.sandbox or agent.sandbox):
        return wire.NO_NEEDS
    sandbox, key = overridden(task.sandbox, agent.sandbox), b""
    if prepares or sandbox.image or sandbox.build:
        parts = [cls.__name__.encode(), inputs_of(cls, row)] if prepares else []
        image = str(sandbox.image or sandbox.build)
        key = hashlib.sha256(b"\0".join([image.encode(), *parts])).digest()[:12]
    return wire.SandboxNeeds(key, min(sandbox.memory_bytes or 0, 1 << 60))
