"""The process that keeps an embedded pool: it supervises the workers, and restarts the broker.

It ends everything when its owner writes to standard input, or dies.
"""

import asyncio
import gc
import os
import shutil
import signal
import sys
import time

import msgspec
import uvloop

from rollpool_protocol import log
from rollpool_protocol.errors import PoolError
from rollpool_worker.node import programs
from rollpool_worker.node.forker import Forker
from rollpool_worker.node.settings import NodeSettings
from rollpool_worker.node.supervisor import Supervisor

_TEARDOWN_ON_CLOSE_S, _TEARDOWN_ON_DEATH_S = 30.0, 2.0
_MOST_FAILED_STARTS = 5
_OWNER_CHECK_S = 0.25


class _Broker:
    """It stops when its standard input closes, and its standard output closes when it ends."""

    def __init__(self, address: str, page: list[int], beside: Forker | None = None) -> None:
        """The first is a fork, made `beside` the first template."""
        module = "rollpool.web.embedded" if page else "rollpool_broker.serve"
        (stdin, self._input), (self.output, stdout) = os.pipe(), os.pipe()
        self.started = time.monotonic()
        self.process = programs.start(
            [module, address, *map(str, page)],
            stdin=stdin,
            stdout=stdout,
            pass_fds=page,
            withheld=[self._input, self.output, beside.fileno()] if beside else [],
            fork=beside is not None,
        )
        os.close(stdin)
        os.close(stdout)

    def bury(self) -> int:
        os.close(self._input)
        os.close(self.output)
        return self.process.wait()


class _Keeper:
    def __init__(
        self, address: str, folder: str, settings: NodeSettings, owner: int, page: list[int]
    ) -> None:
        """`page` is empty, or has the descriptor of a listening socket for the live page."""
        self._address, self._owner, self._page = address, owner, page
        self._folder, self._settings = folder, settings
        self._failed_starts = 0
        # Most of what these two import is loaded here already, and nothing runs here yet.
        gc.freeze()
        gc.set_threshold(20_000)  # Imports make many objects, and no garbage.
        self._forker = Forker(folder, fork=True, withheld=page)
        self._broker = _Broker(address, page, beside=self._forker)

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._supervisor = Supervisor(
            self._address,
            self._folder,
            self._settings,
            lambda: [self._broker.process.pid],
            forker=self._forker,
        )
        self._loop.add_reader(self._broker.output, self._on_broker_exit)
        self._loop.add_reader(0, self._on_owner_input)
        self._loop.add_signal_handler(signal.SIGTERM, self._supervisor.stop, False)
        self._check_owner()
        try:
            await self._supervisor.run()
        finally:
            self._broker.process.kill()
            self._broker.process.wait()

    def _on_broker_exit(self) -> None:
        self._loop.remove_reader(self._broker.output)
        status = self._broker.bury()
        failed_start = status > 0 and time.monotonic() - self._broker.started < 5
        self._failed_starts = self._failed_starts + 1 if failed_start else 0
        if self._failed_starts >= _MOST_FAILED_STARTS:
            self._supervisor.fail("the broker dies as it starts. Its errors are above.")
        elif not self._supervisor.stopping:
            self._broker = _Broker(self._address, self._page)
            self._loop.add_reader(self._broker.output, self._on_broker_exit)
            log.warning(f"the broker ended with status {status}, and was restarted")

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


def _keep(address: str, folder: str, settings: str, owner: str, *page: str) -> None:
    node = msgspec.json.decode(settings, type=NodeSettings)
    try:
        uvloop.run(_Keeper(address, folder, node, int(owner), [*map(int, page)]).run())
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    try:
        _keep(*sys.argv[1:])
    except PoolError as error:
        sys.exit(f"rollpool: {error}")
    programs.exit_now(0)  # Its owner is waiting, and unloading modules takes a while.
