"""Which tasks a trainer has moved past: what `state_dict` holds."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from rollpool.batching.settings import Settings
from rollpool_episode.errors import later_format
from rollpool_protocol.errors import UsageError

FORMAT = 1
Whole = Annotated[int, msgspec.Meta(ge=0)]


class Spot(msgspec.Struct, frozen=True, order=True, array_like=True):
    """A task, by its place in the order of an epoch."""

    epoch: Whole
    place: Whole
    checksum: int


class Progress(msgspec.Struct):
    """Of one taskset. Every task up to `last` is settled, unless it is owed."""

    name: str
    weight: float
    last: Spot | None = None
    owed: list[Spot] = []
    settled: Whole = 0  # Since the mix got its weights.

    def draw(self, spot: Spot) -> None:
        if self.last is None or spot > self.last:
            self.last = spot
            self.owed.append(spot)

    def settle(self, spot: Spot) -> None:
        self.owed.remove(spot)
        self.settled += 1


class _Versioned(msgspec.Struct):
    format: int


class State(_Versioned):
    seed: int | None  # None without shuffling.
    tasksets: list[Progress]
    version: Whole | None = None  # Of the policy. Set in what is saved.

    def copy(self) -> "State":
        tasksets = [msgspec.structs.replace(p, owed=list(p.owed)) for p in self.tasksets]
        return msgspec.structs.replace(self, tasksets=tasksets)

    def as_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return plain


def first_state(settings: Settings) -> State:
    tasksets = [Progress(source.name, source.weight) for source in settings.sources]
    return State(FORMAT, settings.seed if settings.shuffle else None, tasksets)


def read_state(stored: Mapping[str, Any], settings: Settings) -> State:
    """Raises UsageError. The weights and the sizes of batches may have changed since."""
    try:
        if (format := msgspec.convert(stored, _Versioned).format) > FORMAT:
            raise UsageError(later_format("this state", format, FORMAT))
        state = msgspec.convert(stored, State)
    except msgspec.ValidationError as error:
        raise UsageError(f"this is not what state_dict() returned: {error}") from None
    fresh = first_state(settings)
    before, now = ([progress.name for progress in s.tasksets] for s in (state, fresh))
    if before != now:
        raise UsageError(f"this state is of the tasksets {before}, and these batches are of {now}")
    if state.seed != fresh.seed:
        needed = "shuffle=False" if state.seed is None else f"shuffle=True, seed={state.seed}"
        raise UsageError(f"this state is of tasks in another order. Pass {needed}.")
    if [p.weight for p in state.tasksets] != [p.weight for p in fresh.tasksets]:
        for progress, source in zip(state.tasksets, settings.sources, strict=True):
            progress.weight, progress.settled = source.weight, 0
    return state
