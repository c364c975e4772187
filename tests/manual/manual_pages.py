"""The README and the pages under docs/, taken apart into examples."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: page
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
RUNNABLE = ("python", "sh", "console", "toml")

# Every example is run, but for those that hold one of these texts.
NOT_RUN = {
    "pip install": "installs from a package registry",
    '[project.entry-points."': "needs an install; tests/authoring/test_init.py makes one",
    "rollpool validate my-tasks": "needs an install; tests/authoring/test_init.py makes one",
    " my-repairs": "needs an install; tests/authoring/test_init.py makes one",
    "make demo": "installs, and downloads a model; tests/release/ does both",
    "make test": "runs this suite",
    "pytest -m heavy": "runs a part of this suite",
    "pytest -m slow": "runs a part of this suite",
    "HuggingFaceTB/": "downloads a model; tests/local/ and tests/release/ serve it",
    "examples/training/": "trains a model; tests/trainers/ does",
    "examples/agents/": "needs a clone; tests/worker/harnesses/ runs these examples",
    "GRPOTrainer": "needs GPUs and vLLM; tests/trainers/ runs the examples that it comes from",
    "dist.scatter_object_list": "needs torchrun; tests/batching/ runs two ranks",
    "rp.MCPServer(": "calls a hosted server; tests/worker/tools/ mounts local ones",
    "nodes=rp.Elastic": "needs Ray; tests/deploy/ starts a cluster",
    "sbatch ": "needs Slurm; tests/deploy/ starts a cluster",
    "docker": "needs a container engine",
    'prepare_network="open"': "installs from a registry; tests/worker/runtimes/ prepares tasks",
    "--runtime daytona": "needs an account; tests/worker/runtimes/ has a mock of the provider",
    'repo="/testbed"': "needs an image; tests/graders/ grades a repository of its own",
    "kubectl ": "needs a Kubernetes cluster",
    "harbor:": "needs a container engine; tests/adapters/ runs Podman",
    "openenv:": "needs an OpenEnv server; tests/adapters/ starts some",
    "reasoning-gym:": "needs the extra; tests/adapters/ scores its datasets",
    "tau2:": "needs the extra; tests/adapters/ plays its tasks",
    "textarena:": "needs the extra; tests/adapters/ plays its games",
    "verifiers:": "needs verifiers; tests/adapters/verifiers_envs/ runs its environments",
    "Verifiers(": "needs verifiers; tests/adapters/verifiers_envs/ runs its environments",
}


@dataclass(frozen=True)
class Example:
    """One shell command, or a whole block in another language."""

    language: str
    text: str
    output: str | None = None  # What a `console` block shows.

    @property
    def is_run(self):
        return self.language in RUNNABLE and not any(text in self.text for text in NOT_RUN)

    @property
    def file(self):
        """The name in a first line such as `# quiz.py`, under which the reader saves it."""
        named = re.match(r"# (\w+\.(?:py|toml))\n", self.text)
        return named and named[1]


def examples(page):
    for language, text in FENCE.findall(PAGES[page].read_text()):
        if language == "sh":
            yield from (Example("sh", command) for command in commands(text))
        elif language == "console":
            command, output = text.removeprefix("$ ").split("\n", 1)
            yield Example("sh", command, output)
        else:
            yield Example(language, text)


def commands(script):
    lines = (
        re.sub(r"(^|\s)#.*", "", line).strip() for line in script.replace("\\\n", "").split("\n")
    )
    return list(filter(None, lines))


def prose(page):
    return FENCE.sub("", PAGES[page].read_text())
