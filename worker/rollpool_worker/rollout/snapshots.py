"""Running a task's `prepare`, once for the node where the runtime can freeze its files."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rollpool_episode.api.preparing import inputs_of, prepared_from
from rollpool_episode.api.runtime import Sandbox
from rollpool_episode.errors import outage_code
from rollpool_episode.shipping.rows import decode_task
from rollpool_protocol.messages.events import ErrorCode
from rollpool_worker.faults import Fault, error_text
from rollpool_worker.runtimes.base import UNMOVABLE, LocalRuntime
from rollpool_worker.runtimes.leftovers import CACHE
from rollpool_worker.runtimes.node_cache import cached
from rollpool_worker.runtimes.node_files import locked
from rollpool_worker.usercode.clock import Expired, Scope

if TYPE_CHECKING:
    from rollpool_worker.rollout.context import RolloutContext
    from rollpool_worker.rollout.runtime_slot import RuntimeSlot


def for_preparing(sandbox: Sandbox) -> Sandbox:
    if sandbox.prepare_network is None:
        return sandbox
    return sandbox.model_copy(update={"network": sandbox.prepare_network, "allow": (), "block": ()})


@contextlib.asynccontextmanager
async def snapshot(
    rollout: RolloutContext, slot: RuntimeSlot, runtime: LocalRuntime
) -> AsyncIterator[Path | None]:
    """The task's snapshot, which is kept while it is open. Raises Fault if `prepare` fails.

    It is None if the runtime has found that the files are of no use in another sandbox.
    """
    limits = {"cpus", "memory_bytes", "disk_bytes", "processes"}
    sandbox = for_preparing(slot.sandbox).model_dump_json(exclude=limits)
    place = f"{runtime.name} {runtime.image.id} {sandbox}"
    inputs = inputs_of(rollout.job.plan.cls, rollout.wire_task.row)
    key = hashlib.sha256(rollout.job.code_hash + place.encode() + inputs).hexdigest()[:32]
    failure, asked_at = runtime.node.folder / CACHE / f"{key}.failure", time.time()

    async def make(into: Path) -> int:
        with contextlib.suppress(FileNotFoundError, ValueError):
            failed_at, kind, message, code = json.loads(failure.read_text())
            if failed_at > asked_at:  # All who waited for a try share its failure.
                raise Fault(kind, message, code and ErrorCode(code))
        preparing = slot.for_preparing()
        try:
            await preparing.open()
            await run_prepare(rollout, preparing)
            await preparing.sweep()
            return await preparing.freeze(into)
        except Fault as fault:
            why = fault.failure
            note = time.time(), why.kind, rollout.job.redact(why.message), why.code
            failure.write_text(json.dumps(note))
            raise
        finally:
            await preparing.close_now()

    async with cached(runtime.node, key, make) as entry:
        if await runtime.has_lost(entry):
            async with locked([entry / "lock"]):
                if await runtime.has_lost(entry):
                    await make(entry)
        yield None if (entry / UNMOVABLE).exists() else entry


async def run_prepare(rollout: RolloutContext, slot: RuntimeSlot) -> None:
    """Call `prepare`, on a copy of the task that has only the fields which it depends on."""
    cls, seconds, lease = type(rollout.task), rollout.timeout("setup"), rollout.attempt.lease
    task = decode_task(cls, rollout.wire_task.row)
    if hidden := cls.model_fields.keys() - set(prepared_from(cls) or ()):
        for values in vars(task), task.__pydantic_private__ or {}:  # Any may come of a hidden one.
            for name in values.keys() - (cls.model_fields.keys() - hidden):
                del values[name]
    try:
        with Scope(rollout.services.clock, seconds) as scope:
            scope.lease = lease
            await rollout.services.user.call(lease, scope, cast(Any, task).prepare, slot.handle)
    except Expired:
        raise Fault("timeout", f"prepare took over {seconds:g} s (timeout 'setup')") from None
    except Fault:
        raise
    except (Exception, SystemExit) as error:
        slot.check()
        missing = error.name if hidden and isinstance(error, AttributeError) else None
        if missing in hidden:
            text = f"prepare reads the field {missing!r}. Name it in @rp.depends_on."
            raise Fault("task", text) from None
        if missing in cls.__private_attributes__:
            text = f"prepare reads {missing!r}, and @rp.depends_on hides private attributes."
            raise Fault("task", text) from None
        raise Fault("task", error_text(error), outage_code(error)) from None
    slot.check()
