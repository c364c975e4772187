"""Playing one Harbor task: its environment, and for each step the agent and then the tests."""

import math
import os
import re
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, PrivateAttr

import rollpool as rp
from rollpool.adapters.harbor.artifacts import carry
from rollpool.adapters.harbor.config import Artifact, Healthcheck, McpServer
from rollpool.adapters.harbor.container import Container, StepFailed
from rollpool.adapters.harbor.verifier import LOGS, Separate, Verdict, Verifier
from rollpool.graders.grade import Grade
from rollpool_episode.api.mcp_server import LOOPBACK
from rollpool_episode.errors import WorkspaceBroken

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
LeftRunning = Literal["none", "servers", "all"]
_ORACLE = "/logs/agent/oracle.txt"


class Step(BaseModel):
    """One instruction and its tests. Most tasks have just one."""

    prompt: str | None
    """None for the first, which is the task's."""
    user: str | None
    files: rp.Folder | None
    has_setup: bool
    healthcheck: Healthcheck | None
    solution: rp.Folder | None
    verifier: Verifier
    min_reward: dict[str, float]


class Trial(rp.Task):
    """One Harbor task. Its files travel by their hashes, and so stay out of traces."""

    folder: str
    metadata: dict[str, Any]
    workdir: str | None
    env: dict[str, str]
    files: rp.Folder | None
    solution_env: dict[str, str]
    pass_env: list[str]
    healthcheck: Healthcheck | None
    mcp_servers: list[McpServer]
    steps: list[Step]
    reward_of_steps: Literal["mean", "final"]
    reward_key: str
    leave_running: LeftRunning

    rollpool_sealed: ClassVar[bool] = True
    """Its fields name variables of the worker, so no HTTP caller may write one."""

    _box: Container = PrivateAttr(init=False)
    _image_has_tests: bool = False
    _verdicts: list[Verdict] = PrivateAttr(default_factory=list)

    async def toolsets(self) -> list[rp.Toolset]:
        return [self._mount(server) for server in self.mcp_servers]

    async def setup(self, runtime: rp.Runtime) -> None:
        for variables in self.solution_env, *(step.verifier.env for step in self.steps):
            self._filled(variables)  # A missing variable fails before any model call.
        self._box = box = Container(runtime)
        await box.start(self.workdir, self._filled(self.env), self.files)
        self._image_has_tests = not (await runtime.run(["test", "-d", "/tests"])).exit_code
        await box.until_healthy(self.healthcheck)
        await self._begin(self.steps[0])
        for step in self.steps:  # So does a missing user.
            shared = [] if step.verifier.separate else [step.verifier.user]
            for user in step.user, *shared, *(hook.user for hook in step.verifier.collect):
                await box.become(user)
        await box.become(self.steps[0].user)
        if box.local:
            await box.local.spare(self.leave_running)

    async def solution(self, runtime: rp.Runtime) -> list[str] | None:
        """Run the reference solution, in the agent's place."""
        if any(step.solution is None for step in self.steps):
            raise NotImplementedError
        await self._solve(self.steps[0])
        return None

    async def finalize(self, runtime: rp.Runtime) -> None:
        if not self._is_over():
            await self._verify()

    @rp.reward
    async def tests(self) -> float:
        for verdict in self._verdicts:
            if verdict.broken is not None:
                raise WorkspaceBroken(verdict.broken)
        scores = [0.0 if v.timed_out else self._chosen(v.rewards) for v in self._verdicts]
        if not self._is_over():  # The agent has met a limit, and fails the steps that remain.
            scores += [0.0] * (len(self.steps) - len(scores))
        score = scores[-1] if self.reward_of_steps == "final" else sum(scores) / len(scores)
        return Grade(score, timed_out=any(verdict.timed_out for verdict in self._verdicts))

    async def _begin(self, step: Step) -> None:
        box = self._box
        if step.files is not None:
            async with box.as_root():
                await box.runtime.upload(step.files)
        await box.become(step.user)
        if step.has_setup:
            await box.runtime.run(["bash", "setup.sh"], check=True)
        await box.until_healthy(step.healthcheck)

    async def _solve(self, step: Step) -> None:
        assert step.solution is not None
        await self._box.solve(step.solution, self._filled(self.solution_env), _ORACLE)
        if not self._uses_secrets(self.solution_env):
            await self._box.runtime.keep(_ORACLE)

    async def _verify(self) -> None:
        """Add the verdict of the step that the agent has just played."""
        verifier, box = self.steps[len(self._verdicts)].verifier, self._box
        try:
            for hook in verifier.collect:
                async with box.as_user(hook.user):
                    await box.runtime.run(["bash", "-c", hook.command], timeout=hook.timeout_sec)
            async with box.as_root():
                for artifact in verifier.artifacts:
                    await box.runtime.keep(artifact.source)
                if verifier.separate is not None:
                    box = await self._separate(verifier.separate, verifier.artifacts)
            async with box.as_root():
                await verifier.install(box, self._image_has_tests or box is not self._box)
                env, is_secret = self._filled(verifier.env), self._uses_secrets(verifier.env)
                verdict = await verifier.run(box, env, self.reward_key, is_secret)
        except (StepFailed, OSError) as failure:  # The same steps worked before the agent came.
            verdict = Verdict({}, broken=str(failure))
        self._verdicts.append(verdict)

    async def _separate(self, own: Separate, artifacts: list[Artifact]) -> Container:
        box = Container(await self._box.runtime.fresh(own.sandbox))
        try:
            await box.start(own.workdir, self._filled(own.env), own.files)
        except (StepFailed, OSError) as failure:  # The agent has had no hand in this one.
            raise rp.UsageError(f"the verifier's sandbox did not start: {failure}") from None
        async with box.as_root():
            for artifact in Artifact(source="/logs/artifacts"), *artifacts:
                await carry(artifact, self._box, box)
        return box

    def _is_over(self) -> bool:
        """Whether the last step has been verified, or the latest has ended the trial."""
        if not self._verdicts:
            return False
        last, least = self._verdicts[-1], self.steps[len(self._verdicts) - 1].min_reward
        falls_short = any(last.rewards.get(key, -math.inf) < n for key, n in least.items())
        return falls_short or last.broken is not None or len(self._verdicts) == len(self.steps)

    def _chosen(self, rewards: dict[str, float]) -> float:
        if self.reward_key in rewards:
            return float(rewards[self.reward_key])
        if len(rewards) == 1 and self.reward_key == "reward":
            return float(*rewards.values())
        raise rp.UsageError(
            f"reward.json has no {self.reward_key!r}. Set reward_key to one of: "
            f"{', '.join(rewards)}."
        )

    def _mount(self, server: McpServer) -> rp.Toolset:
        prefix = f"{server.name}_" if len(self.mcp_servers) > 1 else ""
        if server.transport == "stdio":
            command = [str(server.command), *server.args]
            return rp.MCPServer(command, placement="runtime", prefix=prefix)
        return rp.MCPServer(
            url=server.url,
            headers=self._filled(server.headers),
            prefix=prefix,
            placement="runtime" if urlsplit(server.url).hostname in LOOPBACK else "process",
        )

    def _uses_secrets(self, own: dict[str, str]) -> bool:
        others = [step.verifier.separate.env for step in self.steps if step.verifier.separate]
        texts = [text for table in (self.env, own, *others) for text in table.values()]
        return any(name in self.pass_env for name, _ in VARIABLE.findall(" ".join(texts)))

    def _filled(self, templates: dict[str, str]) -> dict[str, str]:
        def fill(match: re.Match[str]) -> str:
            name, default = match.groups()
            value = os.environ.get(name, default) if name in self.pass_env else default
            if value is None:
                raise rp.UsageError(f"the task needs ${name}, which this worker does not have.")
            return str(value)

        return {key: VARIABLE.sub(fill, text) for key, text in templates.items()}


class TrialInSteps(Trial):
    """A Harbor task of several steps, which are the turns of one conversation."""

    _is_solving: bool = False

    async def solution(self, runtime: rp.Runtime) -> list[str]:
        await super().solution(runtime)
        self._is_solving = True
        return [""] * len(self.steps)

    async def play(self, episode: rp.Episode) -> None:
        box = self._box
        await episode.ask()
        for step in self.steps[1:]:
            if box.local:
                await box.local.reclaim()
            await self._verify()
            if self._is_over():
                return
            try:
                async with box.as_root():  # The next step must not see these tests.
                    await box.shell(f"rm -rf {LOGS}/* /tests")
                await self._begin(step)
            except (StepFailed, OSError) as failure:
                self._verdicts.append(Verdict({}, broken=str(failure)))
                return
            if self._is_solving:
                await self._solve(step)
            await episode.ask(step.prompt)
