"""A pool's own broker and workers, as its owner sees them: one keeper process."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys

import msgspec

from rollpool_worker.node.folder import make_private_folder
from rollpool_worker.node.programs import PYTHON
from rollpool_worker.node.settings import NodeSettings

_STOP_S = 40.0


class Embedded:
    def __init__(self, settings: NodeSettings, page: socket.socket | None = None) -> None:
        self._folder = make_private_folder()
        self.address = f"ipc://{self._folder}/broker"
        described = msgspec.json.encode(settings).decode()
        passed = [] if page is None else [page.fileno()]
        arguments = [self.address, self._folder, described, *map(str, [os.getpid(), *passed])]
        # A new interpreter, so that the owner's script is never imported again. Its own session,
        # so that Ctrl-C reaches the owner alone, and it can clean up after any end of the owner.
        self._keeper = subprocess.Popen(
            [*PYTHON, "rollpool.client.keeper", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=None if sys.__stderr__ else subprocess.DEVNULL,  # Or a socket takes its number.
            bufsize=0,
            pass_fds=passed,
            start_new_session=True,
        )

    def exit_status(self) -> int | None:
        return self._keeper.poll()

    async def stop(self) -> None:
        keeper = self._keeper
        assert keeper.stdin is not None
        with contextlib.suppress(BrokenPipeError, ValueError), keeper.stdin:
            keeper.stdin.write(b".")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_S):
                while keeper.poll() is None:
                    await asyncio.sleep(0.005)
        keeper.kill()
        keeper.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
