"""Structured logs on standard error: readable on a terminal, JSON lines elsewhere."""

import contextlib
import sys
from functools import cache
from typing import Any

from rollpool_protocol.text import printable


class _Stderr:
    """Looks up `sys.stderr` for each line, since progress bars and notebooks replace it."""

    def info(self, line: str) -> None:
        # A full disk or a closed terminal must not break off the recovery that is being logged.
        with contextlib.suppress(OSError, ValueError):
            print(line, file=sys.stderr, flush=True)

    warning = error = info


def _omit_unknown(_logger: object, _level: str, entry: Any) -> Any:
    return {key: value for key, value in entry.items() if value is not None}


def _defuse(_logger: object, _level: str, entry: Any) -> Any:
    return {key: printable(v) if isinstance(v, str) else v for key, v in entry.items()}


@cache
def _logger() -> Any:
    # Imported on the first line logged: it takes longer to load than a worker takes to start.
    import structlog

    steps: list[Any] = [_omit_unknown, structlog.processors.add_log_level]
    if sys.stderr.isatty():
        stamp = structlog.processors.TimeStamper("%H:%M:%S", utc=False)
        steps += [stamp, _defuse, structlog.dev.ConsoleRenderer()]
    else:
        steps += [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]
    # Wrapped, not configured: structlog's global settings belong to the user's program.
    return structlog.wrap_logger(_Stderr(), processors=steps, wrapper_class=structlog.BoundLogger)


def info(event: str, **fields: object) -> None:
    _logger().info(event, **fields)


def warning(event: str, **fields: object) -> None:
    _logger().warning(event, **fields)


def error(event: str, **fields: object) -> None:
    _logger().error(event, **fields)
