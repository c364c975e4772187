"""The folders of a task that go into its sandboxes."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollpool_episode.api.folder import Folder
from rollpool_protocol.errors import UsageError

_IGNORE = ".harborignore"


class TaskFolder(Folder):
    """One such folder, less what `.harborignore` names. Its links may lead anywhere in the task."""

    def __init__(self, task: Path, path: Path, *, filtered: bool = True) -> None:
        super().__init__(within(task, path), ignore=self._is_ignored if filtered else None)
        self._task, self._rules_of = task, functools.cache(self._read_rules)

    def contents(self) -> Iterator[tuple[str, bytes]]:
        for entry in self._listing():
            if entry.path.is_file():
                yield entry.path.relative_to(self._path).as_posix(), entry.path.read_bytes()

    def has(self, name: str) -> bool:
        return (self._path / name).is_file() and not self._is_ignored(name)

    def _follows(self, link: Path) -> bool:
        if link.parent.resolve().is_relative_to(within(self._task, link).resolve()):
            raise UsageError(f"{link} is a link that leads in a circle.")
        return True

    def _is_ignored(self, name: str) -> bool:
        """The nearest .harborignore that has a rule for the path decides."""
        for folder in Path(name).parents:
            if (rules := self._rules_of(folder)) is not None:
                inner = Path(name).relative_to(folder).as_posix() + "/" * name.endswith("/")
                if (found := rules.check_file(inner).include) is not None:
                    return bool(found) or Path(name).name == _IGNORE
        return Path(name).name == _IGNORE

    def _read_rules(self, folder: Path) -> Any:
        if not (file := self._path / folder / _IGNORE).is_file():
            return None
        try:
            from pathspec import GitIgnoreSpec
        except ImportError:
            raise UsageError(f"reading {file} needs rollpool's extra 'harbor'.") from None
        return GitIgnoreSpec.from_lines(within(self._task, file).read_text().splitlines())


def within(task: Path, path: Path) -> Path:
    """Refuse a link out of a task's folder, which could leak another file of this machine."""
    if not path.resolve().is_relative_to(task.resolve()):
        raise UsageError(f"{path} is a link that leads out of its task's folder.")
    return path
