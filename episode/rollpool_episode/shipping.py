"""Packing a taskset and an agent for the workers, and a task as its row."""

import hashlib
import io
import pickle
import platform
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticSerializationError, from_json

from rollpool_episode import jsontext, sources
from rollpool_episode.agent import Agent, public_fields
from rollpool_episode.errors import complaints, describe
from rollpool_episode.folders import Skill, read_skills
from rollpool_episode.runtime import Sandbox
from rollpool_episode.settings import Limits, over_limit, too_deep
from rollpool_episode.task import Task, Taskset, taskset_name
from rollpool_episode.trace import Labels
from rollpool_protocol.errors import UsageError


class Parcel(msgspec.Struct, frozen=True):
    """The body of a job. The agent is plain JSON, so a journal outlives changes to its class."""

    labels: Labels
    python: str
    taskset_hash: str  # Jobs that agree on this share their toolsets.
    code: bytes  # Two pickles with one memo: the taskset, then the task's class.
    agent: bytes
    harness: bytes | None
    modules: dict[str, sources.Source]
    roots: list[str]
    runtime: bytes | None = None
    skills: list[Skill] = []


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the modules that a pickle refers to."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.modules: set[str] = set()
        super().__init__(self.file)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and isinstance(value.__module__, str):
            self.modules.add(value.__module__)
        if isinstance(value, type) and issubclass(value, BaseModel) and _by_value(value):
            # Pydantic keeps the locals of the function that defined a class, until it is built.
            value.model_rebuild(raise_errors=False, _parent_namespace_depth=0)
            if value.__pydantic_complete__:
                value.__pydantic_parent_namespace__ = None
        return super().reducer_override(value)

    def add(self, value: object, what: str) -> bytes:
        try:
            self.dump(value)
        except Exception as error:
            raise UsageError(
                f"{what} cannot be sent to the workers ({describe(error)}). Keep locks, "
                "connections and open files out of its settings and of the globals that its "
                "methods use: make them in a toolset's setup()."
            ) from error
        return self.file.getvalue()


def _by_value(cls: type) -> bool:
    return cls.__module__ == "__main__" or "<locals>" in cls.__qualname__


def pack(taskset: Taskset[Task], task_class: type[Task], agent: Agent) -> Parcel:
    name, roots = taskset_name(taskset), sources.local_roots()
    pickler = _Pickler()
    # Fields alone: whatever `load` has cached stays in the client.
    settings = {field: getattr(taskset, field) for field in type(taskset).model_fields}
    digest = hashlib.sha256(pickler.add((type(taskset), settings), f"the taskset {name}"))
    digest.update(msgspec.msgpack.encode(sources.collect(pickler.modules, roots)))
    code = pickler.add(task_class, f"the task class {task_class.__name__}")
    pickled, modules = {}, pickler.modules
    for field in ("harness", "runtime"):
        if not isinstance(part := getattr(agent, field), str):
            pickler = _Pickler()
            pickled[field] = pickler.add(part, f"the {field}")
            modules |= pickler.modules
    return Parcel(
        labels=Labels(name, jsontext.encode(public_fields(agent))),
        python=_python(),
        taskset_hash=digest.hexdigest(),
        code=code,
        agent=jsontext.encode(agent.model_dump(exclude=set(pickled))),
        harness=pickled.get("harness"),
        modules=sources.collect(modules, roots),
        roots=roots,
        runtime=pickled.get("runtime"),
        skills=read_skills(agent.skills),
    )


def unpack_code(parcel: Parcel) -> tuple[Taskset[Task], type[Task]]:
    """This imports and runs the user's code."""
    _prepare(parcel)
    unpickler = pickle.Unpickler(io.BytesIO(parcel.code))
    taskset_class, settings = unpickler.load()
    return taskset_class.model_construct(**settings), unpickler.load()


def unpack_agent(parcel: Parcel) -> Agent:
    fields = jsontext.decode(parcel.agent)
    for field, data in (("harness", parcel.harness), ("runtime", parcel.runtime)):
        if data is not None:
            _prepare(parcel)
            fields[field] = pickle.loads(data)
    if fields.get("sandbox") is not None:
        fields["sandbox"] = Sandbox(**fields["sandbox"])
    return Agent.model_construct(**fields)


def _prepare(parcel: Parcel) -> None:
    if parcel.python != _python():
        raise UsageError(
            f"the client runs {parcel.python} and this worker {_python()}. Use the same on both."
        )
    sources.install(parcel.modules, parcel.roots)


def _python() -> str:
    return f"{platform.python_implementation()} {'.'.join(platform.python_version_tuple()[:2])}"


def encode_task(task: Task, limits: Limits) -> bytes:
    """The task as JSON. Raises UsageError unless a worker would read the same task from it."""
    cls = type(task)
    try:
        row = dump_task(task)
        if len(row) > limits.task_bytes:
            raise UsageError(over_limit("the task", len(row), limits, "task_bytes"))
        again = dump_task(twin := decode_task(cls, row))
    except ValidationError as error:
        raise UsageError(f"{cls.__name__} cannot travel as JSON: {complaints(error)}") from None
    except (PydanticSerializationError, UnicodeEncodeError) as error:
        raise UsageError(f"{cls.__name__} cannot travel as JSON: {describe(error)}") from None
    if twin.__dict__ != task.__dict__:
        hidden = [name for name, field in cls.model_fields.items() if field.exclude]
        changed = [name for name in hidden if getattr(task, name) != getattr(twin, name)]
        before, after = from_json(row), from_json(again)
        changed += [name for name in before if repr(before[name]) != repr(after.get(name))]
        if changed:
            raise UsageError(
                f"{cls.__name__}.{changed[0]} would reach the worker changed. A task travels as "
                "JSON and is validated again, so no field may be excluded, and a validator "
                "must leave its own output alone."
            )
    deep = limits.nesting
    if jsontext.may_nest_beyond(row, deep) and jsontext.nested_beyond(from_json(row), deep):
        raise UsageError(too_deep("the task", limits))
    return row


def decode_task(cls: type[Task], row: bytes) -> Task:
    task: Task = cls.__pydantic_validator__.validate_json(row, by_alias=False, by_name=True)
    return task


def dump_task(task: Task) -> bytes:
    return type(task).__pydantic_serializer__.to_json(task, by_alias=False, round_trip=True)
