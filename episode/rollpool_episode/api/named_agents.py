"""The agent programs that a harness's name can stand for, such as "codex" or "codex@0.177.3"."""

import functools
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

LOOPS = ("tools", "bash")
"""The harnesses that run inside the worker."""
_VERSION = re.compile(r"\d+\.\d+\.\d+[\w.-]{0,40}", re.ASCII)


class NamedAgent(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of named_agents.toml."""

    version: str
    start: str
    """A shell script that runs it, with the prompt as input. `$agent` is the folder that it is
    installed in, `$state` is one for this rollout, and `$isolated` is empty on the host."""
    npm: dict[str, str] = {}
    """Packages of native programs, by their folders in `node_modules`."""
    pypi: str | None = None
    """A requirement, which is installed into a copy of the worker's Python."""
    files: dict[str, dict[str, Any]] = {}
    """Its settings, which are written into `$state` as JSON or TOML."""
    script: str | None = None
    """A file among the worker's harnesses, which is copied into `$state`."""


@functools.cache
def named_agents() -> dict[str, NamedAgent]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return msgspec.convert(table, dict[str, NamedAgent])


def is_named(harness: object) -> bool:
    return isinstance(harness, str) and harness not in LOOPS


def entry(harness: str) -> NamedAgent:
    """The entry for NAME@VERSION, with that version."""
    name, _, version = harness.partition("@")
    return msgspec.structs.replace(named_agents()[name], version=version)


def with_version(harness: str) -> str:
    """An agent's name with its version, which is the pinned one unless the name gives another."""
    name, at, version = harness.partition("@")
    pinned = f"{name}@{named_agents()[name].version}"
    if at and not _VERSION.fullmatch(version):
        raise ValueError(f"{version!r} is not an exact version. Give one as in {pinned}")
    return harness if at else pinned
