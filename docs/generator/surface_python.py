"""What a Python program may use, by the module or the class that has it."""

import ast
import dataclasses
import inspect
import pkgutil
import typing

import rollpool as rp
from rollpool import graders, trainers
from rollpool.async_pool import PendingTrace
from rollpool.batching.iterators import AsyncBatches, Batches
from rollpool.batching.settings import Options, Settings
from rollpool.cli.flags.taskset_flags import PREFIXES
from rollpool.pool import TraceFuture
from rollpool.tasksets import BUILT_IN
from rollpool.trainers import slime, trl
from rollpool_episode.api.rubric import Criterion
from rollpool_episode.api.runtime import Process, Result
from rollpool_episode.api.settings import DEFAULT_TIMEOUTS, Limits
from rollpool_episode.trace import transcript
from rollpool_episode.trace.token_record import TokenRecord
from rollpool_protocol.messages.events import Artifact, Experts, Failure
from rollpool_protocol.messages.history import Span
from surface_entries import (
    ROOT,
    Entry,
    attributes,
    class_in,
    function,
    itself,
    members,
    record,
    setting,
    settings,
)

# The pool makes these, so their constructors are not public.
_MADE_BY_THE_POOL = {"Batch", "Episode", "HarnessContext", "Seat", "Shard", "Trace"}
# Their names are not public either, so they go by how a user gets one.
_HANDED_OVER = {
    "Pool.submit()": TraceFuture,
    "AsyncPool.submit()": PendingTrace,
    "Pool.batches()": Batches,
    "AsyncPool.batches()": AsyncBatches,
    "Runtime.run()": Result,
    "Runtime.background()": Process,
}
_HOOKS = {
    "Task": ("prepare", "setup", "play", "finalize", "teardown", "solution"),
    "Toolset": ("setup", "teardown"),
}
_RECORDS = {
    "error": Failure,
    "calls[]": transcript.CallRecord,
    "branches[]": transcript.BranchMessage,
    "recovery": transcript.Recovery,
    "usage": transcript.Usage,
    "span": Span,
    "artifacts[]": Artifact,
    "tokens[]": TokenRecord,
    "tokens[].routed_experts": Experts,
}
_WITH_AN_EXTRA = {"trl_async": "RolloutLoop", "verl": "AgentLoop"}
_DATA_FILE = "rollpool.tasksets.datafile:DataFile"


def python_surface():
    found = {}
    for prefix, module in [("rp", rp), *((m.__name__, m) for m in (graders, trainers, trl, slime))]:
        values = {name: getattr(module, name) for name in module.__all__}
        found[prefix] = [function(n, v) for n, v in values.items() if inspect.isfunction(v)]
        for name, cls in values.items():
            if inspect.isclass(cls):
                hooks = [Entry(hook, ["hook"]) for hook in _HOOKS.get(name, ())]
                own = itself(cls, constructed=name not in _MADE_BY_THE_POOL)
                found[f"{prefix}.{name}"] = [own, *members(cls), *hooks]
    for name, cls in _HANDED_OVER.items():
        found[f"rp.{name}"] = [itself(cls, constructed=False), *members(cls)]
    found["batches options"] = _batch_options()
    found["rp.Agent.timeouts"] = [setting(n, float, s) for n, s in DEFAULT_TIMEOUTS.items()]
    found["rp.Agent.limits"] = settings(Limits)
    found["rp.Rubric.criteria[]"] = settings(Criterion)
    found["trace"] = [record(name, cls) for name, cls in _RECORDS.items()]
    for module, name in _WITH_AN_EXTRA.items():
        found[f"rollpool.trainers.{module}.{name}"] = _unimported(module, name)
    for target in [_DATA_FILE, *BUILT_IN.values(), *PREFIXES.values()]:
        cls = pkgutil.resolve_name(target)
        found[target.replace(":", ".")] = [Entry("", doc=cls.__doc__), *settings(cls)]
    return found


def _batch_options():
    defaults = {field.name: field.default for field in dataclasses.fields(Settings)}
    return [setting(n, hint, defaults[n]) for n, hint in typing.get_type_hints(Options).items()]


def _unimported(module, name):
    """Its methods are the trainer's own interface."""
    definition = class_in(ROOT / "rollpool" / "trainers" / f"{module}.py", name)
    declared = [Entry(n, doc=doc) for n, doc in attributes(definition).items() if n[0] != "_"]
    return [Entry("", doc=ast.get_docstring(definition)), *declared]
