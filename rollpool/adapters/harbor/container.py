"""A sandbox as Harbor's container: its folders, its users, its entrypoint and its health."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import rollpool as rp
from rollpool.adapters.harbor.config import Healthcheck
from rollpool_episode.api.runtime import Result

STEP_S = 60.0
# A script that names no interpreter is run by bash itself.
_RUN = '"$1" >"$2" 2>&1'
_MAKE_LOGS = "mkdir -p /logs/{agent,artifacts,verifier} && chmod 777 /logs/{agent,artifacts}"
# Harbor gives the entrypoint a command that sleeps. One that never runs it has 10 s to start.
_ENTRYPOINT = """
log=/logs/agent/entrypoint.txt ready=/logs/agent/.ready
"$@" sh -c ': >"$0"; exec sleep infinity' $ready >$log 2>&1 </dev/null &
for _ in {1..200}; do
    [ ! -e $ready ] || break
    kill -0 $! 2>/dev/null || { wait $! && break; tail -c 500 $log >&2; exit 1; }
    sleep 0.05
done
rm -f $ready
"""


class StepFailed(rp.UsageError):
    """One of our own commands has failed in the sandbox."""


class Container:
    """What Harbor needs of a runtime. Only local ones have users, and an image's settings."""

    def __init__(self, runtime: rp.Runtime) -> None:
        self.runtime = runtime
        self.local: Any = runtime if hasattr(runtime, "become") else None
        self._user: str | None = None

    async def start(
        self, workdir: str | None, env: dict[str, str], files: rp.Folder | None
    ) -> None:
        if workdir or env:
            if not hasattr(self.runtime, "enter"):
                raise rp.UsageError("this runtime cannot give a task's workdir or env.")
            await self.runtime.enter(workdir, env)
        async with self.as_root():
            await self.shell(_MAKE_LOGS)
            if files is not None:
                await self.runtime.upload(files)
        if self.local and (entrypoint := self.local.image.entrypoint):
            await self.shell(_ENTRYPOINT, *entrypoint, what="its ENTRYPOINT")

    async def become(self, user: str | None) -> None:
        """None is the image's own user."""
        if self.local:
            await self.local.become(user)
        elif user not in (None, "0", "root"):
            raise rp.UsageError(f"this runtime cannot run commands as {user!r}. Use 'docker'.")
        self._user = user

    @contextlib.asynccontextmanager
    async def as_user(self, user: str | None) -> AsyncIterator[None]:
        before = self._user
        await self.become(user)
        yield
        await self.become(before)

    def as_root(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self.as_user("0" if self.local and self.local.has_users else self._user)

    async def shell(self, line: str, *arguments: str, what: str = "") -> None:
        done = await self.runtime.run(["bash", "-c", line, "bash", *arguments], timeout=STEP_S)
        what = what or repr(line)
        # A stalled node must not pass for an agent that has made one of these programs hang.
        if done.timed_out and not await self._responds():
            raise rp.InfrastructureError(f"the task's sandbox took over {STEP_S:g} s for {what}")
        if done.exit_code:
            raise StepFailed(f"the task's sandbox cannot run {what}: {done.stderr.strip()[-500:]}")

    async def solve(self, solution: rp.Folder, env: dict[str, str], log: str) -> Result:
        async with self.as_root():
            await self.runtime.upload(solution, "/solution")
            await self.shell("chmod +x /solution/solve.sh")
        command = ["bash", "-c", _RUN, "bash", "/solution/solve.sh", log]
        return await self.runtime.run(command, env=env)

    async def until_healthy(self, check: Healthcheck | None) -> None:
        began, failures = time.monotonic(), 0
        while check is not None:
            is_starting = time.monotonic() < began + check.start_period_sec
            done = await self.runtime.run(["bash", "-c", check.command], timeout=check.timeout_sec)
            if not done.exit_code:
                return
            failures += not is_starting
            if failures >= check.retries and not is_starting:
                raise StepFailed(f"the healthcheck failed {failures} times: {done.stderr[-500:]}")
            await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)

    async def _responds(self) -> bool:
        """Whether the sandbox is quick at work that runs none of its programs."""
        try:
            await asyncio.wait_for(self.runtime.read("/logs"), 1)
        except OSError as error:
            return not isinstance(error, TimeoutError)
        return True
