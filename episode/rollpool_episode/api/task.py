"""One problem with its scoring, and a source of such problems."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, field_validator
from pydantic_core import to_jsonable_python

from rollpool_episode.api.agent import Agent, chosen_fields
from rollpool_episode.api.decorators import pin_annotations
from rollpool_episode.api.models import UserModel
from rollpool_episode.api.runtime import Sandbox
from rollpool_episode.api.settings import Seconds, Timed
from rollpool_episode.api.toolset import Toolset
from rollpool_episode.shipping import sources

Toolsets = Sequence[Toolset] | Awaitable[Sequence[Toolset]]


class Task(UserModel):
    """One problem. Subclass it with fields of your own, and `@reward` methods.

    A taskset makes it in the client, and its fields travel as JSON. The worker builds a new
    instance for each attempt of each rollout, and drops it after the teardown, so no change to
    `self` reaches another rollout or the trace. Names that start with `rollpool_` are reserved.

    It may define `prepare` (once for a node, whose files every rollout starts from), `setup`,
    `play` (to drive the exchange itself), `finalize` (after the agent stops, before scoring) and
    `teardown` (last, however the rollout ends), each `def` or `async def`.
    """

    model_config = ConfigDict(
        extra="forbid",
        defer_build=True,
        ser_json_inf_nan="constants",
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )

    prompt: str | list[dict[str, Any]]
    system_prompt: str | None = None
    id: str | int | None = None
    timeouts: dict[Timed, Seconds] | None = None
    sandbox: Sandbox | None = None

    @field_validator("prompt")
    @classmethod
    def _check_messages(cls, prompt: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
        if isinstance(prompt, list) and not (prompt and all("role" in m for m in prompt)):
            raise ValueError("a prompt is text, or a list of messages that each have a role")
        return prompt

    def toolsets(self) -> Toolsets:
        """Toolsets made afresh for each rollout of this task."""
        return ()

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        pin_annotations(cls)
        sources.read_now(cls.__module__)
        for name, field in cls.model_fields.items():
            if _names_agent(field.annotation):
                raise TypeError(
                    f"{cls.__name__}.{name} holds an rp.Agent, and a task's fields are written to "
                    "traces, secrets and all. Make it a setting of the taskset."
                )


def _names_agent(annotation: object) -> bool:
    return annotation is Agent or any(map(_names_agent, get_args(annotation)))


def opening_messages(task: Task) -> list[dict[str, Any]]:
    prompt = task.prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if task.system_prompt:
        return [{"role": "system", "content": task.system_prompt}, *messages]
    return messages


TaskT = TypeVar("TaskT", bound=Task, covariant=True)

if TYPE_CHECKING:

    class _Source(UserModel, Generic[TaskT]): ...

else:

    class _Source(UserModel):
        # Pydantic would make a class for each `Taskset[X]`, which no other process could import.
        __class_getitem__ = classmethod(GenericAlias)


class Taskset(_Source[TaskT]):
    """A source of tasks. Its fields are its settings.

    Subclass it with a `load` method, and give an instance to `pool.run` or `pool.batches`. That
    instance stays in the client. Each worker builds a copy from the settings alone, to start the
    shared `toolsets`, and stops those when no run uses the taskset any more.
    """

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    name: ClassVar[str | None] = None
    """What traces call it. By default, the name of the class."""
    endless: ClassVar[bool] = False
    """Whether `load` never ends, so that `rollpool run` needs `-n`."""
    requires: ClassVar[Mapping[str, str | int]] = {}
    """What a node must have: text or True for a label, a count for each rollout's resources."""

    def load(self) -> Iterable[TaskT] | AsyncIterable[TaskT] | Awaitable[Iterable[TaskT]]:
        """The tasks. This runs in the client alone, and only as fast as they are needed."""
        raise NotImplementedError(f"{type(self).__name__} needs a load() method")

    def toolsets(self) -> Toolsets:
        """Toolsets started once in each worker, and shared by its rollouts."""
        return ()

    def seats(self, agent: Agent) -> Mapping[str, Agent]:
        """Who else takes part beside `agent`, by name. By default, the settings that are agents."""
        settings = {name: getattr(self, name) for name in type(self).model_fields}
        return {name: value for name, value in settings.items() if isinstance(value, Agent)}

    def select(
        self,
        *,
        where: Mapping[str, object] | Callable[[TaskT], object] | None = None,
        shuffle: int | None = None,
        skip: int = 0,
        take: int | None = None,
        system_prompt: str | None = None,
    ) -> Self:
        """A copy whose `load` filters, shuffles with a seed, skips and takes, in that order.

        `where` is a test, or the value (or list of values) that each named field must have.
        `system_prompt` replaces that of every task, and "" removes it.
        """
        from rollpool_episode.api.selection import Selected

        steps = {"where": where, "shuffle": shuffle, "skip": skip, "take": take}
        copy = self.model_copy()
        # Not fields: they stay in the client, and cannot clash with a subclass's own settings.
        vars(copy).update(
            load=Selected(copy.load, self.endless, steps | {"system_prompt": system_prompt}),
            endless=self.endless and take is None,
        )
        return copy


def public_settings(taskset: Taskset[Task]) -> dict[str, Any]:
    """Its fields as JSON that is the same in every process. Any other value counts by its type."""
    settings = {name: _plain(getattr(taskset, name)) for name in type(taskset).model_fields}
    if selections := getattr(taskset.load, "settings", None):
        settings["select"] = _plain(selections())
    return settings


def settings_with_defaults(stored: dict[str, Any], taskset: Taskset[Task]) -> dict[str, Any]:
    """Stored settings, with the default for each field that the class has gained since."""
    return stored | {
        name: _plain(field.get_default(call_default_factory=True, validated_data=dict(taskset)))
        for name, field in type(taskset).model_fields.items()
        if name not in stored and not field.is_required()
    }


def _plain(value: object) -> Any:
    if _holds_agent(value):
        return _without_secrets(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda _: f"<{name}>")


def _holds_agent(value: object) -> bool:
    if isinstance(value, BaseModel):
        return isinstance(value, Agent) or _holds_agent(dict(value))
    if isinstance(value, dict):
        return any(map(_holds_agent, value.values()))
    return isinstance(value, list | tuple) and any(map(_holds_agent, value))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    fields = chosen_fields(value) if isinstance(value, Agent) else dict(value)
    return {str(key): _plain(item) for key, item in fields.items()}


def taskset_name(taskset: Taskset[Task]) -> str:
    return taskset.name if isinstance(taskset.name, str) else type(taskset).__name__
