"""A run's progress on standard error: a bar on a terminal, and a line now and then elsewhere."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rollpool.cli.summary import Summary

_BAR_EVERY_S, _LINE_EVERY_S = 0.2, 10.0


class Progress:
    def __init__(self, summary: Summary, tasks: int | None, rollouts: int) -> None:
        self._summary, self._tasks, self._rollouts = summary, tasks, rollouts

    def learn_size(self, tasks: int) -> None:
        self._tasks = min(tasks, self._tasks or tasks)

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not sys.stderr.isatty():
            with _every(_LINE_EVERY_S, self._print_line):
                yield
            return
        from rich import progress
        from rich.console import Console

        columns = (
            progress.BarColumn(20),  # Leaves room for the echo of a Ctrl-C, which would else wrap.
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
        )
        console = Console(stderr=True, markup=False, emoji=False)
        with progress.Progress(
            *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False
        ) as bar:
            row = bar.add_task("", total=self._total(), completed=self._summary.count)

            def draw() -> None:
                done, text = self._summary.count, self._figures()
                bar.update(row, total=self._total(), completed=done, description=text, refresh=True)

            with _every(_BAR_EVERY_S, draw):
                yield

    def _total(self) -> int | None:
        return None if self._tasks is None else self._tasks * self._rollouts

    def _figures(self) -> str:
        mean, errors = self._summary.mean_reward, self._summary.statuses["error"]
        return f"reward {'-' if mean is None else f'{mean:.3f}'}, {errors:,} errors"

    def _print_line(self) -> None:
        of = "" if self._tasks is None else f" of {self._total():,}"
        print(f"{self._summary.count:,}{of} done, {self._figures()}", file=sys.stderr, flush=True)


@contextmanager
def _every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    async def repeat() -> None:
        while True:
            await asyncio.sleep(seconds)
            action()

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
