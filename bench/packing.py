"""What snapshots and dense packing gain, each beside the way without it. The model is simulated.

python bench/packing.py start     # from a rollout's submission to its first model call
python bench/packing.py density   # rollouts an hour, when commands take a tenth of the time
"""

import argparse
import json
import statistics
import time

import rollpool as rp
from rollpool.bench.simulator.server import simulated_model
from rollpool_worker.process.resources import cpu_limit

_INSTALL = "sleep $1; for d in $(seq 100); do mkdir $d; for f in $(seq 50); do :>$d/$f; done; done"
_COMPUTE = "import time\nwhile time.process_time() < {}: pass\nprint('done')"
_TURNS, _COMMAND_S = 3, 0.3


class Installed(rp.Task):
    sandbox: rp.Sandbox | None = rp.Sandbox(cpus=1)
    seconds: float

    async def install(self, runtime: rp.Runtime) -> None:
        await runtime.run(["sh", "-c", _INSTALL, "sh", str(self.seconds)], check=True)

    @rp.reward
    async def has_files(self, runtime: rp.Runtime) -> float:
        return float(await runtime.read("100/50") == b"")


class InSetup(Installed):
    async def setup(self, runtime: rp.Runtime) -> None:
        await self.install(runtime)


class InPrepare(Installed):
    async def prepare(self, runtime: rp.Runtime) -> None:
        await self.install(runtime)


class Computer(rp.Toolset):
    @rp.tool
    async def lookup(self, runtime: rp.Runtime, key: str) -> str:
        """Compute for a while, under a timeout that a crowded CPU would break."""
        command = ["python", "-S", "-c", _COMPUTE.format(_COMMAND_S)]
        return (await runtime.run(command, timeout=3 * _COMMAND_S)).stdout


class Computation(rp.Task):
    sandbox: rp.Sandbox | None = rp.Sandbox(cpus=1, memory_bytes=256 << 20)

    @rp.reward
    async def in_time(self, trace: rp.Trace) -> float:
        return float(sum(m["content"] == "done\n" for m in trace.messages) == _TURNS)


class Computations(rp.Taskset[Computation]):
    size: int = 0

    def load(self) -> list[Computation]:
        return [Computation(prompt=f"[tools={_TURNS}] {n}") for n in range(self.size)]

    def toolsets(self) -> list[rp.Toolset]:
        return [Computer()]


def start(options: argparse.Namespace, **agent: object) -> None:
    """Groups are submitted one after another, once a first rollout has ended."""
    with simulated_model() as model, rp.Pool(workers=options.workers) as pool:
        player = rp.Agent(model="mock", base_url=model.base_url, **agent)
        for cls, groups in (InPrepare, 25), (InSetup, 1):
            task, traces = cls(prompt="", seconds=10), []
            pool.submit(Computations(), task, player).result()
            for _ in range(groups):
                futures = [pool.submit(Computations(), task, player) for _ in range(options.group)]
                traces += [future.result() for future in futures]
            waits = sorted(t.span.started_at - t.span.queued_at + t.timing["setup"] for t in traces)
            figures = {"p50_s": waits[len(waits) // 2], "p95_s": waits[int(len(waits) * 0.95)]}
            report(cls.__name__, traces, **figures)


def density(options: argparse.Namespace, **agent: object) -> None:
    """One rollout for each CPU is what reserving CPUs for a whole rollout allows."""
    latency_ms = 9000 * _COMMAND_S * _TURNS / (_TURNS + 1)
    with simulated_model(latency_ms) as model, rp.Pool(workers=options.workers) as pool:
        player = rp.Agent(model="mock", base_url=model.base_url, **agent)
        pool.submit(Computations(), Computation(prompt=""), player).result()
        for name, concurrency, each in ("one for each CPU", cpu_limit(), 4), ("packed", None, 100):
            began, taskset = time.monotonic(), Computations(size=each * cpu_limit())
            traces = list(pool.run(taskset, player, concurrency=concurrency))
            report(name, traces, an_hour=3600 * len(traces) / (time.monotonic() - began))


def report(name: str, traces: list[rp.Trace], **figures: float) -> None:
    reward = statistics.mean(trace.reward or 0 for trace in traces)
    rounded = {key: round(value, 3) for key, value in (figures | {"reward": reward}).items()}
    print(json.dumps({"way": name, "rollouts": len(traces), **rounded}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["start", "density"])
    parser.add_argument("--runtime", default="bubblewrap")
    parser.add_argument("--image")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--group", type=int, default=8)
    options = parser.parse_args()
    measure = start if options.what == "start" else density
    measure(options, runtime=options.runtime, sandbox=rp.Sandbox(image=options.image))
