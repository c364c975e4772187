"""A run's totals: `summary.json`, and the lines printed at its end."""

from collections import Counter, defaultdict
from typing import Any

from rollpool_episode.trace import Trace
from rollpool_protocol.text import printable, shorten

FORMAT = 1
_OF_A_SEAT = ("mean_reward", "rewards", "model_calls", "usage")


class Summary:
    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self._stop_reasons: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._reward = 0.0
        self._sums: dict[str, dict[str, list[float]]] = {"rewards": {}, "metrics": {}}
        self._calls = self._prompt_tokens = self._completion_tokens = 0
        self._seats: defaultdict[str, Summary] = defaultdict(Summary)
        self._rewarded = 0

    @property
    def count(self) -> int:
        return self.statuses.total()

    @property
    def mean_reward(self) -> float | None:
        return self._reward / self._rewarded if self._rewarded else None

    @property
    def tokens(self) -> int:
        return self._prompt_tokens + self._completion_tokens

    def add(self, trace: Trace) -> None:
        self.statuses[trace.status] += 1
        self._stop_reasons[trace.stop_reason] += 1
        self.add_usage(trace)
        self._add_rewards(trace)
        for name, side in trace.seats.items():
            self._seats[name]._add_rewards(side)
        if trace.error is not None:
            self._errors[trace.error.kind] += 1
            self._examples.setdefault(trace.error.kind, trace.error.message)

    def _add_rewards(self, trace: Trace) -> None:
        self._reward += trace.reward or 0.0
        self._rewarded += trace.reward is not None
        for sums, values in zip(self._sums.values(), (trace.rewards, trace.metrics), strict=True):
            for name, value in values.items():
                total, count = sums.get(name, (0.0, 0))
                sums[name] = [total + value, count + 1]

    def add_usage(self, trace: Trace) -> None:
        self._calls += len(trace.calls)
        self._prompt_tokens += trace.usage.prompt_tokens
        self._completion_tokens += trace.usage.completion_tokens
        for name, side in trace.seats.items():
            self._seats[name].add_usage(side)

    def as_json(self) -> dict[str, Any]:
        means = {
            group: {name: total / count for name, (total, count) in sums.items()}
            for group, sums in self._sums.items()
        }
        seats = {
            name: {key: value for key, value in seat.as_json().items() if key in _OF_A_SEAT}
            for name, seat in self._seats.items()
        }
        return {
            "format": FORMAT,
            "rollouts": self.count,
            "ok": self.statuses["ok"],
            "errors": dict(self._errors),
            "mean_reward": self.mean_reward,
            **means,
            "stop_reasons": dict(self._stop_reasons),
            "model_calls": self._calls,
            "usage": {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": self.tokens,
            },
            **({"seats": seats} if seats else {}),
        }

    def lines(self) -> list[str]:
        totals, mean = self.as_json(), self.mean_reward
        rows = {
            "rollouts": f"{self.count:,}" + (f": {_listed(self.statuses)}" if self.count else ""),
            "mean reward": "none" if mean is None else f"{mean:.4f}",
            **{name: f"{value:.4f}" for name, value in totals["metrics"].items()},
            "stopped by": _listed(self._stop_reasons) or "nothing",
            "tokens": self._spent(),
        }
        for name, seat in self._seats.items():
            reward = "" if seat.mean_reward is None else f"mean reward {seat.mean_reward:.4f}; "
            rows[f"seat {printable(name)}"] = f"{reward}tokens {seat._spent()}"
        return [f"{name:<12} {text}" for name, text in rows.items()]

    def _spent(self) -> str:
        return (
            f"{self._prompt_tokens:,} in, {self._completion_tokens:,} out, "
            f"in {self._calls:,} model calls"
        )

    def error_lines(self) -> list[str]:
        return [
            f"{count:,} {kind} error{'s, such as' * (count > 1)}: "
            + printable(shorten(self._examples[kind], 3000))
            for kind, count in self._errors.most_common()
        ]


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {printable(name)}" for name, count in counts.most_common())
