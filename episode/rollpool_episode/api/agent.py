"""Who plays: the model, where it is served, how it samples, and its limits."""
# ruff: noqa: RUF012 (pydantic copies defaults)

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, Self, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from rollpool_episode.api.agent_files import skill_folders
from rollpool_episode.api.checks import HEADER_NAME, checked_url
from rollpool_episode.api.command import Command
from rollpool_episode.api.harness import Harness
from rollpool_episode.api.models import SettingsModel
from rollpool_episode.api.named_agents import LOOPS, named_agents, with_version
from rollpool_episode.api.runtime import Runtime, Sandbox
from rollpool_episode.api.settings import Count, Limits, Seconds, Timed, Tokens
from rollpool_episode.errors import nearest
from rollpool_episode.json_text import nested_beyond
from rollpool_episode.secrets import without_secrets
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages.status import server_name
from rollpool_protocol.text import encodable

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection", "accept-encoding"}
_NOT_SAMPLING = {
    "model": "set the agent's model instead",
    "messages": "they come from the task",
    "tools": "they come from the toolsets",
    "stream": "replies are recorded whole",
    "n": "ask for more rollouts instead",
}
USUAL_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "reasoning_effort")
OPERATIONAL = (
    "base_url",
    "api_key_env",
    "headers",
    "session_header",
    "retries",
    "limits",
    "adaptive_concurrency",
)
"""Fields that may differ between a run and its continuation: they change no trace."""
DEFAULT_RUNTIME = "bubblewrap"
_NAME_A_RUNTIME = (
    "a command needs its runtime named, with --runtime or Agent(runtime=...). 'bubblewrap' is a "
    "sandbox, which lacks your files and variables. 'subprocess' is this machine, where the "
    "model's commands can do all that you can"
)

T = TypeVar("T")
Retryable = Literal["model", "harness", "tool", "runtime", "task", "scoring", "timeout"]


class Agent(SettingsModel):
    """A model behind an OpenAI-compatible endpoint, and how it is to play."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    model: Annotated[str, Field(min_length=1)]
    api: Literal["chat", "responses", "anthropic"] = "chat"
    base_url: str | list[str] = Field(default="", validate_default=True)
    api_key_env: str | None = None
    headers: dict[str, str] = Field(default={}, repr=False)
    session_header: str | None = "X-Session-ID"
    sampling: dict[str, Any] = {}
    max_tokens: Count | None = None
    max_turns: Count | None = None
    max_input_tokens: Count | None = None
    max_output_tokens: Count | None = None
    max_total_tokens: Count | None = None
    harness: str | Harness = "tools"
    compact_within: Annotated[int, Field(ge=512, strict=True)] | None = None
    skills: list[str] = []
    runtime: (
        Literal["subprocess", "bubblewrap", "docker", "apptainer", "modal", "daytona"]
        | Runtime
        | None
    ) = None
    sandbox: Sandbox | None = None
    replay: Literal["tolerant", "strict"] = "tolerant"
    tokens: bool | Tokens = False
    trainable: bool | None = None  # By default the run's own agent is, and no other seat.
    train_helpers: bool = False
    timeouts: dict[Timed, Seconds] = {}
    retries: dict[Retryable, Annotated[int, Field(ge=0)]] = {}
    limits: dict[str, int] = {}
    policy_version: Annotated[int, Field(ge=0, strict=True)] | None = None
    adaptive_concurrency: bool = True
    media_markers: bool = False
    teacher: "Agent | None" = None

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, fields: object) -> object:
        for name in fields if isinstance(fields, dict) else ():
            if name not in cls.model_fields:
                advice = _advice(str(name), cls.model_fields)
                raise ValueError(f"an agent has no field {name!r}.{advice}")
        return fields

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, value: str | list[str], info: ValidationInfo) -> str | list[str]:
        # One provider's key must not go to the other's address.
        provider = "ANTHROPIC" if info.data.get("api") == "anthropic" else "OPENAI"
        value = value or os.environ.get(f"{provider}_BASE_URL", "")
        if not value:
            raise ValueError("name a model server, such as http://127.0.0.1:8000/v1")
        return _checked_url(value) if isinstance(value, str) else [_checked_url(u) for u in value]

    @field_validator("api_key_env")
    @classmethod
    def _check_api_key_env(cls, value: str | None) -> str | None:
        if value is not None and not _VARIABLE_NAME.fullmatch(value):
            raise ValueError("give the name of the environment variable, not the key itself")
        return value

    @field_validator("headers", "session_header")
    @classmethod
    def _check_headers(cls, value: dict[str, str] | str | None) -> dict[str, str] | str | None:
        headers = {value: ""} if isinstance(value, str) else value or {}
        for name, text in headers.items():
            if not HEADER_NAME.fullmatch(name) or name.lower() in _FRAMING_HEADERS:
                raise ValueError(f"{name!r} cannot be set as a header")
            if not text.isprintable():
                raise ValueError(f"the value of {name} holds a control character")
        return value

    @field_validator("sampling")
    @classmethod
    def _check_sampling(cls, value: dict[str, Any]) -> dict[str, Any]:
        if refused := sorted(value.keys() & _NOT_SAMPLING.keys()):
            raise ValueError(f"{refused[0]!r} cannot be set here: {_NOT_SAMPLING[refused[0]]}")
        if nested_beyond(value, (limits := Limits()).nesting):
            raise ValueError(f"it is nested too deeply, beyond {limits.nesting} levels")
        try:
            plain = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"it must be plain JSON ({error})") from None
        # The OpenAI SDK's way to pass a server's own parameters.
        extra = plain.pop("extra_body", None)
        return plain | cls._check_sampling(extra) if isinstance(extra, dict) else dict(plain)

    @field_validator("limits")
    @classmethod
    def _check_limits(cls, value: dict[str, int]) -> dict[str, int]:
        if unknown := sorted(value.keys() - Limits.model_fields.keys()):
            raise ValueError(f"{unknown[0]!r} is none of {', '.join(Limits.model_fields)}")
        Limits(**value)
        return value

    @field_validator("harness", "runtime", mode="wrap")
    @classmethod
    def _check_choice(cls, value: object, check: Callable[[object], T], info: ValidationInfo) -> T:
        field = str(info.field_name)
        with contextlib.suppress(ValueError):
            if not isinstance(value, str) or is_built_in(field, value):
                return check(value)
        names = ", ".join(map(repr, built_in(field)))
        shown = repr(value) if isinstance(value, str | type) else type(value).__name__
        raise ValueError(f"give {names} or an instance of an rp.{field.title()}, not {shown}")

    @field_validator("harness")
    @classmethod
    def _pin_version(cls, value: str | Harness) -> str | Harness:
        return with_version(value) if isinstance(value, str) and value not in LOOPS else value

    @field_validator("tokens", mode="before")
    @classmethod
    def _check_tokens(cls, value: object, info: ValidationInfo) -> object:
        if value is not False and info.data.get("api", "chat") != "chat":
            raise ValueError(
                "only a server's chat route gives token ids, so leave api at 'chat'. "
                "The harness may still speak any dialect"
            )
        return Tokens.model_validate(value) if isinstance(value, dict) else value

    @field_validator("skills", mode="before")
    @classmethod
    def _name_skills(cls, value: object) -> object:
        if not isinstance(value, list | tuple):
            return value
        return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in value]

    @model_validator(mode="after")
    def _check_skills(self) -> Self:
        harness = self.harness
        able = harness != "tools" if isinstance(harness, str) else harness.uses_skills
        if self.skills and not able:
            raise ValueError(
                f"the harness {_name(harness)!r} cannot use skills. Choose 'bash', an agent by "
                "name, a command, or a harness with uses_skills = True"
            )
        try:
            skill_folders(self.skills)
        except UsageError as error:
            raise ValueError(str(error)) from None
        return self

    @model_validator(mode="after")
    def _check_compaction(self) -> Self:
        if self.compact_within and self.harness not in LOOPS:
            raise ValueError(
                f"compact_within is for the harnesses 'tools' and 'bash', and "
                f"{_name(self.harness)!r} keeps its own history"
            )
        return self

    @field_validator("teacher")
    @classmethod
    def _check_teacher(cls, value: "Agent | None") -> "Agent | None":
        if value is not None and (value.api != "chat" or value.teacher is not None):
            raise ValueError("a teacher scores token ids, so it has api='chat' and no teacher")
        return value

    @model_validator(mode="after")
    def _check_runtime(self) -> Self:
        # The default would be a guess, since an arbitrary program may need the host.
        if self.runtime is None and isinstance(self.harness, Command):
            raise ValueError(_NAME_A_RUNTIME)
        return self


def built_in(field: str) -> tuple[str, ...]:
    """The names that the field `harness` or `runtime` takes."""
    if field == "harness":
        return *LOOPS, *named_agents()
    return get_args(get_args(Agent.model_fields[field].annotation)[0])


def is_built_in(field: str, name: str) -> bool:
    if field == "harness" and name not in LOOPS:
        return name.partition("@")[0] in named_agents()
    return name in built_in(field)


def _advice(name: str, fields: Collection[str]) -> str:
    if name in USUAL_SAMPLING:
        return f" Give it in sampling, as in sampling={{{name!r}: ...}}."
    if name == "api_key":
        return " Put the key in OPENAI_API_KEY, or in a variable that api_key_env names."
    return nearest(name, fields) or f" Its fields are: {', '.join(fields)}."


def public_fields(agent: Agent) -> dict[str, Any]:
    """The agent as a trace shows it, without header values and queries, which may be secret."""
    fields = agent.model_dump(exclude={"harness", "runtime", "teacher"})
    if agent.teacher is not None:  # As with the agent itself, its servers may change.
        fields["teacher"] = {"model": agent.teacher.model}
    fields["headers"] = dict.fromkeys(agent.headers, "...")
    urls = agent.base_url
    fields["base_url"] = _no_query(urls) if isinstance(urls, str) else list(map(_no_query, urls))
    free_text = without_secrets({"sampling": fields["sampling"], "harness": _name(agent.harness)})
    return fields | dict(free_text) | {"runtime": _name(agent.runtime or DEFAULT_RUNTIME)}


def chosen_fields(agent: Agent) -> dict[str, Any]:
    """The fields that shape a trace. Defaults are left out, so a new field changes nothing."""
    fields = public_fields(agent)
    if agent.runtime in (None, "subprocess"):  # Release 0.1.0 stored both as its default.
        del fields["runtime"]
    chosen = _less_defaults(Agent, {k: v for k, v in fields.items() if k not in OPERATIONAL})
    if isinstance(tokens := chosen.get("tokens"), dict):
        chosen["tokens"] = _less_defaults(Tokens, tokens)
    return chosen


def with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """Stored fields, with the default for each field that was added after they were stored."""
    fields = {k: v for k, v in _defaults(Agent).items() if k not in OPERATIONAL} | stored
    if isinstance(tokens := fields["tokens"], dict):
        fields["tokens"] = _defaults(Tokens) | tokens
    return fields


def _defaults(cls: type[BaseModel]) -> dict[str, Any]:
    return {name: f.default for name, f in cls.model_fields.items() if not f.is_required()}


def _less_defaults(cls: type[BaseModel], fields: dict[str, Any]) -> dict[str, Any]:
    defaults = _defaults(cls)
    return {k: v for k, v in fields.items() if k not in defaults or v != defaults[k]}


def route_of(model: str, base_url: str | list[str]) -> tuple[str, list[str]]:
    """A name for a model on these servers, and the servers' own names. Neither holds a secret."""
    urls = [base_url] if isinstance(base_url, str) else base_url
    names = [server_name(url) for url in urls]
    return " ".join([model, *names]), names


def _no_query(url: str) -> str:
    start, mark, _ = url.partition("?")
    return f"{start}?..." if mark else url


def _name(part: str | Harness | Runtime) -> str:
    if isinstance(part, Harness):
        return encodable(part.describe())
    return part if isinstance(part, str) else type(part).__name__


def _checked_url(url: str) -> str:
    url = checked_url(url, "/v1")
    if urlsplit(url).path.rstrip("/").endswith("/chat/completions"):
        raise ValueError("leave /chat/completions off the end of the URL")
    return url
