"""Compare rollpool with verifiers and with bare aiohttp, and print the result as Markdown.

    python bench/compare.py

A short sweep finds the concurrency at which each system uses the least CPU. Then the systems take
turns, each run in a fresh process, so that a change in the machine's load falls on all of them.
"""

import os
import platform
import sys
from collections import defaultdict

import launch
from report import CROWDED, ROOMY, Results, report

# Rising, because a process that has once held many connections stays slower.
SWEEP = {"rollpool": (64, 256, 1024), "verifiers": (2, 8, 32), "floor": (16, 64, 256)}
TIMED = ("single", "tools")


def main() -> None:
    parser = launch.parser_with_shared_flags(__doc__)
    parser.add_argument("--repeats", type=launch.positive, default=3, help="(default: 3)")
    parser.add_argument("--systems", nargs="+", choices=launch.SYSTEMS, default=launch.SYSTEMS)
    args = parser.parse_args()
    load_before = os.getloadavg()[0]

    # The sweep also compiles each system's bytecode, so no reported start pays for that.
    best = {}
    for workload in TIMED:
        for system in args.systems:
            print(f"sweep: {system}, {workload}", file=sys.stderr)
            swept = launch.measure(system, workload, SWEEP[system], args.seconds / 2, args.workers)
            best[system, workload] = int(min(swept, key=lambda run: run["cpu_ms"])["concurrency"])

    results: Results = defaultdict(list)
    for repeat in range(1, args.repeats + 1):
        for workload in (*TIMED, "inflight"):
            for system in args.systems:
                if workload == "inflight" and system != "rollpool" and repeat > 1:
                    continue  # Memory hardly varies, and this is the peer's slowest run by far.
                print(f"round {repeat} of {args.repeats}: {system}, {workload}", file=sys.stderr)
                level = best.get((system, workload), CROWDED)
                results[system, workload] += launch.measure(
                    system, workload, [level], args.seconds, args.workers
                )
        if "rollpool" in args.systems:
            print(f"round {repeat} of {args.repeats}: rollpool, crowding", file=sys.stderr)
            roomy, crowded = launch.measure(
                "rollpool", "single", [ROOMY, CROWDED], args.seconds, args.workers
            )
            results["rollpool", "crowding"].append({"ratio": crowded["cpu_ms"] / roomy["cpu_ms"]})

    print(report(results))
    print(
        f"\nMedian (lowest to highest) of {args.repeats} runs of {args.seconds:g} s; "
        "a lone figure is from one run. "
        f"rollpool has {args.workers} workers. Python {platform.python_version()} on "
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, shared with the model. "
        f"Load average {load_before:.1f} before and {os.getloadavg()[0]:.1f} after."
    )


if __name__ == "__main__":
    main()
