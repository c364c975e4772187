"""`rollpool bench`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from rollpool.cli.options import Command
from rollpool_protocol.text import printable

if TYPE_CHECKING:
    from rollpool.bench.tally import Tally


def _count(flag: str, least: int, default: int, help: str) -> Callable[[Command], Command]:
    kind = click.IntRange(least, 100_000_000)
    return click.option(flag, type=kind, default=default, show_default=True, metavar="N", help=help)


@click.group()
def bench() -> None:
    """Measure a pool on this machine."""


@bench.command()
@_count("--rollouts", 1, 10_000, "Rollouts to run, each of four model calls and three tool calls.")
@_count("--faults", 0, 40, "Faults to make, spread over the run.")
@_count("--concurrency", 1, 256, "Rollouts in flight.")
@_count("--seed", 0, 0, "Picks the faults, and when they come.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def chaos(rollouts: int, faults: int, concurrency: int, seed: int, as_json: bool) -> None:
    """Kill and freeze a pool's processes under load, and count the damage.

    It starts its own broker, nodes and simulated model, and harms nothing else. The time to recover
    from a fault lasts until every rollout that was then in flight has been delivered.
    """
    from rollpool.bench.chaos import run_chaos
    from rollpool.bench.tally import BROKEN_PROMISES

    def show_progress(tally: Tally) -> None:
        if tally.faults % max(1, faults // 10) == 0:
            text = f"{tally.delivered:,} of {rollouts:,} rollouts, {tally.faults:,} faults"
            click.echo(text, err=True)

    report = run_chaos(rollouts, faults, seed, concurrency, show_progress)
    for line in report.pop("log") + report["examples"]:
        click.echo(printable(line), err=True)
    if as_json:
        click.echo(json.dumps(report))
    else:
        _print_report(report, BROKEN_PROMISES)
    raise SystemExit(int(any(report[name] for name in BROKEN_PROMISES)))


def _print_report(report: dict[str, Any], counts: tuple[str, ...]) -> None:
    def spread(times: dict[str, Any]) -> str:
        return f"median {times['median']:.2f} s, worst {times['worst']:.2f} s"

    rows = {
        "rollouts": f"{report['rollouts']:,} in {report['seconds']:,.1f} s",
        "faults": f"{report['faults']:,}, from seed {report['seed']}",
        **{name: f"{report[name]:,}" for name in counts},
        "model calls repeated": f"{report['model_calls_repeated']:,} of {report['model_calls']:,}",
    }
    if (recovery := report["recovery_s"])["count"]:
        rows["time to recover"] = spread(recovery)
        for kind, times in recovery["by_fault"].items():
            rows[f"  {kind} ({times['count']})"] = spread(times)
    for name, text in rows.items():
        click.echo(f"{name:<22} {text}")
