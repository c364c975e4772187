"""Carries the init's channel, its pipes and its connections to and from a hosted sandbox.

A provider offers only to run a command and return its output. So this script stays in the sandbox
(`serve`), and the worker hands it bytes by one command (`put`) and waits for bytes by another
(`get`). Both name a position in their stream, so either may be repeated. Like the init, it runs
with a small part of the standard library.
"""

import binascii
import os
import select
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable
else:
    import _socket as socket

UPLOAD, _DOOR = "/.rollpool/upload", "/.rollpool/socket"
FRAME = struct.Struct("<BII")  # A kind, a stream's number, and the length of what follows.
DATA, END, CLOSE, TAKEN, INPUT, OUTPUT, LISTEN, CONNECT = range(8)
CHANNEL = 0  # The stream of the init's requests and answers.
CHUNK, _WINDOW, _REPLY_BYTES = 1 << 16, 4 << 20, 2 << 20
_WAIT_S, _GATHER_S, _MOST_STREAMS = 20.0, 0.02, 512


class Stream:
    """One end of a pipe or a connection, whose other end is on the other machine."""

    def __init__(self, number: int, file: int, reads: bool, writes: bool) -> None:
        os.set_blocking(file, False)
        self.number, self.file, self.reads, self.writes = number, file, reads, writes
        self.socket = socket.socket(fileno=file) if reads and writes else None
        self.pending: list[tuple[bytes, list[int]]] = []  # To write, with descriptors to pass.
        self.has_ended = False
        self.sent = self.received = self.taken = 0  # Bytes since they were last acknowledged.


class Streams:
    """Turns what streams have to read into frames in `outbox`, and frames into writes."""

    def __init__(self, channel: int) -> None:
        self.poll = select.epoll()
        self.handlers: dict[int, Callable[[], object]] = {}
        self.streams: dict[int, Stream] = {}
        self.inbox, self.outbox = bytearray(), bytearray()
        self.passed: list[int] = []  # Descriptors that go with the channel's next data.
        self.add(CHANNEL, channel)

    def read_channel(self, channel: "socket.socket") -> bytes:
        raise NotImplementedError

    def open(self, kind: int, number: int, body: bytes) -> None:
        raise NotImplementedError

    def add(self, number: int, file: int, reads: bool = True, writes: bool = True) -> None:
        self.streams[number] = Stream(number, file, reads, writes)
        self.update(self.streams[number])

    def connect(self, number: int, end: "socket.socket", address: str | tuple[str, int]) -> None:
        if len(self.streams) < _MOST_STREAMS and not end.connect_ex(address):
            self.add(number, end.detach())
        else:
            end.close()
            self.send(END, number)
            self.send(CLOSE, number)

    def step(self, seconds: float) -> None:
        for file, _ in self.poll.poll(seconds):
            if file in self.handlers:
                self.handlers[file]()

    def send(self, kind: int, number: int, body: bytes = b"") -> None:
        self.outbox += FRAME.pack(kind, number, len(body)) + body

    def receive(self, data: bytes) -> None:
        """Raises ValueError for what no relay sends."""
        self.inbox += data
        while len(self.inbox) >= FRAME.size:
            kind, number, size = FRAME.unpack_from(self.inbox)
            if size > CHUNK:
                raise ValueError("a frame is too long")
            if len(body := bytes(self.inbox[FRAME.size : FRAME.size + size])) < size:
                return
            del self.inbox[: FRAME.size + size]
            if kind > TAKEN:
                self.open(kind, number, body)
            elif stream := self.streams.get(number):
                if kind == DATA and body:
                    stream.received += size
                    if stream.received > 3 * _WINDOW:
                        raise ValueError("a stream has overrun its window")
                    stream.pending.append((body, self.passed))
                    self.passed = []
                stream.has_ended |= kind == END
                stream.reads &= kind != CLOSE
                stream.sent -= _WINDOW // 4 if kind == TAKEN else 0
                self.update(stream)

    def read(self, stream: Stream, window: int = _WINDOW) -> None:
        if stream.reads and stream.sent < window:
            channel = stream.number == CHANNEL and stream.socket
            try:
                data = self.read_channel(channel) if channel else os.read(stream.file, CHUNK)
            except BlockingIOError:
                return self.update(stream)
            except OSError:
                data = b""
            self.send(DATA if data else END, stream.number, data)
            stream.reads, stream.sent = bool(data), stream.sent + len(data)
        return self.update(stream)

    def update(self, stream: Stream) -> None:
        """Write what can be written, and then watch the stream or close it."""
        try:
            self.write(stream)
        except BlockingIOError:
            pass
        except OSError:
            stream.writes, stream.pending = False, []
            self.send(CLOSE, stream.number)
        if self.handlers.pop(stream.file, None):
            self.poll.unregister(stream.file)
        events = select.EPOLLIN * (stream.reads and stream.sent < _WINDOW)
        if events := events | select.EPOLLOUT * (stream.writes and bool(stream.pending)):
            self.watch(stream.file, lambda: self.read(stream), events)
        elif not (stream.reads or stream.writes):
            self.drop(stream)

    def write(self, stream: Stream) -> None:
        while stream.writes and stream.pending:
            data, files = stream.pending[0]
            if files and stream.socket:
                rights = struct.pack(f"{len(files)}i", *files)
                size = stream.socket.sendmsg(
                    [data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)]
                )
                while files:
                    os.close(files.pop())
            else:
                size = os.write(stream.file, data)
            stream.pending[:1] = [(data[size:], files)] if size < len(data) else []
            stream.taken += size
            if stream.taken >= (part := _WINDOW // 4):  # Each acknowledgement may cost a command.
                stream.taken, stream.received = stream.taken - part, stream.received - part
                self.send(TAKEN, stream.number)
        if stream.writes and stream.has_ended:
            stream.writes = False
            if stream.socket:
                stream.socket.shutdown(socket.SHUT_WR)

    def watch(self, file: int, handler: "Callable[[], object]", events: int = 1) -> None:
        self.handlers[file] = handler
        self.poll.register(file, events)

    def drop(self, stream: Stream) -> None:
        del self.streams[stream.number]
        os.close(stream.socket.detach() if stream.socket else stream.file)


class Relay(Streams):
    """The sandbox's end. The streams that it opens have odd numbers."""

    def __init__(self, channel: int) -> None:
        super().__init__(channel)
        self.number = 1
        self.put_at = self.get_at = 0  # The positions of the inbox's end and the outbox's start.
        self.getter: socket.socket | None = None

    def serve(self, door: "socket.socket") -> None:
        self.watch(door.fileno(), lambda: self.take_request(socket.socket(fileno=accept(door))))
        answered_at = time.monotonic()
        while True:
            self.step(1)
            if self.getter and (self.outbox or time.monotonic() > answered_at + _WAIT_S):
                deadline = time.monotonic() + _GATHER_S
                while (left := deadline - time.monotonic()) > 0:
                    self.step(left)
                try:  # noqa: SIM105 (contextlib is not among the modules here)
                    self.getter.sendall(self.outbox[:_REPLY_BYTES])
                except OSError:  # The worker will ask again.
                    pass
                self.getter, answered_at = None, time.monotonic()  # That closes it.

    def take_request(self, caller: "socket.socket") -> None:
        verb, digits, data = read_all(caller).split(b" ", 2)
        if verb == b"put":
            data = data[self.put_at - int(digits) :]
            self.put_at += len(data)
            self.receive(data)
        elif int(digits) >= self.get_at:
            del self.outbox[: int(digits) - self.get_at]
            self.get_at, self.getter = int(digits), caller

    def read_channel(self, channel: "socket.socket") -> bytes:
        data = channel.recv(CHUNK)
        for _ in range(2):  # A command's output, and then its end, go before its exit status.
            for stream in [stream for stream in self.streams.values() if not stream.socket]:
                self.read(stream, 2 * _WINDOW)
        return data

    def open(self, kind: int, number: int, body: bytes) -> None:
        def connected() -> None:
            self.number += 2
            self.send(CONNECT, self.number, body)
            self.add(self.number, accept(listener))

        if kind == CONNECT:
            self.connect(number, socket.socket(), ("127.0.0.1", int(body)))
        elif kind == LISTEN:
            (listener := socket.socket()).bind(("127.0.0.1", int(body)))
            listener.listen(1024)
            self.watch(listener.fileno(), connected)
        else:
            theirs, ours = os.pipe()[:: 1 if kind == INPUT else -1]
            os.fchmod(theirs, 0o666)  # So that any user can open /dev/stdout.
            self.passed.append(theirs)
            self.add(number, ours, reads=kind == OUTPUT, writes=kind == INPUT)


def accept(listener: "socket.socket") -> int:
    return listener._accept()[0]  # type: ignore[attr-defined,no-any-return]


def read_all(connection: "socket.socket") -> bytes:
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def main(verb: str, *arguments: str) -> None:
    door = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    if verb == "serve":  # The arguments are the init's command.
        door.bind(_DOOR)
        door.listen(16)
        if os.fork():
            return
        os.setsid()
        for place in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), place)
        ours, theirs = socket.socketpair()
        if not os.fork():
            os.dup2(theirs.fileno(), 0)
            os.execv(arguments[0], arguments)
        theirs.close()
        Relay(ours.detach()).serve(door)
    position, text = arguments
    with open(UPLOAD if text == UPLOAD else os.devnull, "rb") as file:
        data = file.read() or binascii.a2b_base64(text)
    door.connect(_DOOR)
    door.sendall(f"{verb} {position} ".encode() + data)
    door.shutdown(socket.SHUT_WR)
    print(f"<{binascii.b2a_base64(read_all(door), newline=False).decode()}>")


if __name__ == "__main__":
    main(*sys.argv[1:])
