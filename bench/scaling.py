"""How quickly does a pool start a worker, and replace one? Exits with 1 if a median misses.

Each time ends when the model server has a call from the new worker.
"""

import argparse
import contextlib
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable

import rollpool as rp
from launch import NEVER_MS, positive
from rollpool.bench.simulator.server import SimulatedModel, simulated_model

_PATIENCE_S = 60


class Question(rp.Task):
    @rp.reward
    async def correct(self, trace: rp.Trace) -> float:
        return float(trace.last_reply == "42")


class Questions(rp.Taskset[Question]):
    pass


def _wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"the pool did not respond in {_PATIENCE_S} s")
        time.sleep(0.002)


def _until_next_call(model: SimulatedModel, act: Callable[[], object]) -> float:
    calls, started = model.stats()["requests"], time.perf_counter()
    act()
    _wait_until(lambda: model.stats()["requests"] > calls)
    return time.perf_counter() - started


def _trial(pool: rp.Pool, model: SimulatedModel, fault: signal.Signals | None) -> float:
    agent, futures = rp.Agent(model="mock", base_url=model.base_url), []
    _wait_until(lambda: not pool.status()["workers"])
    seconds = _until_next_call(
        model, lambda: futures.append(pool.submit(Questions(), Question(prompt="?"), agent))
    )
    if fault is not None:
        [pid] = [worker["pid"] for worker in pool.status()["workers"]]
        seconds = _until_next_call(model, lambda: os.kill(pid, fault))
        if fault is signal.SIGSTOP:
            with contextlib.suppress(ProcessLookupError):  # Its node may have killed it.
                os.kill(pid, signal.SIGKILL)
    model.release()
    if (trace := futures[0].result(_PATIENCE_S)).reward != 1:
        sys.exit(f"the rollout earned {trace.reward}, so the figures are void: {trace.error}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=positive, default=5, help="of each (default: 5)")
    trials = parser.parse_args().trials
    cases = [
        ("work arrives at an empty pool", None, 0.3),
        ("a worker is killed", signal.SIGKILL, 1.0),
        ("a worker is frozen", signal.SIGSTOP, 10.0),
    ]
    missed = False
    with simulated_model(NEVER_MS) as model, rp.Pool(rp.Elastic(0, 4, idle_s=0.2)) as pool:
        first_s = _trial(pool, model, None)
        print(f"{'the very first task':<30} {first_s:6.3f} s, while the pool is still starting")
        for name, fault, target_s in cases:
            times = [_trial(pool, model, fault) for _ in range(trials)]
            median = statistics.median(times)
            missed |= median > target_s
            print(
                f"{name:<30} {median:6.3f} s, at worst {max(times):.3f} s (target {target_s:g} s)"
            )
    sys.exit(missed)


if __name__ == "__main__":
    main()
