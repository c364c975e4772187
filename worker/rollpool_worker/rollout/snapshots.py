"""Running a task's `prepare`, once for the node where the runtime can freeze its files."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rollpool_episode.api.preparing import inputs_of, prepared_from
from rollpool_episode.api.runtime import Sandbox
from rollpool_episode.errors import outage_code
from rollpool_protocol.messages.events import ErrorCode
from rollpool_worker.faults import Fault, error_text
from rollpool_worker.runtimes.base import LocalRuntime
from rollpool_worker.runtimes.leftovers import CACHE
from rollpool_worker.runtimes.node_cache import cached
from rollpool_worker.usercode.clock import Expired, Scope

if TYPE_CHECKING:
    from rollpool_worker.rollout.context import RolloutContext
    from rollpool_worker.rollout.runtime_slot import RuntimeSlot


def for_preparing(sandbox: Sandbox) -> Sandbox:
    if sandbox.prepare_network is None:
        return sandbox
    return sandbox.model_copy(update={"network": sandbox.prepare_network, "allow": (), "block": ()})


def snapshot(
    rollout: RolloutContext, slot: RuntimeSlot, runtime: LocalRuntime
) -> contextlib.AbstractAsyncContextManager[Path]:
    """The task's snapshot, which is kept while it is open. Raises Fault if `prepare` fails."""
    limits = {"cpus", "memory_bytes", "disk_bytes", "processes"}
    place = runtime.name + for_preparing(slot.sandbox).model_dump_json(exclude=limits)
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

    return cached(runtime.node, key, make)


async def run_prepare(rollout: RolloutContext, slot: RuntimeSlot) -> None:
    """Call `prepare`, on a copy of the task that has only the fields which it depends on."""
    task, seconds, lease = rollout.task, rollout.timeout("setup"), rollout.attempt.lease
    task = task.model_copy(deep=True)
    hidden = vars(task).keys() - set(prepared_from(type(task)) or ())
    for name in hidden:
        del vars(task)[name]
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
        if isinstance(error, AttributeError) and error.name in hidden:
            text = f"prepare reads the field {error.name!r}. Name it in @rp.depends_on."
            raise Fault("task", text) from None
        raise Fault("task", error_text(error), outage_code(error)) from None
    slot.check()
