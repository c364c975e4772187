"""A client's connection to its broker: opening it, watching it, and saying goodbye."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollpool.client.core import ClientCore
from rollpool.client.embedded.broker import Page
from rollpool.client.embedded.launch import Embedded, start_embedded
from rollpool.client.jobs.table import JobTable
from rollpool.client.mailbox import Mailbox
from rollpool_episode.api.folder import read_part
from rollpool_protocol import log
from rollpool_protocol.errors import PoolError
from rollpool_protocol.link.address import FILE
from rollpool_protocol.link.keys import Key
from rollpool_protocol.link.sockets import DialSocket, new_peer_id
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.status import PoolStatus
from rollpool_worker.process.child import describe_exit
from rollpool_worker.process.restarts import RestartLimit
from rollpool_worker.settings import NodeSettings

CONNECT_S = 10.0
PATIENCE_S = 300.0
_EMBEDDED_START_S = 120.0
_WARN_AFTER_S = 5.0
_REBUFFED_S = 3.0
_CHECK_S = 0.25
_GOODBYE_S = 2.0


@dataclass(frozen=True)
class Remote:
    """A running broker to connect to, and the name of the run if it has one."""

    address: str
    run: str | None
    patience_s: float
    key: Key | None = None


class Connection:
    """The I/O around a `ClientCore`: a socket, a watchdog, and an embedded pool if it has one.

    It fails once, for good. `error` then says why, and each of `on_failure` is called with it.
    """

    def __init__(self, target: Remote | NodeSettings, page: Page | None = None) -> None:
        self.error: Exception | None = None
        self.on_failure: set[Callable[[Exception], None]] = set()
        self.mailbox = Mailbox()
        self._target, self._page = target, page
        self._loop = asyncio.get_running_loop()
        self._id = new_peer_id()
        self._patience_s = target.patience_s if isinstance(target, Remote) else PATIENCE_S
        self._embedded: Embedded | None = None
        self._retired: list[Embedded] = []
        self._restarts, self._welcomed_at = RestartLimit(), 0.0
        self._changed = asyncio.Event()
        self._serials = itertools.count(1)
        self._answers: dict[int, PoolStatus | None] = {}  # For each call of `status` that waits.
        self._ever_welcomed = self._said_goodbye = False
        self._away_s = self._unattended_s = self._rebuffed_s = 0.0
        self._unplaceable_s: dict[int, float] = {}
        self._dial()
        run = target.run if isinstance(target, Remote) else None
        self.named = run is not None
        self._run = run or f"unnamed-{self._id}"
        self.core = ClientCore(self._socket.link, self, self._run, self.named)
        self.jobs = JobTable(self.core)
        self._timer = self._loop.call_later(_CHECK_S, self._check)

    async def open(self) -> None:
        await self._until(lambda: self._ever_welcomed)
        if isinstance(self._target, NodeSettings):
            try:
                async with asyncio.timeout(_EMBEDDED_START_S):
                    while len((await self.status()).workers) < self._target.workers.min:
                        await asyncio.sleep(0.005)
            except TimeoutError:
                raise PoolError(f"the workers did not start in {_EMBEDDED_START_S:g} s") from None

    async def status(self, detailed: bool = False, own_run: bool = False) -> PoolStatus:
        serial, answers = next(self._serials), self._answers
        answers[serial] = None
        request = wire.StatusRequest(detailed, serial=serial, run=self._run if own_run else None)
        try:
            while (status := answers[serial]) is None:
                await self._until(lambda: self.core.is_welcome)
                self.core.link.send(request)
                with contextlib.suppress(TimeoutError):  # The frame may be lost with its session.
                    await asyncio.wait_for(self._until(lambda: answers[serial] is not None), 1)
            return status
        finally:
            del answers[serial]

    async def close(self) -> None:
        try:
            self.mailbox.drain()
            connected = self.error is None and self._socket.down_since is None
            self.fail(PoolError("the pool is closed"))
            if connected:
                self.core.leave()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_GOODBYE_S):
                        while not self._said_goodbye:
                            await self._next_change()
        finally:
            self._socket.close()
            for embedded in filter(None, (*self._retired, self._embedded)):
                await embedded.stop()

    def fail(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            self._timer.cancel()
            self._changed.set()
            for notify in list(self.on_failure):
                notify(error)
            self.core.fail(error)

    # For the core.

    def welcomed(self) -> None:
        self._ever_welcomed, self._away_s, self._welcomed_at = True, 0.0, time.monotonic()
        self._changed.set()

    def dismissed(self, refusal: str | None) -> None:
        self._said_goodbye = True
        self._changed.set()
        if refusal is not None:
            self.fail(PoolError(f"the broker at {self._address} refuses this client: {refusal}"))

    def send_folder(self, wanted: wire.FolderWanted) -> None:
        def read() -> None:
            part = wire.FolderPart(wanted, *read_part(wanted.digest, wanted.offset))
            self.mailbox.post(self.core.answer_with, part)

        self._loop.run_in_executor(None, read)

    def hear(self, message: wire.Notice | wire.Unattended | wire.StatusReply) -> None:
        if isinstance(message, wire.StatusReply):
            if message.serial in self._answers:
                self._answers[message.serial] = message.status
            self._changed.set()
        elif isinstance(message, wire.Notice):
            if not (message.logged and self._embedded):
                log.warning(message.text, run=self._run, worker=message.worker or None)
        elif message.job is not None:
            self._hear_unplaceable(message.job, message.seconds)
        else:
            text = (
                f"no worker has been in the pool for {message.seconds:.0f} s. "
                f"Start one with: rollpool worker --broker {self._address}"
            )
            if message.seconds >= self._patience_s:
                self.fail(PoolError(text))
            elif self._unattended_s < _WARN_AFTER_S <= message.seconds:
                log.warning(text)
            self._unattended_s = message.seconds

    def _hear_unplaceable(self, job: int, waited_s: float) -> None:
        spec = self.core.jobs.get(job)
        if spec is None or spec.requires is None or job in self.core.failed_jobs:
            return
        flags = spec.requires.flags()
        text = "no node has what the taskset requires. "
        is_final = isinstance(self._target, NodeSettings)  # No other node can join.
        if is_final:
            text += f"If this machine does, say so: {flags}, or rp.Pool(labels=..., resources=...)"
        else:
            text += f"Start one with: rollpool worker --broker {self._address} {flags}"
        if is_final or waited_s >= self._patience_s:
            self.core.receive(wire.JobFailed(job, text))
        elif waited_s < self._unplaceable_s.get(job, math.inf):
            log.warning(text)
        self._unplaceable_s[job] = waited_s

    def _dial(self) -> None:
        if isinstance(self._target, Remote):
            self._address = self._target.address
        else:
            self._embedded = start_embedded(self._target, self._page)
            self._address = self._embedded.address
        key = self._target.key if isinstance(self._target, Remote) else None
        self._socket = DialSocket(self._address, self._id, key)

    def _check(self) -> None:
        """The watchdog. It counts checks, since time with the loop blocked proves nothing."""
        self._timer = self._loop.call_later(_CHECK_S, self._check)
        if self._embedded is not None and (status := self._embedded.exit_status()) is not None:
            try:
                self._restart_embedded(self._embedded, status)
            except PoolError as error:
                self.fail(error)
                return
        if self.core.is_welcome and self._socket.down_since is None:
            return
        self._away_s += _CHECK_S
        self._rebuffed_s = self._rebuffed_s + _CHECK_S if self._socket.rebuffed else 0.0
        limit, advice = self._patience_s, self._socket.diagnosis()
        if self._ever_welcomed:
            why = self._socket.link.last_words
            text = f"the broker at {self._address} has been away for {self._away_s:.0f} s"
            text += f": {why}" if why else ""
        else:
            if self._embedded:
                limit = _EMBEDDED_START_S
            elif self._socket.rebuffed and self._away_s >= _REBUFFED_S:
                limit = self._away_s
            elif not self._address.startswith(FILE):  # An address file may appear later.
                limit = min(CONNECT_S, limit)
            text = f"no broker answered at {self._address} in {min(limit, self._away_s):g} s"
            advice = advice or (
                f"Check the address, or start one with: rollpool broker --bind {self._address}"
            )
        text += f". {advice}" if advice else ""
        should_warn = self._away_s == _WARN_AFTER_S or self._rebuffed_s == _REBUFFED_S
        if self._away_s >= limit:
            self.fail(PoolError(text))
        elif should_warn and (self._ever_welcomed or self._address.startswith(FILE)):
            log.warning(text)

    def _restart_embedded(self, ended: Embedded, status: int) -> None:
        text = f"the pool's supervisor {describe_exit(status)}"
        if status > 0 or not self._ever_welcomed:
            raise PoolError(f"the pool's processes have ended: {text}. Any errors are above.")
        if often := self._restarts.count(ended.launched_at, self._welcomed_at > ended.launched_at):
            raise PoolError(f"the pool has died {often}. Last, {text}.")
        old_socket = self._socket
        self._dial()
        old_socket.close()
        self._retired.append(ended)
        self.core.use(self._socket.link)
        log.warning(f"{text}, and was restarted")

    async def _until(self, condition: Callable[[], bool]) -> None:
        while self.error is None and not condition():
            await self._next_change()
        if self.error is not None:
            raise self.error

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
