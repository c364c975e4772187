"""The worker's end of the relay. It makes a hosted init look like one on this machine."""

import fcntl
import itertools
import os
import socket
from pathlib import Path

from rollpool_worker.runtimes.hosted.relay import (
    CHUNK,
    CLOSE,
    END,
    INPUT,
    LISTEN,
    OUTPUT,
    Streams,
)
from rollpool_worker.runtimes.sandbox_init import REQUEST

_MOST_STREAMS, _MOST_LISTENERS = 512, 64  # The sandbox is not trusted to keep its count down.


class Link(Streams):
    """A port inside is a Unix socket in `folder` here, so the worker opens none for it."""

    def __init__(self, channel: socket.socket, folder: Path) -> None:
        super().__init__(channel.detach())
        self._folder = os.open(folder, os.O_RDONLY)
        self._numbers, self._listeners = itertools.count(2, 2), itertools.count()
        self._unread = 0  # Of the present request. Descriptors must stay with a request's head.

    def read_channel(self, channel: socket.socket) -> bytes:
        data, files, _, _ = socket.recv_fds(channel, min(self._unread or REQUEST.size, CHUNK), 3)
        if data:
            self._unread = self._unread - len(data) if self._unread else REQUEST.unpack(data)[0]
        for file in files:
            reads = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            self.send(INPUT if reads else OUTPUT, number := next(self._numbers))
            self.add(number, file, reads, not reads)
        return data

    def open(self, kind: int, number: int, body: bytes) -> None:
        path = f"/proc/self/fd/{self._folder}/port-{int(body)}"  # The real path may be too long.
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as end:
            if kind == LISTEN and next(self._listeners) < _MOST_LISTENERS:
                end.bind(path)
                end.listen(_MOST_STREAMS)
                self.passed.append(end.detach())
            elif kind == LISTEN or number in self.streams or number % 2 == 0:
                raise ValueError("a stream was opened out of turn")
            elif len(self.streams) < _MOST_STREAMS and not end.connect_ex(path):
                self.add(number, end.detach())
            else:
                self.send(END, number)
                self.send(CLOSE, number)

    def close(self) -> None:
        self.poll.close()
        for stream in list(self.streams.values()):
            self.passed += [file for _, files in stream.pending for file in files]
            self.drop(stream)
        for file in (self._folder, *self.passed):
            os.close(file)
