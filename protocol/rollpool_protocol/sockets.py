"""ZeroMQ sockets on an asyncio loop."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from rollpool_protocol.errors import UsageError
from rollpool_protocol.link import Dialer
from rollpool_protocol.session import FRAME_BYTES, HEADER

LIVENESS_S = 10.0
PULSE_S = 1.0
_FRAMES_PER_TURN = 256
# Plain integers: pyzmq's enums cost a microsecond for each `&`.
_EVENTS, _POLLIN, _DONTWAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)
_MORE_DONTWAIT = int(zmq.SNDMORE | zmq.DONTWAIT)
_RCVMORE = int(zmq.RCVMORE)


def new_peer_id() -> str:
    return secrets.token_hex(8)


class _Reader:
    """Drains a socket whose descriptor signals only changes, never a standing backlog."""

    def __init__(self, socket: zmq.Socket[bytes], read_one: Callable[[], None]) -> None:
        self._socket, self._read_one = socket, read_one
        self._loop = asyncio.get_running_loop()
        self._fd = int(socket.getsockopt(zmq.FD))
        self._loop.add_reader(self._fd, self.drain)
        self._loop.call_soon(self.drain)

    def drain(self) -> None:
        for _ in range(_FRAMES_PER_TURN):
            if not self._readable():
                return
            self._read_one()
        self._loop.call_soon(self.drain)

    def recheck(self) -> None:
        """Call after sending, which can swallow the signal for a message that is waiting."""
        if self._readable():
            self._loop.call_soon(self.drain)

    def _readable(self) -> bool:
        return not self._socket.closed and bool(int(self._socket.get(_EVENTS)) & _POLLIN)

    def close(self, linger_ms: int) -> None:
        self._loop.remove_reader(self._fd)
        self._socket.close(linger_ms)


class _Socket:
    """What both ends share: options, a reader, a monitor, and one flush for each loop turn."""

    def __init__(self, kind: int, address: str, liveness_s: float, watched: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(kind)
        # Sessions bound the bytes in flight. A full pipe would stop ZeroMQ answering heartbeats.
        socket.sndhwm = socket.rcvhwm = 0
        socket.maxmsgsize = FRAME_BYTES + HEADER.size
        socket.ipv6 = "[" in address
        # ZeroMQ's thread answers these without the GIL, so a busy peer still counts as alive.
        socket.heartbeat_ivl = round(liveness_s * 100)
        socket.heartbeat_timeout = round(liveness_s * 450)
        self._monitor = socket.get_monitor_socket(watched)
        self._reader = _Reader(socket, self._read_frame)
        self._monitor_reader = _Reader(self._monitor, self._read_event)
        self._flush_due = False

    def wake(self) -> None:
        if not self._flush_due and not self._socket.closed:
            self._flush_due = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        if not self._socket.closed:
            try:
                self._write_frames()
            finally:
                self._flush_due = False
            self._reader.recheck()

    def close(self, linger_ms: int = 0) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._monitor_reader.close(0)
            self._reader.close(linger_ms)
            self._context.term()

    def _read_event(self) -> None:
        self._on_event(parse_monitor_message(self._monitor.recv_multipart())["event"])

    def _on_event(self, event: int) -> None:
        raise NotImplementedError

    def _read_frame(self) -> None:
        raise NotImplementedError

    def _write_frames(self) -> None:
        raise NotImplementedError


class DialSocket(_Socket):
    """A peer's connection to the broker, which it keeps dialling for as long as it is open."""

    def __init__(self, address: str, peer: str) -> None:
        watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        super().__init__(zmq.DEALER, address, LIVENESS_S, watched)
        self.link = Dialer(self.wake)
        self.down_since: float | None = time.monotonic()
        self._socket.routing_id = peer.encode()
        self._socket.reconnect_ivl, self._socket.reconnect_ivl_max = 10, 250
        try:
            self._socket.connect(address)
        except zmq.ZMQError as error:
            super().close()
            raise UsageError(
                f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}. "
                "Give the name or IP address of the broker's host."
            ) from None
        self._pulse_timer = self._loop.call_later(PULSE_S, self._pulse)

    def close(self, linger_ms: int = 0) -> None:
        self._pulse_timer.cancel()
        self.link.disconnected()
        super().close(linger_ms)

    def _pulse(self) -> None:
        self._pulse_timer = self._loop.call_later(PULSE_S, self._pulse)
        self.link.pulse()

    def _on_event(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.down_since = None
            self.link.connected()
        else:
            self._reader.drain()  # The broker's last frames may say why it went.
            self.down_since = self.down_since or time.monotonic()
            self.link.disconnected()

    def _read_frame(self) -> None:
        self.link.on_frame(self._socket.recv(_DONTWAIT))

    def _write_frames(self) -> None:
        for frame in self.link.frames():
            # The peer learns of a dropped frame from the count.
            with contextlib.suppress(zmq.Again):
                self._socket.send(frame, _DONTWAIT)


class ListenSocket(_Socket):
    """The broker's socket. A subclass handles frames, and sends from `_write_frames`."""

    def __init__(self, address: str, liveness_s: float) -> None:
        super().__init__(zmq.ROUTER, address, liveness_s, zmq.EVENT_DISCONNECTED)
        self._socket.router_mandatory = self._socket.router_handover = 1
        self._socket.backlog = 4096
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise UsageError(
                f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}. "
                "Choose another address, or stop what is using it."
            ) from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _on_frame(self, peer: str, frame: bytes) -> None:
        raise NotImplementedError

    def _read_frame(self) -> None:
        socket = self._socket
        peer, frame = socket.recv(_DONTWAIT), socket.recv(_DONTWAIT)
        while socket.get(_RCVMORE):  # No peer of ours sends several parts.
            socket.recv(_DONTWAIT)
        self._on_frame(peer.decode("latin-1"), frame)

    def _send(self, peer: str, frame: bytes) -> bool:
        """False when ZeroMQ has no connection to the peer."""
        try:
            self._socket.send(peer.encode("latin-1"), _MORE_DONTWAIT)
            self._socket.send(frame, _DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True
