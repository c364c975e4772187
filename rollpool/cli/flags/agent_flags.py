"""From the flags that choose a harness, a runtime and a sandbox to the agent's fields."""

import inspect
import os
import shutil
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar

from rollpool.cli.flags import options
from rollpool.cli.flags.taskset_flags import import_file, import_module
from rollpool_episode.api.agent import built_in, is_built_in
from rollpool_episode.api.command import Command, split
from rollpool_episode.api.runtime import Sandbox
from rollpool_episode.errors import nearest, user_traceback
from rollpool_protocol.errors import UsageError

T = TypeVar("T")
_WITHOUT_A_FLAG = (
    "adaptive_concurrency",
    "media_markers",
    "api",
    "compact_within",
    "max_input_tokens",
    "max_output_tokens",
    "max_total_tokens",
    "policy_version",
    "replay",
    "tokens",
    "train_helpers",
    "session_header",
)


def choose(field: str, name: str, base: type[T]) -> str | T:
    """A built-in's name, or an instance of the class that `name` points to."""
    if is_built_in(field, name):
        return name
    names = built_in(field)
    source, colon, class_name = name.rpartition(":")
    if not (colon and class_name):
        raise UsageError(
            f"there is no {field} named {name!r}.{nearest(name, names)} Give one of "
            f"{', '.join(names)}, file.py:Class or module:Class."
        )
    module = import_file(Path(source)) if source.endswith(".py") else import_module(source)
    found = getattr(module, class_name, None)
    if isinstance(found, base):
        return found
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise UsageError(f"{source} has no rp.{base.__name__} named {class_name!r}.")
    try:
        return found()
    except Exception as error:
        raise UsageError(f"{class_name}() failed: {user_traceback(error)}") from None


def command(line: str, acp: bool, on_host: bool, remote: bool) -> Command:
    """The harness for `--command`, whose files the user names from the working folder.

    The program runs in the rollout's folder. On the host it is given each file's absolute path, so
    that the file keeps its neighbours. A sandbox is sent a copy.
    """
    program, *arguments = split(line)
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if on_host and not remote and shutil.which(program, path=path) is None:
        problem = "cannot be executed" if os.path.exists(program) else "was not found"
        raise UsageError(f"--command: {program} {problem}. Name a program, or give its path.")
    is_local = os.sep in program and os.path.isfile(program)
    files = [word for word in arguments if os.path.isfile(word)]
    if not on_host:
        files += [program] if is_local and not os.path.isabs(program) else []
        return Command([program, *arguments], files=files, acp=acp)
    arguments = [os.path.abspath(word) if word in files else word for word in arguments]
    return Command([os.path.abspath(program) if is_local else program, *arguments], acp=acp)


def sandbox(pairs: Iterable[tuple[str, str]]) -> dict[str, Any] | None:
    fields: dict[str, Any] = {}
    for name, text in pairs:
        require_known("--sandbox", name, Sandbox.model_fields)
        if isinstance(Sandbox.model_fields[name].default, tuple):
            fields.setdefault(name, []).extend(filter(None, map(str.strip, text.split(","))))
        elif name.endswith("_bytes"):
            try:
                fields[name] = options.size(text)
            except ValueError as error:
                raise UsageError(f"--sandbox {name}: {error}") from None
        else:
            fields[name] = text
    return fields or None


def other_settings(pairs: Collection[tuple[str, str]]) -> dict[str, Any]:
    for name, _ in pairs:
        require_known("--agent", name, _WITHOUT_A_FLAG)
    return {name: options.json_or_text(text) for name, text in pairs}


def require_known(flag: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError(
            f"{flag} has no field {name!r}.{nearest(name, known)} It takes: {', '.join(known)}."
        )
