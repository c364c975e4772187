"""Deadlines and size limits."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0, lt=1 << 62)]
# One message on the wire, and one value in the journal, must be able to hold the largest.
Bytes = Annotated[int, Field(gt=0, le=512 << 20)]

Timed = Literal["setup", "rollout", "finalize", "scoring", "tool", "model"]
DEFAULT_TIMEOUTS: dict[Timed, float] = {
    "setup": 600,
    "rollout": 3600,
    "finalize": 600,
    "scoring": 600,
    "tool": 600,
    "model": 1800,
}


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    task_bytes: Bytes = 16 << 20
    request_bytes: Bytes = 64 << 20
    trace_bytes: Bytes = 256 << 20
    tool_result_bytes: Bytes = 1 << 20
    nesting: Annotated[int, Field(gt=0, le=190)] = 100  # Pydantic reads up to 200 levels.
    model_tries: Count = 6
    crash_attempts: Count = 3


def over_limit(what: str, size: int, limits: Limits, name: str) -> str:
    return (
        f"{what} is {size:,} bytes, over the limit of {getattr(limits, name):,}. "
        f"Make it smaller, or raise the limit {name!r}."
    )


def too_deep(what: str, limits: Limits) -> str:
    return f"{what} is nested more than {limits.nesting} levels deep, the limit 'nesting'."
