"""The worker's end of the relay. It makes a hosted init look like one on this machine."""

import asyncio
import fcntl
import itertools
import os
import socket
from pathlib import Path

from rollpool_episode.errors import InfrastructureError
from rollpool_worker.runtimes.hosted.relay import CHUNK, CONNECT, INPUT, LISTEN, OUTPUT, Streams
from rollpool_worker.runtimes.init_channel import InitChannel
from rollpool_worker.runtimes.network import Dial, Gateway
from rollpool_worker.runtimes.sandbox_init import REQUEST

_FIRST_PORT = 14711  # Below those that a kernel hands out, and no known service's.


class Link(Streams):
    """A port inside leads to a Unix socket in `folder`, so the worker opens no port for it."""

    def __init__(self, channel: socket.socket, folder: Path) -> None:
        super().__init__(channel.detach())
        self.has_frames, self.numbers = asyncio.Event(), itertools.count(2, 2)
        self._folder = os.open(folder, os.O_RDONLY)
        self._unread = 0  # Of the present request. Descriptors must stay with a request's head.

    def path(self, port: int) -> str:
        return f"/proc/self/fd/{self._folder}/from-{port}"  # The real one may be too long.

    def send(self, kind: int, number: int, body: bytes = b"") -> None:
        super().send(kind, number, body)
        self.has_frames.set()

    def read_channel(self, channel: socket.socket) -> bytes:
        data, files, _, _ = socket.recv_fds(channel, min(self._unread or REQUEST.size, CHUNK), 3)
        if data:
            self._unread = self._unread - len(data) if self._unread else REQUEST.unpack(data)[0]
        for file in files:
            reads = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            self.send(INPUT if reads else OUTPUT, number := next(self.numbers))
            self.add(number, file, reads, not reads)
        return data

    def open(self, kind: int, number: int, body: bytes) -> None:
        if kind != CONNECT or number in self.streams or number % 2 == 0:
            raise ValueError("a stream was opened out of turn")
        path = self.path(int(body))
        self.connect(
            number, socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK), path
        )

    def close(self) -> None:
        self.poll.close()
        os.close(self._folder)
        for stream in list(self.streams.values()):
            self.drop(stream)


class LinkGateway(Gateway):
    def __init__(self, channel: InitChannel, link: Link) -> None:
        super().__init__(channel)
        self._link, self._ports = link, itertools.count(_FIRST_PORT)

    async def _serve(self, dial: Dial) -> int:
        if self._link.poll.closed:
            raise InfrastructureError("the sandbox is lost")
        (listener := socket.socket(socket.AF_UNIX)).bind(self._link.path(port := next(self._ports)))
        self._link.send(LISTEN, 0, b"%d" % port)
        await self._accept(listener, dial)
        return port

    async def _connect_inside(self, port: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        self._link.send(CONNECT, number := next(self._link.numbers), b"%d" % port)
        self._link.add(number, theirs.detach())
        return ours
