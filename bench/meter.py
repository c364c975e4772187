"""Measures a system from inside its driver's process (Linux only).

A driver hands `main` a function that starts its system and yields `rollout(prompt) -> reward`.
The meter counts this process and all its descendants. The model is started by `launch.py`, outside
that tree. Peers import this file in their own environments, so it must not import rollpool.
"""

import argparse
import asyncio
import ctypes
import http.client
import json
import os
import runpy
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop

from workloads import TOOL_CALLS, prompt_for

Figures = dict[str, float]
Rollout = Callable[[str], Awaitable[float]]

_PR_SET_CHILD_SUBREAPER = 36
_PROCESSES = runpy.run_path(str(Path(__file__).parents[1] / "rollpool/bench/processes.py"))


@dataclass(frozen=True)
class Setup:
    """What a driver needs to start its system."""

    base_url: str
    tools: bool
    workers: int


System = Callable[[Setup], AbstractAsyncContextManager[Rollout]]


def _over_tree(measure: str) -> float:
    me = os.getpid()
    return _PROCESSES[measure](_PROCESSES["trees"]([me])[me])


def _cpu_s() -> float:
    return _over_tree("cpu_s")


def _memory_bytes() -> float:
    return _over_tree("memory_bytes")


@dataclass(frozen=True)
class _Meter:
    rollout: Rollout
    workload: str
    model_port: int

    def ask_model(self, method: str, path: str) -> Any:
        with closing(http.client.HTTPConnection("127.0.0.1", self.model_port, timeout=30)) as model:
            model.request(method, path)
            return json.load(model.getresponse())

    async def play(self) -> None:
        if (reward := await self.rollout(prompt_for(self.workload))) != 1:
            raise RuntimeError(f"a rollout earned {reward}, not 1, so the figures would be void")

    async def keep_busy(self, concurrency: int, seconds: float) -> int:
        """Keep `concurrency` rollouts in flight, then let them finish; return how many ran."""
        deadline = time.perf_counter() + seconds

        async def lane() -> int:
            count = 0
            while not count or time.perf_counter() < deadline:
                await self.play()
                count += 1
            return count

        return sum(await asyncio.gather(*(lane() for _ in range(concurrency))))

    async def throughput(self, concurrency: int, seconds: float) -> Figures:
        await self.keep_busy(concurrency, seconds / 5)  # Opens the connections.
        calls = self.ask_model("GET", "/stats")["requests"]
        cpu_s, start = _cpu_s(), time.perf_counter()
        count = await self.keep_busy(concurrency, seconds)
        wall_s, cpu_s = time.perf_counter() - start, _cpu_s() - cpu_s
        calls = self.ask_model("GET", "/stats")["requests"] - calls
        if calls != (expected := count * (TOOL_CALLS[self.workload] + 1)):
            raise RuntimeError(f"{count} rollouts made {calls} model calls, not {expected}")
        return {
            "concurrency": concurrency,
            "rollouts": count,
            "rollouts_per_s": count / wall_s,
            "cpu_ms": cpu_s * 1000 / count,
            "memory_mb": _memory_bytes() / 1e6,
        }

    async def park(self, parked: list[asyncio.Task[None]], total: int) -> None:
        parked += [asyncio.create_task(self.play()) for _ in range(total - len(parked))]
        while self.ask_model("GET", "/stats")["waiting"] < total:
            await asyncio.sleep(0.1)
            for task in parked:
                if task.done():
                    task.result()  # It can only have failed; waiting on would hide why.

    async def release(self, parked: list[asyncio.Task[None]]) -> None:
        self.ask_model("POST", "/release")
        await asyncio.gather(*parked)
        parked.clear()

    async def weight(self, concurrency: int) -> Figures:
        """The slope of memory from a quarter of the rollouts to all, which drops fixed costs."""
        parked: list[asyncio.Task[None]] = []
        await self.park(parked, 1)  # Whatever loads on first use has loaded after this one.
        await self.release(parked)
        few, memory = concurrency // 4, []
        for total in (few, concurrency):
            await self.park(parked, total)
            await asyncio.sleep(0.5)
            memory.append(_memory_bytes())
        await self.release(parked)
        return {
            "concurrency": concurrency,
            "kb_in_flight": (memory[1] - memory[0]) / (concurrency - few) / 1000,
            "memory_mb": memory[1] / 1e6,
        }


async def _measure(system: System, job: argparse.Namespace) -> list[Figures]:
    setup = Setup(f"http://127.0.0.1:{job.model_port}/v1", job.workload == "tools", job.workers)
    async with system(setup) as rollout:
        meter = _Meter(rollout, job.workload, job.model_port)
        if job.workload == "inflight":
            return [await meter.weight(level) for level in job.concurrency]
        await meter.play()
        start = {"first_trace_s": time.monotonic() - job.launched_at}
        return [start | await meter.throughput(level, job.seconds) for level in job.concurrency]


def main(system: System) -> None:
    """Run the job that `launch.py` passes, and print its figures as one line of JSON."""
    parser = argparse.ArgumentParser(description="A driver. Run it through bench/launch.py.")
    parser.add_argument("job", type=json.loads)
    job = argparse.Namespace(**parser.parse_args().job)
    # A process that detaches from its parent stays in this tree, and so on the bill.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    print(json.dumps(uvloop.run(_measure(system, job))))
