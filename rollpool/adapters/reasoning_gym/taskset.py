"""One task for each entry of a reasoning-gym dataset, scored by that dataset."""

import contextlib
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from pydantic import Field

import rollpool as rp
from rollpool.adapters.forking.host import SERVER, ForkingHost
from rollpool.graders import spoken
from rollpool_worker.runtimes import bubblewrap
from rollpool_worker.runtimes.base import python_environment

_SCRIPT = Path(__file__).with_name("host.py")
_OWN_PATHS = "import sys; print(sys.prefix, sys.base_prefix, *sys.path, sep='\\n')"


class _SandboxedHost(ForkingHost):
    """Several scorers pass the model's answer to `eval`."""

    def launch(self) -> None:
        try:
            paths = subprocess.check_output(
                [self._python, "-Ic", _OWN_PATHS], text=True, timeout=60
            )
            launcher = bubblewrap.confining([*paths.splitlines(), SERVER, self._script])
        except (OSError, subprocess.SubprocessError) as error:
            raise rp.UsageError(f"{self.label} cannot start: {error}") from None
        except rp.UsageError as error:
            raise rp.UsageError(
                f"{self.label} may run the model's answer as code, so it is scored in bubblewrap, "
                f"whatever the runtime. To do without, give --set isolated=false. Here, {error}"
            ) from None
        self.start(launcher, python_environment() | {"OPENBLAS_NUM_THREADS": "1"})


class Problem(rp.Task):
    host: str  # The key of its ForkingHost.
    index: int
    answer: str | None

    @rp.reward
    async def score(self, trace: rp.Trace) -> float:
        # A fork that dies once may have been killed. If it dies twice, that is the answer's doing.
        for _ in range(2):
            async with ForkingHost.find(self.host).open() as fork:
                if (await fork.ask("make", index=self.index))["prompt"] != self.prompt:
                    raise RuntimeError("this worker's reasoning-gym makes another question")
                with contextlib.suppress(rp.InfrastructureError):
                    return float(await fork.ask("score", reply=spoken(trace)))
        return 0.0

    def solution(self) -> str | None:
        return None if self.answer is None else f"<answer>{self.answer}</answer>"


class ReasoningGym(rp.Taskset[Problem]):
    """A dataset by its reasoning-gym name. `options` are those of its configuration."""

    name = "reasoning-gym"

    dataset: str
    size: int = Field(default=1000, gt=0)
    seed: int = Field(default=0, ge=0)
    options: dict[str, Any] = Field(default_factory=dict)
    python: str | None = None
    isolated: bool = True

    async def load(self) -> AsyncIterator[Problem]:
        host = self._host(ForkingHost)  # It sees nothing of a model's.
        try:
            for index in range(self.size):
                async with host.open() as fork:  # One each, as a worker will make it.
                    made = await fork.ask("make", index=index)
                yield Problem(id=self.seed + index, host=host.key, index=index, **made)
        finally:
            host.stop()

    def toolsets(self) -> list[rp.Toolset]:
        return [self._host(_SandboxedHost if self.isolated else ForkingHost)]

    def _host(self, kind: type[ForkingHost]) -> ForkingHost:
        options = self.options | {"seed": self.seed, "size": self.size}
        label = f"reasoning-gym's {self.dataset!r}"
        host = kind(label, self.python, _SCRIPT, dataset=self.dataset, options=options)
        host.key += "" if self.isolated else "-on-host"  # A worker shares hosts by their keys.
        return host
