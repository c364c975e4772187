"""From TASKSET and `--set` to a taskset."""

import difflib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from rollpool.cli.options import json_or_text
from rollpool.tasksets import BUILT_IN
from rollpool_episode.errors import complaints, user_traceback
from rollpool_episode.task import Task, Taskset
from rollpool_protocol.errors import UsageError

_DATA_FILE = "rollpool.tasksets.datafile:DataFile"


def resolve(name: str, settings: dict[str, str]) -> Taskset[Task]:
    if name in BUILT_IN:
        name = BUILT_IN[name]
    elif not name.endswith(".py") and (os.path.isfile(name) or _looks_like_data(name)):
        name, settings = _DATA_FILE, {"path": name, **settings}
    source, colon, class_name = name.rpartition(":")
    if not colon:
        source, class_name = name, ""
    if source.endswith(".py"):
        module = import_file(Path(source))
    elif colon:
        module = import_module(source)
    else:
        raise UsageError(
            f"there is no taskset named {name!r}.{nearest(name, BUILT_IN)} Give one of "
            f"{', '.join(BUILT_IN)}, a data file, file.py:Class or module:Class."
        )
    return _configure(_find_class(module, source, class_name), settings)


def _looks_like_data(name: str) -> bool:
    from rollpool.tasksets.rows import SUFFIXES

    return Path(name).suffix.lower() in SUFFIXES


def import_file(path: Path) -> ModuleType:
    if not os.path.isfile(path):
        raise UsageError(f"there is no file {path}.")
    path = path.resolve()
    name = path.stem
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]  # It holds the harness as well.
    # Under its own name, its neighbours can import it. That is no good if the name is taken.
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
    for field in settings:
        if field not in cls.model_fields:
            raise UsageError(
                f"{cls.__name__} has no setting {field!r}.{nearest(field, cls.model_fields)} "
                f"Its settings are: {', '.join(cls.model_fields) or 'none'}."
            )
    values: dict[str, Any] = dict(settings)
    try:
        try:
            return cls.model_validate(values, by_name=True)
        except ValidationError as error:
            # Text stays text where a field takes it. Lists, objects and null are written as JSON.
            wrong = {str(item["loc"][0]) for item in error.errors() if item["loc"]}
            values |= {field: json_or_text(settings[field]) for field in wrong & settings.keys()}
        return cls.model_validate(values, by_name=True)
    except ValidationError as error:
        raise UsageError(f"{cls.__name__}: {complaints(error)}. Use --set FIELD=VALUE.") from None
    except Exception as error:
        raise UsageError(f"{cls.__name__} failed: {user_traceback(error)}") from None


def nearest(word: str, known: Collection[str]) -> str:
    matches = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
