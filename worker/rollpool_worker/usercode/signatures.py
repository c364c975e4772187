"""Working out, once for each class, what its marked methods want to be given."""

import inspect
import re
import typing
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from rollpool_episode.api.decorators import Role, marked
from rollpool_episode.api.episode import Episode
from rollpool_episode.api.preparing import prepared_from
from rollpool_episode.api.runtime import Runtime
from rollpool_episode.api.seats import MAIN
from rollpool_episode.api.task import Task
from rollpool_episode.api.toolset import State, Toolset
from rollpool_episode.errors import describe
from rollpool_episode.trace.trace import Trace
from rollpool_protocol.errors import UsageError
from rollpool_worker.usercode.schemas import inline_references

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(slots=True)
class Method:
    """A user's method, and the arguments that the worker supplies to it."""

    name: str
    function: Callable[..., Any]
    wants: dict[str, type]  # By parameter: Trace, Task, Runtime, Episode, or a State's class.
    weight: float = 1.0
    seat: str = MAIN  # Whose reward it is.
    is_async: bool = field(init=False)
    wants_runtime: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_async = inspect.iscoroutinefunction(self.function)
        self.wants_runtime = any(Runtime in wanted.__mro__ for wanted in self.wants.values())


@dataclass(frozen=True, slots=True)
class Offer:
    """A tool as the model sees it, wherever it runs."""

    name: str
    schema: dict[str, Any]
    repeatable: bool


@dataclass(frozen=True, slots=True)
class Tool(Offer):
    """A tool that is a Python method."""

    method: Method
    arguments: type[pydantic.BaseModel]
    parameters: dict[str, str]  # From a field of `arguments` to the parameter it fills.

    def bind(self, data: bytes) -> dict[str, Any]:
        """The method's arguments, from the model's JSON. This runs the user's validators."""
        values = self.arguments.__pydantic_validator__.validate_json(data).__dict__
        return {parameter: values[name] for name, parameter in self.parameters.items()}


def chat_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    offer = {"name": name, "description": description, "parameters": inline_references(parameters)}
    return {"type": "function", "function": offer}


class TaskPlan:
    """The hooks, rewards, metrics and stop conditions of a task class."""

    def __init__(self, cls: type[Task], packages: frozenset[str] = frozenset()) -> None:
        """`packages` are those that define it and its taskset."""
        self.cls, self.packages = cls, packages
        self.rewards, self.metrics, self.stops = (
            _methods(cls, role) for role in ("reward", "metric", "stop")
        )
        self.setup, self.finalize, self.teardown = (
            _method(name, getattr(cls, name)) if inspect.isfunction(getattr(cls, name, 0)) else None
            for name in ("setup", "finalize", "teardown")
        )
        play = getattr(cls, "play", None)
        self.play = _method("play", play, usual=Episode) if inspect.isfunction(play) else None
        self.is_foreign = hasattr(cls, "_rollpool_foreign")
        self.group_rewards = [] if self.is_foreign else _group_rewards(cls)
        self.has_toolsets = cls.toolsets is not Task.toolsets
        hooks = filter(None, (self.setup, self.finalize, self.teardown))
        methods = *hooks, *self.rewards, *self.metrics, *self.stops
        self.prepares = prepared_from(cls) is not None
        self.wants_runtime = self.prepares or any(method.wants_runtime for method in methods)

    def solution(self) -> Method | None:
        """The `solution` method. It is inspected only now, so that a bad one cannot fail a run."""
        function = getattr(self.cls, "solution", None)
        return _method("solution", function) if inspect.isfunction(function) else None


_tools: weakref.WeakKeyDictionary[type, list[Tool]] = weakref.WeakKeyDictionary()


def tools_of(cls: type[Toolset]) -> list[Tool]:
    if cls not in _tools:
        _tools[cls] = [_tool(name, fn, mark.repeatable) for name, fn, mark in marked(cls, "tool")]
    return _tools[cls]


def forget_tools() -> None:
    """Clear the cache after loading code: a class sent by value may have new methods."""
    _tools.clear()


def _methods(cls: type, role: Role) -> list[Method]:
    return [_method(name, fn, mark.weight, mark.seat) for name, fn, mark in marked(cls, role)]


def _group_rewards(cls: type) -> list[Method]:
    """The group rewards. Each takes the traces first, and its `wants` are its other parameters."""
    methods = []
    for name, function, mark in marked(cls, "group_reward"):
        wants, others = _split(function)
        needed = [parameter for parameter in others[1:] if parameter.default is parameter.empty]
        first = list(inspect.signature(function).parameters)[1:2]
        if needed or not first or first[0] in wants or set(wants.values()) - {Episode}:
            raise UsageError(
                f"{function.__qualname__} is a group reward. It takes a list of traces, and after "
                "that only a parameter annotated with rp.Episode."
            )
        methods.append(Method(name, function, wants, mark.weight, mark.seat))
    return methods


def _method(
    name: str,
    function: Callable[..., Any],
    weight: float = 1.0,
    seat: str = MAIN,
    usual: type = Trace,
) -> Method:
    wants, others = _split(function)
    needed = [parameter for parameter in others if parameter.default is parameter.empty]
    if len(needed) == 1 and usual not in wants.values():
        wants[needed.pop().name] = usual  # Whatever it is called, and annotated or not.
    if needed:
        raise UsageError(
            f"{function.__qualname__} has a parameter, {needed[-1].name!r}, that cannot be filled. "
            "It may take the trace, and parameters annotated with rp.Episode, rp.Runtime or a "
            "subclass of rp.State."
        )
    return Method(name, function, wants, weight, seat)


def _split(function: Callable[..., Any]) -> tuple[dict[str, type], list[inspect.Parameter]]:
    """The parameters that the pool fills, by their annotations, and the rest."""
    wants: dict[str, type] = {}
    others = []
    for parameter in list(inspect.signature(function).parameters.values())[1:]:
        hint = parameter.annotation
        if isinstance(hint, str):
            try:
                hint = eval(hint, inspect.unwrap(function).__globals__)
            except NameError:
                hint = parameter.annotation
        is_class = isinstance(hint, type) and not typing.get_origin(hint)
        if hint is Episode or (is_class and issubclass(hint, State | Task | Trace | Runtime)):
            wants[parameter.name] = Task if issubclass(hint, Task) else hint
        elif parameter.kind not in _VARIADIC:
            others.append(parameter.replace(annotation=hint))
    return wants, others


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _tool(name: str, function: Callable[..., Any], repeatable: bool) -> Tool:
    wants, others = _split(function)
    description, explained = _read_docstring(inspect.getdoc(function) or "")
    # Fields go by aliases, since a parameter may have a name that a pydantic model cannot.
    fields: dict[str, Any] = {}
    for place, parameter in enumerate(others):
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        about = {"description": explained[parameter.name]} if parameter.name in explained else {}
        alias = pydantic.Field(alias=parameter.name, **about)  # type: ignore[call-overload]
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"field_{place}"] = typing.Annotated[hint, alias], default
    try:
        config = pydantic.ConfigDict(extra="forbid")
        arguments = pydantic.create_model(name, __config__=config, **fields)
        parameters = arguments.model_json_schema(schema_generator=_Untitled)
    except (pydantic.PydanticUserError, NameError) as error:
        first_line = describe(error).splitlines()[0]
        raise UsageError(f"the tool {name!r} has no JSON schema: {first_line}") from None
    del parameters["title"]
    return Tool(
        name,
        chat_schema(name, description, parameters),
        repeatable,
        Method(name, function, wants),
        arguments,
        {key: parameter.name for key, parameter in zip(fields, others, strict=True)},
    )


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    if not re.search(r"^\s*(Args:|Arguments:|Parameters|[:@]param )", text, re.MULTILINE):
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    explained = {item.arg_name: item.description for item in parsed.params if item.description}
    return (parsed.description or "").strip(), explained
