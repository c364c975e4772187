"""What a task needs of its runtime, and the rules of its network policy."""

import ipaddress
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from rollpool_episode.api.folder import Folder
from rollpool_episode.api.models import SettingsModel
from rollpool_episode.api.settings import Count

_RULE = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:]+))(?::(?P<port>\d{1,5}))?")
_NAME = re.compile(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")


class Sandbox(SettingsModel):
    """What a task needs of its runtime. Each field that an agent's sets overrides the task's."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    isolated: bool = False
    image: str | None = None
    build: Folder | None = None
    """A folder with a Dockerfile, which is built on each node if there is no `image`."""
    cpus: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    memory_bytes: Count | None = None
    disk_bytes: Count | None = None
    processes: Count | None = None
    network: Literal["open", "closed"] | None = None
    """By default closed on a runtime that isolates, unless `allow` or `block` is given."""
    prepare_network: Literal["open", "closed"] | None = None
    """For the task's `prepare`, which otherwise has the same network as the agent."""
    allow: tuple[str, ...] = ()
    block: tuple[str, ...] = ()
    own_loopback: bool = False
    """Keep its ports apart from other sandboxes', even if an open network must then be a proxy."""
    mounts: tuple[str, ...] = ()
    """Paths of the worker's machine to show read-only. For an agent's sandbox alone."""

    @field_validator("image")
    @classmethod
    def _check_image(cls, image: str | None) -> str | None:
        if image is not None and (not image or image.startswith("-") or not image.isprintable()):
            raise ValueError(f"{image!r} is not the name of an image")
        return image

    @field_validator("allow", "block")
    @classmethod
    def _check_rules(cls, rules: tuple[str, ...]) -> tuple[str, ...]:
        for rule in rules:
            parse_rule(rule)
        return rules

    @field_validator("mounts")
    @classmethod
    def _check_mounts(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        for path in paths:
            if not path.startswith("/") or not path.isprintable() or set(path) & set(':,"'):
                raise ValueError(f"{path!r} must be an absolute path with no colon, comma or quote")
        return paths

    @model_serializer(mode="wrap")
    def _only_what_was_set(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Serialize only the fields that were set, so a worker can tell which ones override."""
        return {
            key: value for key, value in serialize(self).items() if key in self.model_fields_set
        }


def overridden(task: Sandbox | None, agent: Sandbox | None) -> Sandbox:
    changes = {name: getattr(agent, name) for name in agent.model_fields_set} if agent else {}
    if changes.get("build"):
        changes.setdefault("image", None)
    return (task or Sandbox()).model_copy(update=changes)


def is_wide_open(sandbox: Sandbox) -> bool:
    """Whether its network is open, with no list to hold it to."""
    return sandbox.network == "open" and not (sandbox.allow or sandbox.block)


class Rule(NamedTuple):
    """One entry of an allow or block list."""

    host: str | ipaddress.IPv4Network | ipaddress.IPv6Network
    port: int | None


def parse_rule(text: str) -> Rule:
    match = _RULE.fullmatch(text)
    host = (match["v6"] or match["host"] if match else text).lower().removesuffix(".")
    port = int(match["port"]) if match and match["port"] else None
    if port is None or 0 < port < 65536:
        try:
            return Rule(ipaddress.ip_network(host, strict=False), port)
        except ValueError:
            if _NAME.fullmatch(host):
                return Rule(host, port)
    raise ValueError(
        f"{text!r} is not a host. Write example.com, *.example.com, 10.0.0.1 or 10.0.0.0/8, "
        "each with or without :PORT"
    )
