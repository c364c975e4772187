"""From one task's folder to a trial."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

import rollpool as rp
from rollpool.adapters.harbor import config
from rollpool.adapters.harbor.files import TaskFolder, within
from rollpool.adapters.harbor.trial import VARIABLE, Step, Trial, TrialInSteps
from rollpool.adapters.harbor.verifier import Separate, Verifier
from rollpool_episode.api.settings import DEFAULT_TIMEOUTS, Timed

if TYPE_CHECKING:
    from rollpool.adapters.harbor.taskset import Harbor

_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)
_REGISTRY_IMAGE = re.compile(
    r"(?!(docker-(archive|daemon)|oci(-archive)?|dir|sif|tarball):)\w[\w./:@-]*(?<!\.sif)"
)
_SERVES = re.compile(r"localhost|127\.0\.0\.1|0\.0\.0\.0|\b[Pp]ort:? \d")


class Unsupported(Exception):
    """The task asks for something that cannot be honoured."""


class TaskReader:
    """Reads a folder with the settings of a taskset."""

    def __init__(self, folder: Path, settings: "Harbor") -> None:
        self._folder, self._settings = folder, settings
        table = tomllib.loads(self._text("task.toml"))
        version = {"schema_version": table.get("version", "1.0")}
        self._config = config.Config.model_validate(version | table)
        self._steps = self._config.each_step()
        self._serves = bool(_SERVES.search(self._config.environment.model_dump_json()))

    def trial(self) -> Trial:
        task, settings, environment = self._config, self._settings, self._config.environment
        if asked := dict.fromkeys([*task.unsupported(), *self._unsupported()]):
            raise Unsupported("; ".join(asked))
        steps = [self._step(step) for step in self._steps]
        prompt, steps[0].prompt = str(steps[0].prompt), None
        return (TrialInSteps if steps[1:] else Trial)(
            id=task.task.name if task.task else self._folder.name,
            prompt=prompt,
            sandbox=self._sandbox(environment, self._steps[0].agent, self._folder / "environment"),
            timeouts=self._timeouts(),
            folder=str(self._folder),
            metadata=to_jsonable_python(task.metadata),
            workdir=environment.workdir,
            env=environment.env,
            files=self._loose_files(),
            solution_env=task.solution.env,
            pass_env=settings.pass_env,
            healthcheck=environment.healthcheck,
            mcp_servers=environment.mcp_servers,
            steps=steps,
            reward_of_steps=task.multi_step_reward_strategy,
            reward_key=settings.reward_key,
            leave_running=settings.leave_running,
        )

    def _step(self, step: config.Step) -> Step:
        prompt = _without_canary(self._text(f"{step.path}/instruction.md"))
        self._serves |= bool(_SERVES.search(prompt))
        files = self._files(f"{step.path}/workdir", filtered=False) if step.name else None
        solution = self._files(f"{step.path}/solution") or self._files("solution")
        least = step.min_reward
        return Step(
            prompt=prompt,
            user=step.agent.user,
            files=files,
            has_setup=files is not None and files.has("setup.sh"),
            healthcheck=step.healthcheck,
            solution=solution if solution and solution.has("solve.sh") else None,
            verifier=self._verifier(step),
            min_reward=least if isinstance(least, dict) else {self._settings.reward_key: least},
        )

    def _verifier(self, step: config.Step) -> Verifier:
        places = dict.fromkeys([Path("tests"), Path(step.path, "tests")])
        tests = [folder for place in places if (folder := self._files(place))]
        text = b" ".join(data for folder in tests for _, data in folder.contents())
        self._serves |= bool(_SERVES.search(text.decode("latin-1")))
        asked, artifacts = step.verifier, [*self._config.artifacts, *step.artifacts]
        environment, separate, is_bundled = (
            asked.environment or self._config.environment,
            None,
            False,
        )
        if asked.is_separate or self._settings.separate_verifier:
            if not asked.is_separate:  # It has not said what its tests need.
                artifacts.insert(0, config.Artifact(source="."))
            if any(Path(environment.workdir or ".", a.source) == Path("/") for a in artifacts):
                raise Unsupported("a separate verifier that is given all of /")
            sandbox, is_bundled = self._verifiers_sandbox(asked, list(places))
            files = None if is_bundled else self._loose_files()
            workdir, env = environment.workdir, environment.env
            separate = Separate(sandbox=sandbox, workdir=workdir, env=env, files=files)
        if not (is_bundled or any(folder.has("test.sh") for folder in tests)):
            raise ValueError(f"it has no {Path(step.path, 'tests/test.sh')}")
        return Verifier(
            tests=[] if is_bundled else [*tests],
            timeout_s=asked.timeout_sec,
            env=asked.env,
            user=asked.user,
            prefers_text=b"reward.txt" in text and not re.search(rb"reward\.json|rewardkit", text),
            artifacts=artifacts,
            collect=asked.collect,
            separate=separate,
        )

    def _verifiers_sandbox(
        self, asked: config.Verifier, places: list[Path]
    ) -> tuple[rp.Sandbox | None, bool]:
        """None for one like the agent's. Also whether it has its own image, with the tests."""
        task, own = self._config, asked.environment
        context = next(
            (p for p in places[::-1] if (self._folder / p / "Dockerfile").exists()), None
        )
        image = own.docker_image if own else None
        is_bundled = asked.is_separate and bool(image or context)
        if not (own or is_bundled) and task.network(asked) == task.network(self._steps[0].agent):
            return None, False
        image = image if is_bundled else task.environment.docker_image
        environment = (own or task.environment).model_copy(update={"docker_image": image})
        folder = self._folder / (context if is_bundled and context else "environment")
        return self._sandbox(environment, asked, folder, is_bundled), is_bundled

    def _sandbox(
        self, environment: config.Environment, phase: config.Phase, context: Path, own: bool = False
    ) -> rp.Sandbox:
        """`own` keeps its image, which the setting `image` would replace."""
        image, (mode, hosts) = environment.docker_image, self._config.network(phase, environment)
        if self._settings.image and not own:
            image = self._settings.image.replace("{task}", self._folder.name)
        elif image is not None and not (_REGISTRY_IMAGE.fullmatch(image) and "://" not in image):
            # A task from elsewhere must not name a file or folder of the worker's.
            raise Unsupported(f"the docker_image {image!r}, which is no registry's image")
        elif image is None and not within(self._folder, context / "Dockerfile").is_file():
            raise ValueError("it has neither a docker_image nor an environment/Dockerfile")
        return rp.Sandbox(
            isolated=True,
            image=image,
            build=None if image else rp.Folder(within(self._folder, context)),
            cpus=environment.cpus,
            memory_bytes=environment.memory_mb and environment.memory_mb << 20,
            disk_bytes=environment.storage_mb and environment.storage_mb << 20,
            network="open" if mode == "public" else None if hosts else "closed",
            allow=tuple(hosts),
            own_loopback=self._serves,
        )

    def _unsupported(self) -> Iterator[str]:
        task = self._config
        places = ["environment"]
        tables = [task.environment.env, task.solution.env]
        tables += [server.headers for server in task.environment.mcp_servers]
        for step in self._steps:
            verifier = step.verifier
            places += ["tests", f"{step.path}/tests"] if verifier.is_separate else []
            tables += [verifier.env, verifier.environment.env if verifier.environment else {}]
        for file in (Path(place, "docker-compose.yaml") for place in places):
            if (self._folder / file).exists():
                yield f"the services of {file}"
        texts = [text for table in tables for text in table.values()]
        needed = {m[1] for text in texts for m in VARIABLE.finditer(text) if m[2] is None}
        for name in sorted(needed.difference(self._settings.pass_env)):
            yield f"the worker's ${name} (to allow it, list it in the setting pass_env)"

    def _timeouts(self) -> dict[Timed, float]:
        verifiers = [step.verifier for step in self._steps]
        tests_s = max(v.timeout_sec + sum(c.timeout_sec for c in v.collect) for v in verifiers)
        timeouts: dict[Timed, float] = {
            "setup": self._config.environment.build_timeout_sec,
            "finalize": tests_s + DEFAULT_TIMEOUTS["finalize"],
        }
        if self._steps[1:]:  # It is also the time that `play` has between two turns.
            timeouts["setup"] += timeouts["finalize"]
        if all(budgets := [step.agent.timeout_sec or 0 for step in self._steps]):
            timeouts["rollout"] = sum(budgets)
        return timeouts

    def _loose_files(self) -> TaskFolder | None:
        """Those of the environment. Beside a Dockerfile, they are in the image already."""
        is_built = (self._folder / "environment/Dockerfile").exists()
        return None if is_built else self._files("environment", filtered=False)

    def _files(self, place: str | Path, filtered: bool = True) -> TaskFolder | None:
        path = self._folder / place
        has_any = path.is_dir() and any(path.iterdir())
        return TaskFolder(self._folder, path, filtered=filtered) if has_any else None

    def _text(self, name: str) -> str:
        return within(self._folder, self._folder / name).read_text(encoding="utf-8")


def _without_canary(instruction: str) -> str:
    """Drop a benchmark's opening canary lines, which Harbor does not show to agents either."""
    lines = instruction.split("\n")
    while lines and _CANARY.fullmatch(lines[0].strip()):
        del lines[0]
    while lines and not lines[0].strip():
        del lines[0]
    return "\n".join(lines)
