"""The supervisor's handle on the template process."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Callable

import msgspec

from rollpool_worker.node.settings import Exited, Forked, WorkerSpec

_decode = msgspec.json.Decoder(Forked | Exited).decode


class Forker:
    def __init__(self, folder: str, on_news: Callable[[Forked | Exited | None], None]) -> None:
        """`on_news` is given None when the template has died."""
        self._control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "rollpool_worker.node.template", folder],
                stdin=theirs.fileno(),
                stdout=sys.stderr,  # Standard output is for results, not for what tools print.
                start_new_session=True,
            )
        self._on_news = on_news
        self._pending = b""
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._control, self._read)

    def fork(self, spec: WorkerSpec) -> None:
        try:
            self._control.sendall(msgspec.json.encode(spec) + b"\n")
        except ConnectionError:
            return  # `_read` reports it.

    def close(self) -> None:
        if self._control.fileno() >= 0:
            self._loop.remove_reader(self._control)
            self._control.close()

    def _read(self) -> None:
        try:
            data = self._control.recv(65536)
        except ConnectionError:
            data = b""
        if not data:
            self.close()
            self._on_news(None)
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            self._on_news(_decode(line))
