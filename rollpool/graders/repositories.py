"""Grading a change to a git repository, in a sandbox that the agent has never touched."""

import inspect
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath

from rollpool.graders.grade import Grade
from rollpool_episode.api.runtime import Result, Runtime
from rollpool_episode.errors import WorkspaceBroken
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages.events import Artifact

TEST_FILES = (
    *("tests", "/test", "/testing", "test_*.py", "*_test.py", "conftest.py", ".git*"),
    *("*pytest.ini", "*pytest.toml", "tox.ini", "setup.cfg", "pyproject.toml"),
    *("sitecustomize*", "usercustomize*", "*.pth", "*.pyc", "*.dist-info", "*.egg-info"),
)
"""Names of files and folders that a patch may not change. A leading `/` means at the top only."""
_LOG_CHARACTERS = 200_000


async def repository(
    runtime: Runtime,
    fail_to_pass: Sequence[str],
    pass_to_pass: Sequence[str] = (),
    *,
    test_patch: str = "",
    repo: str = ".",
    setup: Callable[[Runtime], object] | None = None,
    protected: Sequence[str] = TEST_FILES,
    python: str = "python3",
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
) -> Grade:
    """Whether each named test passes under pytest, with the agent's patch and `test_patch`.

    The tests run in a fresh sandbox, after `setup`. The trace gets `patch` and `tests.log`.
    """
    if str in map(type, (fail_to_pass, pass_to_pass, protected)) or not fail_to_pass:
        raise UsageError("give lists of names, with at least one test in fail_to_pass.")
    clean, tests = await runtime.fresh(), [*fail_to_pass, *pass_to_pass]
    if setup is not None:
        if not inspect.iscoroutinefunction(setup):
            raise UsageError("setup must be an async def that takes only the runtime.")
        await setup(clean)
    files = list(dict.fromkeys(name.partition("::")[0] for name in tests))
    variables = {"PYTHONHASHSEED": "0", **(env or {})}

    async def run_runner(**job: object) -> Result:
        command, text = [python, "-c", _runner()], json.dumps({"files": files, **job})
        return await clean.run(command, cwd=repo, env=variables, input=text, timeout=timeout)

    tree = _Tree(clean, repo)
    base, start, hidden = await tree.add_tests(test_patch)
    await runtime.keep_patch(repo, base=base)
    if (patch := runtime._rollpool_artifacts["patch"]).omitted:
        raise WorkspaceBroken(f"the patch was not kept: {patch.omitted}")
    changes = await tree.stage(base, start, patch.data)
    # No code of the agent's is in place yet, so a failure here is the task's.
    probe = await run_runner(new=[path for path, how in changes.items() if how == "A"])
    if probe.exit_code:
        raise UsageError(f"the tests cannot run: {(probe.stdout + probe.stderr).strip()[-2000:]}")
    fixed = map(PurePosixPath, [*files, *hidden, *json.loads(probe.stderr.splitlines()[-1])])
    places = {str(place) for file in fixed for place in (file, *file.parents)}
    ignored = {path for path in changes if path in places or _matches(path, protected)}
    changes = {path: how for path, how in changes.items() if path not in ignored}
    await tree.check_out(changes)

    mark = secrets.token_hex(16)  # The code under test can print a report too, but not this.
    defines_equality = any(
        b"__eq__" in line for line in patch.data.split(b"\n") if line[:1] == b"+"
    )
    done = await run_runner(tests=tests, changed=[*changes], mark=mark, equality=defines_equality)
    *faults, end = done.stderr.partition(mark)[2].partition("\n")[0].split("\t")
    if end != "end of report":
        faults = ["the tests ran out of time" if done.timed_out else "the tests ended early"]
    notes = [*(f"not applied: {path}" for path in sorted(ignored)), *faults]
    log = "\n".join([done.stdout, *notes[-1000:]])[-_LOG_CHARACTERS:]
    runtime._rollpool_artifacts["tests.log"] = Artifact(log)
    return Grade(not faults, timed_out=done.timed_out)


def _matches(path: str, patterns: Sequence[str]) -> bool:
    parts = path.split("/")
    names = [*parts, *("/" + "/".join(parts[: end + 1]) for end in range(len(parts)))]
    return any(
        fnmatchcase(name, pattern)
        for name in names
        for pattern in patterns
        if name.startswith("/") == pattern.startswith("/")
    )


class _Tree:
    """The fresh repository. Its own git reads the patch, into an index apart from its files."""

    def __init__(self, runtime: Runtime, repo: str) -> None:
        self._runtime, self._repo, self._env = runtime, repo, dict[str, str]()
        self._error: type[Exception] = UsageError

    async def add_tests(self, patch: str) -> tuple[str, str, list[str]]:
        """Returns the commit's tree, the tree with uncommitted edits, and the patch's files."""
        self._env["GIT_INDEX_FILE"] = await self._git("rev-parse", "--absolute-git-dir") + "/graded"
        await self._git("read-tree", base := await self._git("rev-parse", "HEAD^{tree}"))
        await self._git("add", "--update")
        start = await self._git("write-tree")
        listed = patch and await self._git("apply", "--apply", "--numstat", "-z", input=patch)
        return base, start, [entry.split("\t", 2)[-1] for entry in listed.split("\0")[:-1]]

    async def stage(self, base: str, start: str, patch: bytes) -> dict[str, str]:
        """Returns git's letter for each path that differs from `start`."""
        self._error = WorkspaceBroken
        await self._git("read-tree", base)
        if patch:
            await self._git("apply", "--cached", "--whitespace=nowarn", input=patch)
        listed = await self._git("diff-index", "--cached", "--name-status", "-z", start)
        words = listed.split("\0")
        return dict(zip(words[1::2], words[::2], strict=False))

    async def check_out(self, changes: dict[str, str]) -> None:
        gone, written = (
            "".join(f"{path}\0" for path, how in changes.items() if (how == "D") == is_gone)
            for is_gone in (True, False)
        )
        await self._run("xargs", "-0", "rm", "-rf", "--", input=gone)
        await self._git("checkout-index", "--force", "-z", "--stdin", input=written)

    async def _git(self, *arguments: str, input: bytes | str = b"") -> str:
        return await self._run("git", *arguments, input=input)

    async def _run(self, *command: str, input: bytes | str) -> str:
        done = await self._runtime.run(command, cwd=self._repo, env=self._env, input=input)
        if done.exit_code:
            why = done.stderr.strip()[-500:]
            raise self._error(f"{' '.join(command[:2])} failed in the fresh sandbox: {why}")
        return done.stdout.removesuffix("\n")


@cache
def _runner() -> str:
    return Path(__file__).with_name("pytest_runner.py").read_text()
