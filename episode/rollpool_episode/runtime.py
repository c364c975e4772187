"""Where an agent's program and its commands run."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt


class Sandbox(BaseModel):
    """What a task needs of its runtime."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    isolated: bool = False
    image: str | None = None
    cpus: PositiveFloat | None = None
    memory_bytes: PositiveInt | None = None
    disk_bytes: PositiveInt | None = None
    processes: PositiveInt | None = None
    network: Literal["open", "closed"] | None = None
    allow: tuple[str, ...] = ()
    block: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    """A command that has ended. A limit that it ran into is part of the result, not an error."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool = False


class Process(Protocol):
    """A command that is running. Both of its outputs must be read, or it may block."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    async def wait(self) -> int: ...

    async def stop(self) -> None:
        """End it, and whatever it has started."""


class Runtime(ABC):
    """A place to run commands. Each rollout gets a copy of the agent's, which it starts and stops.

    A command is a list of arguments, never a shell line. A relative path starts at `workdir`.
    A fault of the runtime itself raises `rp.InfrastructureError`.
    """

    isolated: ClassVar[bool] = False
    workdir: str
    """Set by `start`. The same for every attempt of a rollout."""

    @abstractmethod
    async def start(self, name: str, sandbox: Sandbox) -> None:
        """`name` is safe in a path, and the same for every attempt of one rollout."""

    @abstractmethod
    async def stop(self) -> None:
        """Leave nothing behind. Also called when `start` has failed or was cancelled."""

    @abstractmethod
    async def background(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None
    ) -> Process: ...

    @abstractmethod
    async def read(self, path: str, *, max_bytes: int = 64 << 20) -> bytes: ...

    @abstractmethod
    async def write(self, path: str, data: bytes | str) -> None:
        """Folders on the way are made."""

    @abstractmethod
    async def reach(self, port: int) -> str:
        """The origin, such as `http://127.0.0.1:8000`, of the worker's port as seen from inside."""

    async def run(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        input: bytes | str = b"",
        timeout: float | None = None,
    ) -> Result:
        raise NotImplementedError
