"""Running a task's tests, and reading their reward files."""

import asyncio
import contextlib
import json
import secrets
import sys
from typing import NamedTuple

from pydantic import BaseModel

import rollpool as rp
from rollpool.adapters.harbor.config import Artifact, Collect
from rollpool.adapters.harbor.container import Container, StepFailed
from rollpool_worker.harnesses.program import exited

LOGS = "/logs/verifier"
JSON, TEXT, OUTPUT = (f"{LOGS}/{n}" for n in ("reward.json", "reward.txt", "test-stdout.txt"))
# The tests' output also comes to the worker, which stops code that prints for ever.
_RUN_TESTS, _MOST_OUTPUT_BYTES = f"/tests/test.sh > >(tee {OUTPUT}) 2>&1", 32 << 20
_WATCH_S = 0.25


class Verdict(NamedTuple):
    """What one run of the tests came to."""

    rewards: dict[str, float]
    timed_out: bool = False
    broken: str | None = None
    """Why there is no reward to trust."""


class Separate(BaseModel):
    """A verifier's own sandbox. With no `sandbox`, it is like the agent's."""

    sandbox: rp.Sandbox | None
    workdir: str | None
    env: dict[str, str]
    files: rp.Folder | None


class Verifier(BaseModel):
    """The tests of a task, or of one of its steps."""

    tests: list[rp.Folder]
    """They go to /tests, each over the last. A verifier's own image holds them already."""
    timeout_s: float
    env: dict[str, str]
    user: str | None
    prefers_text: bool
    """Tests run the agent's code. A reward.json of its making must not outrank their reward.txt."""
    artifacts: list[Artifact]
    collect: list[Collect]
    separate: Separate | None

    async def install(self, box: Container, keep_folder: bool) -> None:
        for path in JSON, TEXT, OUTPUT:
            await box.runtime.write(path, b"")  # Unlike rm, this clears any obstacle.
        await box.shell('rm -rf -- "$@"', JSON, TEXT, OUTPUT, *([] if keep_folder else ["/tests"]))
        for folder in self.tests:
            await box.runtime.upload(folder, "/tests")
        # Where the tests are root's and the agent is not, only they can write the reward.
        user = self.user or (box.local and box.local.image.user) or "0"
        mode = "755" if user.partition(":")[0] in ("0", "root") else "777"
        await box.shell(f"chmod +x /tests/test.sh && chmod {mode} {LOGS}")

    async def run(self, box: Container, env: dict[str, str], key: str, is_secret: bool) -> Verdict:
        """`key` is the name for a bare number. With `is_secret`, no output of theirs is kept."""
        runtime, command = box.runtime, ["bash", "-c", _RUN_TESTS]
        async with box.as_user(self.user):
            done = await runtime.run(
                command, env=env, timeout=self.timeout_s, max_output_bytes=_MOST_OUTPUT_BYTES
            )
        for path in JSON, *([] if is_secret else [OUTPUT]):
            await runtime.keep(path)
        if done.timed_out:
            return Verdict({}, timed_out=True)
        how = exited(done.exit_code)
        if done.truncated:
            how = f"printed over {_MOST_OUTPUT_BYTES:,} bytes"
        elif not how.startswith("was killed"):  # Then any reward file may be of the agent's code.
            for path in (TEXT, JSON) if self.prefers_text else (JSON, TEXT):
                with contextlib.suppress(FileNotFoundError):
                    rewards = _numbers(path, await runtime.read(path, max_bytes=1 << 20), key)
                    if any(value > 0 for value in rewards.values()):
                        await _require_no_writer(runtime, path)
                    return Verdict(rewards)
            how += f", and wrote neither {JSON} nor {TEXT}"
        output = "" if is_secret else done.stdout[-2000:]
        raise StepFailed(f"tests/test.sh {how}.\n{output}{done.stderr[-500:]}".strip())


async def _require_no_writer(runtime: rp.Runtime, path: str) -> None:
    """The tests have ended, so whatever still writes their reward is the agent's."""
    await runtime.write(path, bait := f"0\n{secrets.token_hex(8)}".encode())
    await asyncio.sleep(_WATCH_S)
    if await runtime.read(path, max_bytes=1 << 20) != bait:
        raise StepFailed(f"a process went on writing {path} after the tests had ended.")


def _numbers(path: str, data: bytes, key: str) -> dict[str, float]:
    try:
        found = json.loads(data) if path == JSON else {key: float(data)}
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict) or not all(
        type(n) in (int, float, bool) and abs(n) <= sys.float_info.max for n in found.values()
    ):
        wanted = "an object of numbers" if path == JSON else "one number"
        raise StepFailed(f"{path} must hold {wanted}, not {data[:100]!r}.")
    return found
