"""The worker's end of the processes that hold TextArena's games."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import AsyncIterator
from typing import Any

from rollpool.adapters.sidecar import Sidecar
from rollpool_episode.errors import InfrastructureError

_HOST = os.path.join(os.path.dirname(__file__), "host.py")
_LINE_BYTES = 64 << 20


class Game:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def ask(self, name: str, **arguments: object) -> dict[str, Any]:
        self._writer.write(json.dumps([name, arguments]).encode() + b"\n")
        with contextlib.suppress(ConnectionError):
            if (line := await self._reader.readline()).endswith(b"\n"):
                return dict(json.loads(line))
        raise InfrastructureError("the game's process has died")


class Games(Sidecar):
    def __init__(self, game: str, options: dict[str, Any], python: str | None) -> None:
        self._arguments = [game, json.dumps(options, sort_keys=True)]
        self._python = python
        self._control: socket.socket | None = None
        super().__init__(f"TextArena's {game!r}", python, *self._arguments)

    def launch(self) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            # The order of a set must be the same on whichever node replays a game.
            env = os.environ | {"PYTHONHASHSEED": "0"}
            command = [self._python or sys.executable, _HOST, *self._arguments]
            self.spawn(command, stdin=theirs.fileno(), env=env)

    async def answers(self) -> bool:
        with contextlib.suppress(OSError):
            return self._control is not None and bool(self._control.recv(1))
        return False

    def stop(self) -> None:
        super().stop()
        if self._control is not None:
            self._control.close()

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Game]:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                await self._hand_over(theirs)
            reader, writer = await asyncio.open_unix_connection(sock=ours.dup(), limit=_LINE_BYTES)
        try:
            yield Game(reader, writer)
        finally:
            writer.transport.abort()

    async def _hand_over(self, end: socket.socket) -> None:
        while True:
            await self.make_ready()
            assert self._control is not None
            try:
                socket.send_fds(self._control, [b"!"], [end.fileno()])
                return
            except (BlockingIOError, ConnectionError):  # It is behind with its forks, or dying.
                await asyncio.sleep(0.05)
