"""Streams over pipes whose descriptors we own.

The loops' own pipe transports differ in who closes the descriptor, and uvloop closes it twice.
"""

import asyncio
import os

_HIGH_WATER = 1 << 18


class ReadPipe(asyncio.ReadTransport):
    def __init__(self, file: int) -> None:
        super().__init__()
        os.set_blocking(file, False)
        self._file, self._loop = file, asyncio.get_running_loop()
        self.stream = asyncio.StreamReader(limit=1 << 20)
        self.stream.set_transport(self)
        self.resume_reading()

    def pause_reading(self) -> None:
        if self._file >= 0:
            self._loop.remove_reader(self._file)

    def resume_reading(self) -> None:
        if self._file >= 0:
            self._loop.add_reader(self._file, self._read)

    def is_closing(self) -> bool:
        return self._file < 0

    def close(self) -> None:
        if self._file >= 0:
            self.pause_reading()
            os.close(self._file)
            self._file = -1
            self.stream.feed_eof()

    def _read(self) -> None:
        try:
            data = os.read(self._file, 1 << 18)
        except BlockingIOError:
            return
        if data:
            self.stream.feed_data(data)
        else:
            self.close()


class WritePipe(asyncio.WriteTransport):
    def __init__(self, file: int) -> None:
        super().__init__()
        os.set_blocking(file, False)
        self._file, self._loop = file, asyncio.get_running_loop()
        self._pending = bytearray()
        self._closing = self._paused = False
        self._protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())

    def writer(self) -> asyncio.StreamWriter:
        return asyncio.StreamWriter(self, self._protocol, None, self._loop)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if data and not self._closing:
            self._pending += data
            self._flush()

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        self.close()

    def get_write_buffer_size(self) -> int:
        return len(self._pending)

    def is_closing(self) -> bool:
        return self._closing

    def close(self) -> None:
        self._closing = True
        if not self._pending:
            self.abort()

    def abort(self) -> None:
        self._closing = True
        self._pending.clear()
        if self._file >= 0:
            self._loop.remove_writer(self._file)
            os.close(self._file)
            self._file = -1
            self._protocol.connection_lost(None)

    def _flush(self) -> None:
        try:
            del self._pending[: os.write(self._file, self._pending)]
        except BlockingIOError:
            pass
        except OSError:
            self.abort()
            return
        if self._paused != (full := len(self._pending) > _HIGH_WATER):
            self._paused = full
            (self._protocol.pause_writing if full else self._protocol.resume_writing)()
        if self._pending:
            self._loop.add_writer(self._file, self._flush)
        elif self._closing:
            self.abort()
        else:
            self._loop.remove_writer(self._file)
