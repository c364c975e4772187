"""The worker's end of the connection to a sandbox's init process."""

import asyncio
import contextlib
import itertools
import marshal
import os
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

from rollpool_episode.errors import InfrastructureError
from rollpool_worker.runtimes.pipes import ReadPipe, WritePipe
from rollpool_worker.runtimes.sandbox_init import ANSWER, EXITED, REQUEST

_LOST = "the sandbox was killed, or has stopped"


class Command:
    """A command that runs in the sandbox. It is what `Runtime.background` returns."""

    def __init__(
        self, channel: "InitChannel", number: int, stdin: int, stdout: int, stderr: int
    ) -> None:
        self._channel, self._number = channel, number
        self.pipes = WritePipe(stdin), ReadPipe(stdout), ReadPipe(stderr)
        self.stdin = self.pipes[0].writer()
        self.stdout, self.stderr = self.pipes[1].stream, self.pipes[2].stream
        self.exit_code: int | None = None
        self.ended = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not (self.ended.is_set() and all(pipe.is_closing() for pipe in self.pipes))

    async def wait(self) -> int:
        await self.ended.wait()
        if self.exit_code is None:
            raise InfrastructureError(_LOST)
        return self.exit_code

    async def stop(self) -> None:
        if not self._channel.closed:
            await self._channel.ask("stop", self._number)
            await self.ended.wait()

    def close(self) -> None:
        self.pipes[0].abort()
        for pipe in self.pipes:
            pipe.close()
        self.ended.set()


class InitChannel:
    """Sends requests to `sandbox_init.py`. A command's pipes are passed along as descriptors."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.closed = False
        self._socket, self._loop = connection, asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[int]] = {}
        self._commands: dict[int, Command] = {}
        self._outbox: deque[tuple[memoryview, list[int]]] = deque()
        self._inbox = b""
        self._received: deque[int] = deque()
        self._loop.add_reader(connection.fileno(), self._read)

    async def ask(self, name: str, *arguments: object, files: Sequence[int] = ()) -> int:
        """Send a request, and return its answer. This closes the descriptors in `files`."""
        number = self._send(name, arguments, list(files))
        self._asked[number] = self._loop.create_future()
        return await self._asked[number]

    def start(self, name: str, *arguments: object) -> Command:
        ends: list[int] = []
        try:
            for _ in range(3):
                ends += os.pipe()
                with contextlib.suppress(OSError):  # So that any user can open /dev/stdout.
                    os.fchmod(ends[-1], 0o666)
        except OSError as error:
            _close(ends)
            raise InfrastructureError(f"the worker cannot make a pipe: {error}") from None
        theirs, ours = [ends[0], ends[3], ends[5]], [ends[1], ends[2], ends[4]]
        try:
            number = self._send(name, arguments, theirs)
        except BaseException:
            _close(ours)
            raise
        self._commands = {n: command for n, command in self._commands.items() if command.is_open}
        self._commands[number] = Command(self, number, *ours)
        return self._commands[number]

    async def new_socket(self) -> socket.socket:
        """A TCP socket in the sandbox's own network, for the worker to listen or connect with."""
        await self.ask("socket")
        if not self._received:
            raise InfrastructureError("the worker has no file descriptors left")
        return socket.socket(fileno=self._received.popleft())

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        _close([*self._received, *(file for _, files in self._outbox for file in files)])
        self._received.clear()
        self._outbox.clear()
        for answer in self._asked.values():
            if not answer.done():
                answer.set_exception(InfrastructureError(_LOST))
        for command in self._commands.values():
            command.close()
        self._commands.clear()

    def _send(self, name: str, arguments: tuple[Any, ...], files: list[int]) -> int:
        if self.closed:
            _close(files)
            raise InfrastructureError(_LOST)
        body = marshal.dumps((number := next(self._numbers), name, arguments))
        self._outbox.append((memoryview(REQUEST.pack(len(body)) + body), files))
        self._flush()
        if self.closed:
            raise InfrastructureError(_LOST)
        return number

    def _flush(self) -> None:
        while self._outbox:
            data, files = self._outbox[0]
            try:
                if files:
                    sent = socket.send_fds(self._socket, [data], files)
                else:
                    sent = self._socket.send(data)
            except BlockingIOError:
                self._loop.add_writer(self._socket.fileno(), self._flush)
                return
            except OSError:
                self.close()
                return
            _close(files)
            self._outbox.popleft()
            if sent < len(data):
                self._outbox.appendleft((data[sent:], []))
        self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            data, files, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
        except BlockingIOError:
            return
        except OSError:
            data, files = b"", []
        self._received += files
        if not data:
            self.close()
            return
        data = self._inbox + data
        whole = len(data) - len(data) % ANSWER.size
        self._inbox = data[whole:]
        for number, kind, value in ANSWER.iter_unpack(data[:whole]):
            if kind == EXITED and (command := self._commands.get(number)):
                command.exit_code = value
                command.pipes[0].abort()
                command.ended.set()
            elif (answer := self._asked.pop(number, None)) and not answer.done():
                answer.set_result(value)


def _close(files: Sequence[int]) -> None:
    for file in files:
        os.close(file)
