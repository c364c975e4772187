"""The process that keeps an embedded pool: it supervises the workers, and restarts the broker.

It ends everything when its owner writes to standard input, or dies.
"""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time

import msgspec
import uvloop

from rollpool_protocol import log
from rollpool_protocol.errors import PoolError
from rollpool_worker.node.settings import NodeSettings
from rollpool_worker.node.supervisor import Supervisor

_TEARDOWN_ON_CLOSE_S, _TEARDOWN_ON_DEATH_S = 30.0, 2.0
_MOST_FAILED_STARTS = 5
_OWNER_CHECK_S = 0.25


class _Keeper:
    def __init__(
        self, address: str, folder: str, settings: NodeSettings, owner: int, page: list[int]
    ) -> None:
        """`page` is empty, or has the descriptor of a listening socket for the live page."""
        self._address, self._owner, self._page = address, owner, page
        self._loop = asyncio.get_running_loop()
        self._failed_starts = 0
        self._supervisor = Supervisor(address, folder, settings, lambda: [self._broker.pid])
        self._start_broker()

    async def run(self) -> None:
        self._loop.add_reader(0, self._on_owner_input)
        self._loop.add_signal_handler(signal.SIGTERM, self._supervisor.stop, False)
        self._check_owner()
        try:
            await self._supervisor.run()
        finally:
            self._broker.kill()
            self._broker.wait()

    def _start_broker(self) -> None:
        module = "rollpool.web.embedded" if self._page else "rollpool_broker.serve"
        self._broker = subprocess.Popen(
            [sys.executable, "-P", "-m", module, self._address, *map(str, self._page)],
            pass_fds=self._page,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._broker.stdout is not None
        self._loop.add_reader(self._broker.stdout, self._on_broker_exit, time.monotonic())

    def _on_broker_exit(self, started: float) -> None:
        with self._broker as broker:
            assert broker.stdout is not None
            self._loop.remove_reader(broker.stdout)
        failed_start = broker.returncode > 0 and time.monotonic() - started < 5
        self._failed_starts = self._failed_starts + 1 if failed_start else 0
        if self._failed_starts >= _MOST_FAILED_STARTS:
            self._supervisor.fail("the broker dies as it starts. Its errors are above.")
        elif not self._supervisor.stopping:
            self._start_broker()
            log.warning(f"the broker ended with status {broker.returncode}, and was restarted")

    def _on_owner_input(self) -> None:
        self._loop.remove_reader(0)
        closed = bool(os.read(0, 1))
        self._supervisor.stop(False, _TEARDOWN_ON_CLOSE_S if closed else _TEARDOWN_ON_DEATH_S)

    def _check_owner(self) -> None:
        # A fork of the owner, such as a data loader, keeps the pipe open after the owner's death.
        if os.getppid() == self._owner:
            self._loop.call_later(_OWNER_CHECK_S, self._check_owner)
        else:
            self._supervisor.stop(False, _TEARDOWN_ON_DEATH_S)


async def _keep(address: str, folder: str, settings: str, owner: str, *page: str) -> None:
    node = msgspec.json.decode(settings, type=NodeSettings)
    try:
        await _Keeper(address, folder, node, int(owner), [*map(int, page)]).run()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    try:
        uvloop.run(_keep(*sys.argv[1:]))
    except PoolError as error:
        sys.exit(f"rollpool: {error}")
