"""What the live page costs a pool that is short of CPU. Needs `.ci/install-browser`.

Rounds take turns among a pool without `http`, one whose page is paused, and the same with the page
live. Chromium runs on the same cores as the pool, which is the worst case.
"""

import itertools
import statistics
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

import rollpool as rp
from drive_rollpool import Questions
from launch import parser_with_shared_flags, positive
from rollpool.bench.simulator.server import simulated_model
from rollpool.runs.statistics import student_t
from workloads import ANSWER, QUESTION

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.chromium import chromium

CASES = ("no http", "page paused", "page open")


def rollouts_per_second(pool: rp.Pool, agent: rp.Agent, seconds: float) -> float:
    with closing(pool.run(Questions(prompt=QUESTION, answer=ANSWER), agent)) as traces:
        for _ in itertools.islice(traces, 500):
            pass
        count, began = 0, time.monotonic()
        for trace in traces:
            assert trace.reward == 1, trace
            count += 1
            if (spent := time.monotonic() - began) >= seconds:
                break
    return count / spent


def browser_cpu_s() -> float:
    total = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:2]) if "chrom" in child.name() else 0
    return total


def main() -> None:
    parser = parser_with_shared_flags(__doc__)
    parser.add_argument("--rounds", type=positive, default=6, help="(default: 6)")
    parser.set_defaults(seconds=4)
    args = parser.parse_args()
    rates: dict[str, list[float]] = {case: [] for case in CASES}
    cores = dict.fromkeys(CASES, 0.0)
    with (
        simulated_model(0) as model,
        rp.Pool(args.workers) as plain,
        rp.Pool(args.workers, http=0) as watched,
        chromium() as browser,
    ):
        url = f"http://127.0.0.1:{model.port}/v1"
        agent = rp.Agent(model="mock", base_url=url)
        for pool in (plain, watched):
            rollouts_per_second(pool, agent, 1)
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(watched.url)
        page.get_by_role("button", name="Pause").click()
        page.wait_for_timeout(10_000)  # Chromium is busy with itself for a while after it starts.
        for turn in range(args.rounds):
            for case in CASES[turn % 3 :] + CASES[: turn % 3]:
                if case == "page open":
                    page.get_by_role("button", name="Resume").click()
                    page.get_by_text("Live", exact=True).wait_for()
                pool = plain if case == "no http" else watched
                cpu_s, began = browser_cpu_s(), time.monotonic()
                rates[case].append(rollouts_per_second(pool, agent, args.seconds))
                cores[case] += (browser_cpu_s() - cpu_s) / (time.monotonic() - began) / args.rounds
                if case == "page open":
                    page.get_by_role("button", name="Pause").click()

    print(f"{'':<12} {'rollouts/s':>10} {'browser cores':>14}  cost against the line above, at 95%")
    for before, case in zip((None, *CASES), CASES, strict=False):
        line = f"{case:<12} {statistics.mean(rates[case]):>10,.0f} {cores[case]:>14.3f}"
        if before is not None:
            costs = [1 - now / was for was, now in zip(rates[before], rates[case], strict=True)]
            line += f"  {statistics.mean(costs):.1%}"
            if (count := len(costs)) > 1:
                line += f" ± {student_t(count - 1) * statistics.stdev(costs) / count**0.5:.1%}"
        print(line)


if __name__ == "__main__":
    main()
