"""The order of tasks: epochs and shuffling, within each taskset. It depends on no timing."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

from pydantic_core import from_json

from rollpool.batching.settings import Settings, Source
from rollpool.batching.state import Position, State, TasksetState
from rollpool.client.jobs.task_loader import Load, PackedTask, Packer
from rollpool_episode.api.agent import Agent
from rollpool_episode.api.decorators import marked
from rollpool_episode.shipping.rows import task_checksum
from rollpool_protocol.errors import UsageError

# Tasks of unknown number may never end, so they are shuffled in blocks.
_BLOCK, _ENDLESS_BLOCK = 100_000, 1_000


class ScheduledTask(NamedTuple):
    source: int  # Its taskset's place in the mix.
    position: Position
    packed: PackedTask
    task_class: type
    agent: Agent  # The one in its package.


def task_order(
    settings: Settings, state: State, wanted: Callable[[], int], load: Load
) -> Iterator[ScheduledTask | int]:
    """The tasks that are pending in `state`, and then all that follow them.

    Each comes from the taskset that `wanted` names. If that has no more, its number comes instead.
    """
    tasks = [
        _from_taskset(settings, n, progress, load) for n, progress in enumerate(state.tasksets)
    ]
    while True:
        number = wanted()
        yield next(tasks[number], number)


def _from_taskset(
    settings: Settings, number: int, progress: TasksetState, load: Load
) -> Iterator[ScheduledTask]:
    source = settings.sources[number]
    packer, checked = Packer(source.taskset, source.agent), set[type]()
    needs_reward = isinstance(settings.advantages, str) and settings.credit == "episode"
    needs_reward &= source.agent.teacher is None
    known = {(s.epoch, s.offset): s for s in filter(None, (*progress.pending, progress.last))}
    last_loaded, pending = max(known, default=(0, -1)), set(progress.pending)
    first = min(known, default=(0, 0))[0]
    for epoch in range(first, settings.epochs) if settings.epochs else itertools.count(first):
        offset = -1
        for offset, (index, task) in enumerate(_order(settings, source, epoch, load)):
            before = known.pop((epoch, offset), None)
            if before is None and (epoch, offset) <= last_loaded:
                continue
            packed = packer.pack(index, task)
            if type(task) not in checked and needs_reward:
                checked.add(type(task))
                _require_reward(type(task))
            fields = from_json(packed.row) if isinstance(packed.row, bytes) else {}
            position = Position(epoch, offset, task_checksum(fields))
            if before not in (None, position):
                raise _changed(source, f"task {index} is not the one that it was")
            if before is None or before in pending:
                yield ScheduledTask(number, position, packed, type(task), source.agent)
        if offset < 0:
            when = f" in epoch {epoch + 1}: load() must start afresh each time" if epoch else ""
            raise UsageError(f"{source.name} has no tasks{when}")
        if any(position.epoch == epoch for position in known.values()):
            raise _changed(source, f"it now has only {offset + 1:,} tasks")


def _require_reward(cls: type) -> None:
    marks = (mark for role in ("reward", "group_reward") for *_, mark in marked(cls, role))
    if not (hasattr(cls, "_rollpool_foreign") or any(mark.weight for mark in marks)):
        raise UsageError(
            f"{cls.__name__} has no @rp.reward with a weight, so every advantage is 0 and nothing "
            "would be learnt. Add one, or give advantages= a function of your own. If only its "
            "turns are rewarded, give credit='turn'."
        )


def _order(settings: Settings, source: Source, epoch: int, load: Load) -> Iterable[tuple[int, Any]]:
    tasks = load(source.taskset)
    numbered = enumerate(tasks)
    if not settings.shuffle:
        yield from numbered
        return

    def rank(item: tuple[int, Any]) -> bytes:
        # Checkpoints rely on this order, and `random.shuffle` may change between Pythons.
        key = f"{settings.seed}/{source.name}/{epoch}/{item[0]}"
        return hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest()

    size = _ENDLESS_BLOCK if source.taskset.endless else _BLOCK
    while block := list(itertools.islice(numbered, None if isinstance(tasks, Sized) else size)):
        yield from sorted(block, key=rank)


def _changed(source: Source, how: str) -> UsageError:
    return UsageError(
        f"{source.name} has changed since this state was saved: {how}. To resume, load() must "
        "give the same tasks in the same order, so seed whatever is random in it."
    )
