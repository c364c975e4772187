"""Turns repeated measurements into Markdown: the figures, then the speed targets."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from meter import Figures

# The runs of each (system, workload), in the order of the rounds.
Results = dict[tuple[str, str], list[Figures]]

ROOMY, CROWDED = 64, 1024

_TITLES = {"rollpool": "rollpool", "verifiers": "verifiers 0.1.14", "floor": "bare aiohttp"}
_COLUMNS = {
    "cpu_ms": "CPU ms per rollout",
    "rollouts_per_s": "rollouts per s",
    "kb_in_flight": "kB per rollout",
    "memory_mb": "memory MB",
    "first_trace_s": "first trace s",
}


def report(results: Results) -> str:
    tables = [_table(["workload", "system", "in flight", *_COLUMNS.values()], _figures(results))]
    if targets := list(_targets(results)):
        tables.append(_table(["rollpool", "target", "measured", "met"], targets))
    return "\n\n".join(tables)


def _figures(results: Results) -> Iterator[list[str]]:
    for (system, workload), runs in results.items():
        if "concurrency" in runs[0]:
            cells = [_spread([run[name] for run in runs if name in run]) for name in _COLUMNS]
            yield [f"`{workload}`", _TITLES[system], f"{runs[0]['concurrency']:,}", *cells]


def _targets(results: Results) -> Iterator[list[str]]:
    def values(system: str, workload: str, name: str) -> list[float]:
        return [run[name] for run in results.get((system, workload), ())]

    for workload, factor in (("single", 7), ("tools", 12)):
        peer, ours = (values(system, workload, "cpu_ms") for system in ("verifiers", "rollpool"))
        # Runs of the same round are compared, since they met the same conditions.
        if gains := [theirs / mine for theirs, mine in zip(peer, ours, strict=False)]:
            what = f"`{workload}`: times less CPU per rollout than verifiers"
            yield [what, f"at least {factor}", _spread(gains), _met(median(gains) >= factor)]
    for what, limit, workload, name in (
        (
            f"CPU per rollout at {CROWDED:,} in flight over that at {ROOMY}",
            1.3,
            "crowding",
            "ratio",
        ),
        ("kB per rollout in flight", 40, "inflight", "kb_in_flight"),
        ("seconds from process start to first trace", 1.5, "single", "first_trace_s"),
    ):
        if measured := values("rollpool", workload, name):
            yield [what, f"under {limit}", _spread(measured), _met(median(measured) < limit)]


def _met(met: bool) -> str:
    return "yes" if met else "**no**"


def _spread(values: Sequence[float]) -> str:
    if not values:
        return ""
    middle, low, high = (
        f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}"
        for value in (median(values), min(values), max(values))
    )
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
