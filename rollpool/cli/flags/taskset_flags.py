"""From TASKSET and `--set` to a taskset."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rollpool.cli.flags.options import json_or_text
from rollpool.tasksets import BUILT_IN
from rollpool_episode.api.agent import Agent
from rollpool_episode.api.selection import Selection
from rollpool_episode.api.task import Task, Taskset
from rollpool_episode.errors import complaints, nearest, user_traceback
from rollpool_protocol.errors import UsageError

Model = TypeVar("Model", bound=BaseModel)

ENTRY_POINTS = "rollpool.tasksets"
_DATA_FILE = "rollpool.tasksets.datafile:DataFile"
# The text after the colon is the class's first setting.
PREFIXES = {
    "harbor": "rollpool.adapters.harbor:Harbor",
    "openenv": "rollpool.adapters.openenv:OpenEnv",
    "reasoning-gym": "rollpool.adapters.reasoning_gym:ReasoningGym",
    "tau2": "rollpool.adapters.tau2:Tau2",
    "textarena": "rollpool.adapters.textarena:TextArena",
    "verifiers": "rollpool.adapters.verifiers:Verifiers",
}


def resolve(
    name: str, settings: dict[str, str], stand_in: Mapping[str, str] | None = None
) -> Taskset[Task]:
    """The taskset that `name` and its `settings` describe.

    `stand_in` has the fields of an agent for each required seat that the settings leave out.
    """
    cls, implied = _locate(name)
    given = {key.partition(".")[0] for key in settings}
    for seat, field in cls.model_fields.items():
        if field.annotation is Agent and field.is_required() and seat not in given:
            if not stand_in:
                raise UsageError(
                    f"{cls.__name__} needs a model for its seat {seat!r}. "
                    f"Add --set {seat}.model=NAME --set {seat}.base_url=URL."
                )
            implied |= {f"{seat}.{key}": value for key, value in stand_in.items()}
    return _configure(cls, implied | settings)


def _locate(name: str) -> tuple[type[Taskset[Task]], dict[str, str]]:
    """The class, and the settings that its name implies."""
    prefix, colon, rest = name.partition(":")
    if colon and prefix in PREFIXES:
        cls, _ = _locate(PREFIXES[prefix])
        return cls, {next(iter(cls.model_fields)): rest} if rest else {}
    settings = {}
    if name in BUILT_IN:
        name = BUILT_IN[name]
    elif not name.endswith(".py") and (os.path.isfile(name) or _looks_like_data(name)):
        name, settings = _DATA_FILE, {"path": name}
    elif ":" not in name and not name.endswith(".py"):
        return _installed_class(name), {}
    source, colon, class_name = name.rpartition(":")
    if not colon:
        source, class_name = name, ""
    module = import_file(Path(source)) if source.endswith(".py") else import_module(source)
    return _find_class(module, source, class_name), settings


def _looks_like_data(name: str) -> bool:
    from rollpool.data import files, hub

    return name.startswith(hub.PREFIX) or files.format_of(name) is not None


def _installed_class(name: str) -> type[Taskset[Task]]:
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    found = {entry.value: entry for entry in installed.select(name=name)}
    if not found:
        known = [*BUILT_IN, *sorted(installed.names - BUILT_IN.keys())]
        raise UsageError(
            f"there is no taskset named {name!r}.{nearest(name, known)} Give one of "
            f"{', '.join(known)}, a data file, hf:OWNER/NAME, file.py:Class or module:Class."
        )
    if len(found) > 1:
        raise UsageError(f"several packages offer {name!r}. Give one of: {', '.join(found)}.")
    (entry,) = found.values()
    try:
        loaded = entry.load()
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"{name} ({entry.value}) failed to load: {user_traceback(error)}"
        ) from None
    if isinstance(loaded, ModuleType):
        return _find_class(loaded, entry.module, "")
    if not (isinstance(loaded, type) and issubclass(loaded, Taskset)):
        raise UsageError(f"{name} ({entry.value}) is not a subclass of rp.Taskset.")
    return loaded


def import_file(path: Path) -> ModuleType:
    if not os.path.isfile(path):
        raise UsageError(f"there is no file {path}.")
    path = path.resolve()
    name = path.stem
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]  # One file may hold both the taskset and the harness.
    # A module under its own name can be imported by its neighbours, unless that name is taken.
    taken = not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names
    if taken or ((other := importlib.util.find_spec(name)) and other.origin != str(path)):
        name = "taskset_" + re.sub(r"\W", "_", name)
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} failed to import: {user_traceback(error)}") from None
    return module


def import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither a module's name nor a file that ends in .py.")
    if not name.startswith("rollpool."):
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"there is no module {name!r}. Install it, or give its file as path/file.py:Class."
            ) from None
        raise UsageError(f"{name} failed to import: {user_traceback(error)}") from None


def _find_class(module: ModuleType, source: str, name: str) -> type[Taskset[Task]]:
    found = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Taskset) and value is not Taskset
    }
    if name in found or (not name and len(found) == 1):
        return found[name or next(iter(found))]
    if not found:
        raise UsageError(f"{source} defines no subclass of rp.Taskset.")
    problem = f"{source} has no taskset {name!r}" if name else f"{source} has several tasksets"
    raise UsageError(f"{problem}. Give one of: {', '.join(f'{source}:{key}' for key in found)}.")


def _configure(cls: type[Taskset[Task]], settings: dict[str, str]) -> Taskset[Task]:
    """Make the taskset. A setting that is none of its fields may be an argument of `select`."""
    own, selecting = {}, {}
    for key, text in settings.items():
        if (field := key.partition(".")[0]) in cls.model_fields:
            own[key] = text
        elif field in Selection.model_fields:
            selecting[key] = text
        else:
            near = nearest(field, [*cls.model_fields, *Selection.model_fields])
            raise UsageError(
                f"{cls.__name__} has no setting {field!r}.{near} "
                f"Its settings are: {', '.join(cls.model_fields) or 'none'}. "
                f"Every taskset also takes {', '.join(Selection.model_fields)}."
            )
    taskset = _build(cls, own, cls.__name__)
    if not selecting:
        return taskset
    lists = {
        k: json_or_text(v) for k, v in selecting.items() if k.startswith("where.") and v[:1] == "["
    }
    return taskset.select(**dict(_build(Selection, selecting | lists, cls.__name__)))


def _build(cls: type[Model], settings: dict[str, Any], label: str) -> Model:
    """Make a model from text settings. Text that its field refuses is tried again as JSON."""
    values, as_text = dict(settings), {key for key in settings if isinstance(settings[key], str)}
    # An untyped object, such as a judge's sampling, would keep "0.5" as text without complaint.
    for key in as_text:
        extended = any(other.startswith(f"{key}.") for other in settings)
        if extended or {"sampling", "args", "options"}.intersection(key.split(".")[:-1]):
            values[key] = json_or_text(settings[key])
    while True:
        try:
            return cls.model_validate(_nested(values), by_name=True)
        except ValidationError as error:
            places = [[*map(str, item["loc"])] for item in error.errors()]
            wrong = {key for key in as_text if any(_within(place, key) for place in places)}
            if not wrong:
                problem = complaints(error).rstrip(".")
                raise UsageError(f"{label}: {problem}. Use --set FIELD=VALUE.") from None
            values |= {key: json_or_text(settings[key]) for key in wrong}
            as_text -= wrong
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{label} failed: {user_traceback(error)}") from None


def _within(place: list[str], key: str) -> bool:
    """Whether an error's place, which also names the branches of unions, lies under a key."""
    first, *rest = key.split(".")
    steps = iter(place[1:])
    return place[:1] == [first] and all(name in steps for name in rest)


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    """`judge.model=m` sets one key of the object `judge`."""
    tree: dict[str, Any] = {}
    for key in sorted(values, key=lambda key: key.count(".")):
        *path, last = key.split(".")
        branch = tree
        for name in path:
            if not isinstance(branch := branch.setdefault(name, {}), dict):
                raise UsageError(
                    f"--set {key} needs {name} to be an object. Give only one of them."
                )
        branch[last] = values[key]
    return tree
