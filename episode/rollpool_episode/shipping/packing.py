"""Packing a taskset and an agent into the body of a job, and unpacking them in a worker."""

import hashlib
import itertools
import platform
from typing import get_args

import msgspec

from rollpool_episode import json_text
from rollpool_episode.api.agent import Agent, public_fields
from rollpool_episode.api.agent_files import Skill, read_skills
from rollpool_episode.api.decorators import Role, marked
from rollpool_episode.api.preparing import prepared_from
from rollpool_episode.api.runtime import Sandbox
from rollpool_episode.api.seats import seats_of
from rollpool_episode.api.settings import Tokens
from rollpool_episode.api.task import Task, Taskset, taskset_name
from rollpool_episode.api.toolset import Toolset
from rollpool_episode.shipping import importing, installed, sources
from rollpool_episode.shipping.pickling import Bindings, Pickler, Unpickler
from rollpool_episode.shipping.secrecy import spells_out_secrets
from rollpool_episode.trace.trace import Labels
from rollpool_protocol.errors import UsageError


class PackedAgent(msgspec.Struct, frozen=True):
    """Another seat's agent, with the same fields that a parcel has for the main one."""

    agent: bytes
    harness: bytes | None
    runtime: bytes | None
    skills: list[Skill]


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
    class_versions: dict[str, str] = {}  # For each class sent by value, the hash of its pickle.
    runtime: bytes | None = None
    skills: list[Skill] = []
    seats: dict[str, PackedAgent] = {}
    packages: list[installed.Package] = []


def pack(
    taskset: Taskset[Task], task_class: type[Task], agent: Agent, bindings: Bindings | None = None
) -> Parcel:
    """Pack a job. `bindings` is filled with the variables that the parcel depends on."""
    _check_marks(type(taskset), task_class)
    prepared_from(task_class)  # It refuses a `prepare` that could not run.
    name, roots = taskset_name(taskset), sources.local_roots()
    bindings = bindings or Bindings()
    bindings.has_secrets |= spells_out_secrets(taskset)
    pickler = Pickler(bindings)
    # Fields alone: whatever `load` has cached stays in the client.
    settings = {field: getattr(taskset, field) for field in type(taskset).model_fields}
    digest = hashlib.sha256(pickler.add((type(taskset), settings), f"the taskset {name}"))
    digest.update(msgspec.msgpack.encode(sources.collect(pickler.modules, roots)))
    taskset_hash = digest.hexdigest()
    versions = dict.fromkeys(pickler.class_ids, taskset_hash)

    def add(pickler: Pickler, value: object, what: str) -> bytes:
        digest.update(data := pickler.add(value, what))
        digest.update(msgspec.msgpack.encode(sources.collect(pickler.modules, roots)))
        for id in pickler.class_ids:
            versions.setdefault(id, digest.hexdigest())
        return data

    code = add(pickler, task_class, f"the task class {task_class.__name__}")
    modules = pickler.modules

    def pack_agent(agent: Agent) -> PackedAgent:
        bindings.has_secrets |= spells_out_secrets(agent)
        pickled = {}
        for field in ("harness", "runtime"):
            if not isinstance(part := getattr(agent, field), str):
                pickler = Pickler(bindings)
                pickled[field] = add(pickler, part, f"the {field}")
                modules.update(pickler.modules)
        plain = json_text.encode(agent.model_dump(exclude={*pickled, "teacher"}))
        harness, runtime = pickled.get("harness"), pickled.get("runtime")
        return PackedAgent(plain, harness, runtime, read_skills(agent.skills))

    main, others = pack_agent(agent), seats_of(taskset, agent)
    seats = {seat: pack_agent(other) for seat, other in others.items()}
    shown = tuple((seat, json_text.encode(public_fields(other))) for seat, other in others.items())
    local, own = sources.collect(modules, roots), {type(taskset).__module__, task_class.__module__}
    return Parcel(
        labels=Labels(name, json_text.encode(public_fields(agent)), shown),
        python=_python(),
        taskset_hash=taskset_hash,
        code=code,
        agent=main.agent,
        harness=main.harness,
        modules=local,
        roots=roots,
        class_versions=versions,
        runtime=main.runtime,
        skills=main.skills,
        seats=seats,
        packages=installed.survey(bindings.imports, local, own),
    )


def _check_marks(*classes: type) -> None:
    """Refuse a reward on a taskset, or a tool on a task, which would never be called."""
    for cls, role in itertools.product(classes, get_args(Role)):
        home = Toolset if role == "tool" else Task
        if not issubclass(cls, home) and (found := marked(cls, role)):
            raise UsageError(
                f"{found[0][1].__qualname__} would never be called: "
                f"@rp.{role} goes on a method of an rp.{home.__name__}."
            )


def unpack_code(parcel: Parcel) -> tuple[Taskset[Task], type[Task]]:
    """The taskset and the task's class. This imports and runs the user's code."""
    with importing.lock:
        unpickler = Unpickler(parcel.code, parcel.class_versions, _prepare(parcel), freeze=True)
        taskset_class, settings = unpickler.load()
        return taskset_class.model_construct(**settings), unpickler.load()


def unpack_agent(parcel: Parcel, seat: str | None = None) -> Agent:
    packed = parcel if seat is None else parcel.seats[seat]
    fields = json_text.decode(packed.agent)
    for field, data in (("harness", packed.harness), ("runtime", packed.runtime)):
        if data is not None:
            with importing.lock:
                unpickler = Unpickler(data, parcel.class_versions, _prepare(parcel), freeze=False)
                fields[field] = unpickler.load()
    if fields.get("sandbox") is not None:
        fields["sandbox"] = Sandbox(**fields["sandbox"])
    if isinstance(fields.get("tokens"), dict):
        fields["tokens"] = Tokens.model_construct(**fields["tokens"])
    return Agent.model_construct(**fields)


def _prepare(parcel: Parcel) -> importing.Version:
    if parcel.python != _python():
        raise UsageError(
            f"the client runs {parcel.python} and this worker {_python()}. Use the same on both."
        )
    version = importing.install(parcel.modules, parcel.roots)
    installed.check(parcel.packages)
    return version


def _python() -> str:
    return f"{platform.python_implementation()} {'.'.join(platform.python_version_tuple()[:2])}"
