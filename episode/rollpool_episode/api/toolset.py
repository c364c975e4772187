"""Tools, and the state they keep for a rollout."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ConfigDict

from rollpool_episode.api.decorators import marked, pin_annotations
from rollpool_episode.api.models import UserModel
from rollpool_episode.api.sandbox import Sandbox

Placement = Literal["worker", "process", "runtime"]
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_IMAGE_TYPE = re.compile(r"image/[A-Za-z0-9.+-]{1,100}")


@dataclass(frozen=True)
class Image:
    """A picture for the model to see. A tool returns one, or a list of these and text."""

    data: bytes = field(repr=False)
    mime_type: str = "image/png"

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(f"an image's data is a file's bytes, not {type(self.data).__name__}")
        if not is_image_type(self.mime_type):
            raise ValueError(f"{self.mime_type!r} is not an image's type, such as 'image/png'")


def is_image_type(mime_type: str) -> bool:
    return _IMAGE_TYPE.fullmatch(mime_type) is not None


class State(UserModel):
    """What one rollout remembers. Give every field a default.

    A tool, reward or hook receives the rollout's own instance through a parameter annotated with
    the subclass, even on a toolset that all rollouts share.
    """

    model_config = ConfigDict(
        arbitrary_types_allowed=True,
        defer_build=True,
        ser_json_inf_nan="constants",
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


def own_sandbox(toolset: "Toolset") -> Sandbox | None:
    """What it asks for. A subclass may well keep something else under the name `sandbox`."""
    return toolset.sandbox if isinstance(toolset.sandbox, Sandbox) else None


class Toolset:
    """A group of `@tool` methods.

    It may define `setup(self)` and `teardown(self)`, each `def` or `async def`. Toolsets start in
    the order they are listed and stop in the reverse order.
    """

    placement: Placement = "worker"
    """Where it runs: in the worker, in a process of its own, or inside the rollout's runtime."""
    sandbox: Sandbox | None = None
    """Gives it a runtime of its own in each rollout, in place of the agent's."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        pin_annotations(cls)
        names = [name for name, _, _ in marked(cls, "tool")]
        for name in names:
            if not _TOOL_NAME.fullmatch(name):
                raise ValueError(f"the tool name {name!r} must be 1 to 64 of A-Z a-z 0-9 _ -")
            if names.count(name) > 1:
                raise ValueError(f"{cls.__name__} has two tools named {name!r}. Rename one.")
