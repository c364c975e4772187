"""How much can one broker hold, and what does encryption cost? Exits with 1 if a target is missed.

The broker is a real process on loopback TCP. Workers are stand-ins that speak the real protocol
and play nothing: at a steady rate, a rollout picked at random finishes, and the client replaces it.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop
import zmq

from launch import positive
from rollpool.client.core import ClientCore, Entry
from rollpool_protocol import events, keys, wire
from rollpool_protocol.process import raise_file_limit
from rollpool_protocol.sockets import DialSocket, new_peer_id
from rollpool_worker.core import Attempt, WorkerCore

_ROW, _REPLY = bytes(300), bytes(2000)
_TICK_S = 0.002
_PATIENCE_S = 120
_MOST_BYTES, _MOST_CPU_RATIO, _MOST_ENCRYPTION_COST = 1e9, 2.0, 0.2


@dataclass(frozen=True)
class Trial:
    workers: int
    in_flight: int
    rate: int | None  # Rollouts a second. None: as many as can be.
    seconds: int
    encrypted: bool


@dataclass(frozen=True)
class Figures:
    per_s: float
    cpu_us: float  # The broker's, for each rollout.
    memory_bytes: int


class _SharingSocket(DialSocket):
    """A context each would be two thousand threads."""

    def _open(self, kind: int, liveness_s: float, watched: int) -> None:
        self._context = zmq.Context.instance()
        super()._open(kind, liveness_s, watched)


class _StandIn:
    def __init__(
        self,
        address: str,
        key: keys.Key | None,
        capacity: int,
        on_start: Callable[["_StandIn", Attempt], None],
    ) -> None:
        self._on_start = on_start
        self._socket = _SharingSocket(address, id := new_peer_id(), key)
        hello = wire.WorkerHello(id, "stand-in", 0, 0, False, capacity, [], [])
        self._core = WorkerCore(self._socket.link, self, hello)  # type: ignore[arg-type]

    def load_job(self, job: wire.WireJob) -> None:
        self._core.report_job(wire.JobReady(job.id))

    def start(self, attempt: Attempt, assign: wire.Assign) -> None:
        self._on_start(self, attempt)

    def finish(self, attempt: Attempt) -> None:
        self._core.record(attempt, events.Node(-1, _REPLY))
        self._core.record(attempt, events.Outcome("ok", "completed"))
        self._core.end(attempt, wire.Phase.FINISHED)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None  # The rest of what a worker is told.


def _be_workers(address: str, key: keys.Key | None, trial: Trial) -> None:
    async def serve() -> None:
        held: list[tuple[_StandIn, Attempt]] = []
        on_start = _StandIn.finish if trial.rate is None else lambda *pair: held.append(pair)
        capacity = 2 * trial.in_flight // trial.workers + 1
        for _ in range(trial.workers):
            _StandIn(address, key, capacity, on_start)
            await asyncio.sleep(0)
        while trial.rate is None or len(held) < trial.in_flight:
            await asyncio.sleep(0.05)
        began, finished = time.monotonic(), 0
        while True:
            await asyncio.sleep(_TICK_S)
            while held and finished < (time.monotonic() - began) * trial.rate:
                place = random.randrange(len(held))
                held[place], held[-1] = held[-1], held[place]
                _StandIn.finish(*held.pop())
                finished += 1

    raise_file_limit()
    zmq.Context.instance().max_sockets = 4 * trial.workers + 64
    uvloop.run(serve())


class _Client:
    def __init__(self, address: str, key: keys.Key | None) -> None:
        self.finished = self.workers = 0
        self.socket = DialSocket(address, new_peer_id(), key)
        self._core = ClientCore(self.socket.link, self, "bench", False)
        self._core.open_job(wire.WireJob(1, b"job"))
        self._numbers = itertools.count()

    def submit(self) -> None:
        task = wire.WireTask(f"rollout-{(n := next(self._numbers))}", 0, 1, _ROW, f"g{n}", n, 0)
        self._core.submit(Entry(task, self._on_done))

    def _on_done(self, entry: Entry, result: wire.WireTrace | Exception) -> None:
        self.finished += 1
        self._core.release(entry)
        self.submit()

    def hear(self, news: wire.Notice | wire.Unattended | wire.StatusReply) -> None:
        if isinstance(news, wire.StatusReply):
            self.workers = len(news.status.workers)

    def welcomed(self) -> None:
        pass

    def dismissed(self, refusal: str | None) -> None:
        sys.exit(refusal)


async def _drive(address: str, key: keys.Key | None, trial: Trial, pid: int) -> Figures:
    client, broker = _Client(address, key), psutil.Process(pid)
    try:
        async with asyncio.timeout(_PATIENCE_S):
            while client.workers < trial.workers:
                client.socket.link.send(wire.StatusRequest())
                await asyncio.sleep(0.2)
            for _ in range(trial.in_flight):
                client.submit()
            while not client.finished:
                await asyncio.sleep(0.05)
        await asyncio.sleep(1)
        began, before, cpu_s = time.monotonic(), client.finished, sum(broker.cpu_times()[:2])
        memory = 0
        while (seconds := time.monotonic() - began) < trial.seconds:
            memory = max(memory, broker.memory_info().rss)
            await asyncio.sleep(0.25)
        count, cpu_s = client.finished - before, sum(broker.cpu_times()[:2]) - cpu_s
        return Figures(count / seconds, cpu_s / count * 1e6, memory)
    finally:
        client.socket.close()


def measure(trial: Trial) -> Figures:
    key = keys.new_key() if trial.encrypted else None
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rollpool", "broker", "--bind", "127.0.0.1:0"]
        if key is not None:
            keys.write_key(key, path := Path(folder, "key"))
            command += ["--key", str(path)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as broker:
            assert broker.stdout is not None
            address = broker.stdout.readline().strip()
            workers = multiprocessing.get_context("spawn").Process(
                target=_be_workers, args=(address, key and key.for_worker(), trial), daemon=True
            )
            try:
                workers.start()
                figures = uvloop.run(_drive(address, key, trial, broker.pid))
            finally:
                broker.kill()
                workers.kill()
                workers.join()
    print(
        f"| {trial.workers:,} | {trial.in_flight:,} | {'yes' if key else 'no'} | "
        f"{trial.rate or 'none'} | {figures.per_s:,.0f} | {figures.cpu_us:.0f} | "
        f"{figures.memory_bytes / 1e6:.0f} |",
        flush=True,
    )
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=positive, default=1000)
    parser.add_argument("--in-flight", type=positive, default=100_000)
    parser.add_argument("--rate", type=positive, default=3000, help="rollouts a second")
    parser.add_argument("--seconds", type=positive, default=8, help="for each measurement")
    given = parser.parse_args()

    print("| workers | in flight | key | pace | rollouts/s | broker CPU, µs each | broker MB |")
    print("| --- " * 7 + "|")
    few, many = (
        measure(Trial(workers, given.in_flight, given.rate, given.seconds, True))
        for workers in (10, given.workers)
    )
    plain, encrypted, _ = (
        measure(Trial(workers, given.in_flight // 10, None, given.seconds, key))
        for workers, key in ((10, False), (10, True), (given.workers, True))
    )
    results = {
        "memory, bytes": (many.memory_bytes, _MOST_BYTES),
        "CPU per rollout, against 10 workers": (many.cpu_us / few.cpu_us, _MOST_CPU_RATIO),
        "throughput lost to encryption": (1 - encrypted.per_s / plain.per_s, _MOST_ENCRYPTION_COST),
    }
    for name, (value, most) in results.items():
        print(f"{name}: {value:.3g}, {'within' if value < most else 'MISSES'} {most:g}")
    return int(any(value >= most for value, most in results.values()))


if __name__ == "__main__":
    sys.exit(main())
