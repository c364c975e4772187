"""The worker's end of `server.py`, and of the processes that it forks."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from rollpool.adapters.sidecar import Sidecar
from rollpool_episode.errors import InfrastructureError
from rollpool_worker.process.child import CHANNEL

SERVER = os.path.realpath(Path(__file__).with_name("server.py"))
_LINE_BYTES = 64 << 20


class Fork:
    """The connection to one forked process, which ends when the connection does."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._turn, self._unread = asyncio.Lock(), 0

    async def ask(self, name: str, /, **arguments: object) -> Any:
        """Call a method of the fork's session. Raises RuntimeError if that raises."""
        try:
            async with self._turn:
                self._writer.write(json.dumps([name, arguments]).encode() + b"\n")
                self._unread += 1
                while self._unread:  # A caller that was cancelled has left its answer.
                    answer = json.loads(await self._reader.readline())
                    self._unread -= 1
        except (ConnectionError, ValueError):
            raise InfrastructureError("the environment's process has died") from None
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        self._writer.transport.abort()


class ForkingHost(Sidecar):
    """The process of `server.py`, for the library that `script` wraps."""

    def __init__(self, label: str, python: str | None, script: Path, **settings: object) -> None:
        self._python, self._script = python or sys.executable, os.path.realpath(script)
        self._settings = json.dumps(settings, sort_keys=True)
        super().__init__(label, python, script.parent.name, self._settings)

    def launch(self) -> None:
        self.start([], dict(os.environ))

    def start(self, launcher: list[str], env: dict[str, str]) -> None:
        command = [*launcher, self._python, SERVER, self._script, self._settings]
        # The order of a set must be the same on whichever node replays an episode.
        env = env | {"PYTHONHASHSEED": "0"}
        self._channel = self.spawn(command, stdin=CHANNEL, env=env).channel
        self._channel.socket.setblocking(False)

    async def is_up(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._channel.socket.recv(1))
        return False

    async def fork(self) -> Fork:
        while True:
            await self.make_ready()
            try:
                connection = self._channel.request_fork()
            except (BlockingIOError, ConnectionError):  # It is behind with its forks, or dying.
                await asyncio.sleep(0.05)
            else:
                return Fork(*await asyncio.open_unix_connection(sock=connection, limit=_LINE_BYTES))

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Fork]:
        with contextlib.closing(await self.fork()) as fork:
            yield fork
