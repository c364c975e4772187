"""From task folders to tasks."""

import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import Field, ValidationError, field_validator

import rollpool as rp
from rollpool.adapters.harbor.reading import TaskReader, Unsupported
from rollpool.adapters.harbor.trial import LeftRunning, Trial
from rollpool_episode.errors import complaints
from rollpool_protocol import log
from rollpool_worker.foreground.stub_model import NOWHERE

_MOST_NAMED = 10


class Harbor(rp.Taskset[Trial]):
    """`path` is one task's folder, or a folder of them.

    `image` replaces each task's own, with `{task}` standing for the name of the task's folder.
    For the runtime `bubblewrap` it is a root folder. `leave_running` says which of the agent's
    processes the tests meet. `separate_verifier` runs every task's tests in a fresh sandbox.
    """

    name = "harbor"

    path: str
    image: str | None = None
    reward_key: str = "reward"
    pass_env: list[str] = Field(default_factory=list)
    skip_unsupported: bool = False
    leave_running: LeftRunning = "servers"
    separate_verifier: bool = False

    @field_validator("path", mode="before")
    @classmethod
    def _pin_path(cls, path: object) -> object:
        return os.path.abspath(path) if isinstance(path, str | os.PathLike) and path else path

    @field_validator("image", mode="before")
    @classmethod
    def _pin_root(cls, image: object) -> object:
        is_folder = isinstance(image, str) and image.startswith(".")
        return os.path.abspath(str(image)) if is_folder or isinstance(image, os.PathLike) else image

    def load(self) -> list[Trial]:
        trials, refusals = [], []
        for folder in self._folders():
            try:
                trials.append(TaskReader(folder, self).trial())
            except Unsupported as refusal:
                refusals.append(f"{folder.name} asks for {refusal}")
            except ValidationError as error:
                raise rp.UsageError(f"{folder}/task.toml: {complaints(error)}") from None
            except (OSError, ValueError) as error:
                raise rp.UsageError(f"the Harbor task {folder} cannot be read: {error}") from None
        if refusals and not (self.skip_unsupported and trials):
            way_out = "\nTo run the other tasks, set skip_unsupported=true." if trials else ""
            raise rp.UsageError(
                f"rollpool cannot honour {len(refusals)} of {len(refusals) + len(trials)} "
                "Harbor tasks:\n  " + "\n  ".join(refusals[:_MOST_NAMED]) + way_out
            )
        for line in refusals:
            log.warning("a Harbor task is skipped", reason=line)
        return trials

    def seats(self, agent: rp.Agent) -> Mapping[str, rp.Agent]:
        """Check the agent. There are no other seats, but this hook runs before any rollout."""
        if agent.runtime == "subprocess" or (
            agent.runtime is None
            and not self.image
            and any(trial.sandbox and trial.sandbox.image for trial in self.load())
        ):
            raise rp.UsageError(
                "Harbor tasks need the runtime 'docker' or 'apptainer'. Those with no "
                "docker_image can also run on 'bubblewrap'."
            )
        has_no_shell = agent.harness == "tools" and agent.base_url != NOWHERE
        if has_no_shell and not all(trial.mcp_servers for trial in self.load()):
            raise rp.UsageError(
                "Harbor tasks need a shell. Use the harness 'bash', or an agent's own program."
            )
        return {}

    def _folders(self) -> list[Path]:
        if not (top := Path(self.path)).is_dir():
            raise rp.UsageError(f"there is no folder {top}.")
        folders, seen = [], set()
        for folder, inner, names in os.walk(top, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:  # Links may lead in a circle.
                inner.clear()
                continue
            seen.add(real)
            inner[:] = [] if "task.toml" in names else sorted(n for n in inner if n[0] != ".")
            if "task.toml" in names:
                folders.append(Path(folder))
        if not folders:
            raise rp.UsageError(f"{top} holds no Harbor task: no folder in it has a task.toml.")
        return folders
