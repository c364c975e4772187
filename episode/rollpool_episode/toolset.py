"""Tools, and the state they keep for a rollout."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict

from rollpool_episode.marks import marked, pin_annotations

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class State(BaseModel):
    """What one rollout remembers. Give every field a default.

    A tool, reward or hook receives the rollout's own instance through a parameter annotated with
    the subclass, even on a toolset that all rollouts share.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, defer_build=True)


class Toolset:
    """A group of `@tool` methods.

    It may define `setup(self)` and `teardown(self)`, each `def` or `async def`. Toolsets start in
    the order they are listed and stop in the reverse order.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        pin_annotations(cls)
        names = [name for name, _, _ in marked(cls, "tool")]
        for name in names:
            if not _TOOL_NAME.fullmatch(name):
                raise ValueError(f"the tool name {name!r} must be 1 to 64 of A-Z a-z 0-9 _ -")
            if names.count(name) > 1:
                raise ValueError(f"{cls.__name__} has two tools named {name!r}. Rename one.")
