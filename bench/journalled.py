"""A pool whose broker keeps a journal, started as a user would: by its two commands."""

import asyncio
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

import rollpool as rp


class Relay:
    """Stands between the broker and all its peers, and counts the bytes that pass either way."""

    def __init__(self) -> None:
        self.passed = 0

    async def listen(self, path: str, broker_path: str) -> asyncio.Server:
        async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            answers, onward = await asyncio.open_unix_connection(broker_path)
            with suppress(asyncio.CancelledError):  # Python 3.11 would log it as an error.
                await asyncio.gather(self._pass(reader, onward), self._pass(answers, writer))

        return await asyncio.start_unix_server(join, path)

    async def _pass(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while (data := await reader.read(1 << 20)) and not writer.is_closing():
                self.passed += len(data)
                writer.write(data)
        writer.close()


@contextmanager
def _command(*words: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", "rollpool", *words]
    # An embedded pool has a session of its own too, and Linux shares out the cores by session.
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@asynccontextmanager
async def journalled_pool(workers: int, relay: Relay | None) -> AsyncIterator[rp.AsyncPool]:
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        path = f"{folder}/broker"
        broker = stack.enter_context(
            _command("broker", f"--bind=ipc://{path}", f"--state={folder}/state")
        )
        if not (broker.stdout and broker.stdout.readline()):
            raise RuntimeError("the broker did not start")
        if relay is not None:
            stack.callback((await relay.listen(f"{folder}/relay", path)).close)
            path = f"{folder}/relay"
        sizes = f"--workers={workers}", "--grace=0"
        stack.enter_context(_command("worker", f"--broker=ipc://{path}", *sizes))
        pool = await stack.enter_async_context(rp.AsyncPool.connect(f"ipc://{path}", run="bench"))
        while len((await pool.status())["workers"]) < workers:
            await asyncio.sleep(0.02)
        yield pool
