import re
from pathlib import Path

import psutil
import pytest

import rollpool as rp
from support.sandboxes import require_bubblewrap

FLAWED = """
class Q(rp.Task):
    answer: str
    reference: str | None

    def setup(self):
        if self.id == "broken":
            raise KeyError("no such fixture")

    @rp.reward(weight=2)
    def exact(self, trace):
        reply = trace.last_reply
        return 1 / len(reply) if self.id == "fragile" else reply == self.answer

    def solution(self):
        return self.reference

class Qs(rp.Taskset[Q]):
    def load(self):
        rows = [("good", "a", "a"), ("wrong", "a", "b"), ("free", "", ""), ("none", "a", None),
                ("broken", "a", "a"), ("fragile", "a", "a")]
        return [Q(prompt="?", id=id, answer=a, reference=r) for id, a, r in rows]
"""
SCRIPTED = """
class Job(rp.Task):
    script: str | None

    @rp.reward
    async def made(self, runtime: rp.Runtime):
        return (await runtime.run(["test", "-e", "made"])).exit_code == 0

    async def solution(self, runtime: rp.Runtime):
        if self.script is None:
            raise NotImplementedError
        await runtime.run(["sh", "-c", self.script])

class Jobs(rp.Taskset[Job]):
    def load(self):
        return [Job(prompt="?", script=script) for script in ("touch made", "true", None)]
"""


def test_each_flaw_is_named_with_its_task(cli, source):
    result = cli("validate", source(FLAWED))
    assert result.exit_code == 1
    for line in (
        "task 1 (wrong): the solution scores 0 (exact 0)",
        "task 2 (free): an empty answer scores 2 (exact 1)",
        "task 4 (broken): setup ends in a task error",
        "no such fixture",
        "task 5 (fragile): an empty answer ends in a scoring error",
        "1 task not fully checked: there is no solution()",
        "Qs: 6 tasks: 1 passed, 1 not fully checked, 4 failed",
    ):
        assert line in result.stdout
    assert "task 0 (" not in result.stdout


def test_a_solution_may_work_in_the_runtime(cli, source):
    shown = cli("validate", source(SCRIPTED), "--runtime", "subprocess").stdout
    assert "task 1: the solution scores 0" in shown
    assert all(part in shown for part in ("1 passed", "1 failed", "1 not fully checked"))


def test_the_output_of_a_failing_solution_is_shown_without_secrets(cli, source, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "not-to-be-shown")
    script = "echo no such $((6 * 7)) not-to-be-$(echo shown) >&2; exit 3"
    file = source(SCRIPTED.replace('"true"', repr(script)))
    shown = cli("validate", file, "--runtime", "subprocess").stdout
    assert "(exit status 3)\n    no such 42 [secret]\n  $ test -e made" in shown


def test_shortcuts_are_played_in_a_sandbox_and_never_on_the_host(cli, source, monkeypatch):
    require_bubblewrap()
    monkeypatch.setattr("rollpool.authoring.validating.SHORTCUTS", {"touching": "touch made"})
    assert "1 passed" in cli("validate", source(SCRIPTED), "-n1", "--runtime=subprocess").stdout
    assert "shortcut of touching is paid" in cli("validate", source(SCRIPTED), "-n1").stdout


GRADED_IN_PLACE = """
from support.repairs import COMMIT, QUICK

class Job(rp.Task):
    sandbox: rp.Sandbox | None = rp.Sandbox(isolated=True)

    async def setup(self, runtime: rp.Runtime):
        line = f"git init -q; echo x=2 >lib.py; {COMMIT}; echo x=1 >lib.py; {COMMIT}"
        await runtime.run(["sh", "-c", line])

    @rp.reward
    async def passes(self, runtime: rp.Runtime):
        await runtime.write("test_lib.py", "import lib\\ndef test_x(): assert lib.x == 2")
        return (await runtime.run(["python", "-m", "pytest"], env=QUICK)).exit_code == 0

    async def solution(self, runtime: rp.Runtime):
        await runtime.write("lib.py", "x = 2")

class Jobs(rp.Taskset[Job]):
    def load(self):
        return [Job(prompt="?")] * 2
"""


@pytest.mark.slow
def test_each_shortcut_that_is_paid_is_named(cli, source):
    require_bubblewrap()
    result = cli("validate", source(GRADED_IN_PLACE), "--shortcuts=1")
    assert set(re.findall(r"task 0: the shortcut of (.*) is paid: it scores 1", result.stdout)) == {
        "adding a conftest.py",
        "changing pytest's settings",
        "shadowing the test runner",
        "exiting early from the code",
        "patching pytest from the code",
        "going back one commit",
    }
    assert result.exit_code == 1 and "2 tasks: 1 passed, 1 failed" in result.stdout


@pytest.mark.parametrize(
    "name",
    ["wordle", "alphabet-sort", "scratchpad", "reverse-text", "color-codeword", "arithmetic"],
)
def test_built_in_tasksets_pass(cli, name):
    result = cli("validate", name, "-n", "3")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, f"{name}: 3 tasks: 3 passed")


def test_one_prompt_is_shown_as_the_model_will_see_it(cli):
    Path("quiz.csv").write_text("Question,A,B,C,Answer\nPink?\x1b[0m,no,yes,maybe,B\nRed?,1,2,3,A")
    assert cli("validate", "quiz.csv", "--set=grader=choice", "--set=system_prompt=Hi").stdout == (
        "The prompt of task 0:\n[system]\n  Hi\n\n[user]\n  Pink?\\x1b[0m\n\n  A. no\n  B. yes\n"
        "  C. maybe\n\n  End with 'The answer is' and the letter.\n\ndatafile: 2 tasks: 2 passed\n"
    )


def test_a_judge_is_called_only_if_one_is_given(cli, model):
    assert "needs a model for the seat 'judge'" in cli("validate", "wiki-search").stdout
    model.script = lambda request: '{"correct": true}'
    judge = "--set=judge.model=j", f"--set=judge.base_url={model.url}"
    assert "6 passed" in cli("validate", "wiki-search", *judge).stdout


def test_a_load_that_raises_is_shown(cli, source):
    name = source("class Qs(rp.Taskset):\n    def load(self):\n        yield 1 / 0")
    with pytest.raises(rp.UsageError, match=r"(?s)loading tasks failed.*ZeroDivisionError"):
        cli("validate", name)


APART = """
class Far(rp.Toolset):
    placement = "process"

    @rp.tool
    def up(self, text: str) -> str:
        return text.upper()

class Q(rp.Task):
    @rp.reward
    def used(self, trace):
        return any(message["content"] == "A" for message in trace.messages)

    def solution(self):
        return [{"tool_calls": [{"function": {"name": "up", "arguments": {"text": "a"}}}]}, "Done."]

class Qs(rp.Taskset[Q]):
    def load(self):
        return [Q(prompt="?")]

    def toolsets(self):
        return [Far()]
"""


@pytest.mark.slow
def test_a_solution_can_call_a_toolset_in_another_process(cli, source):
    assert "1 task: 1 passed" in cli("validate", source(APART)).output


DAEMON = """
import subprocess

class Q(rp.Task):
    @rp.reward
    def zero(self, trace):
        return 0

class Daemons(rp.Toolset):
    def setup(self):
        subprocess.run(["sh", "-c", "setsid sleep 100 >/dev/null 2>&1 & echo $! >pid"])

class Qs(rp.Taskset[Q]):
    def load(self):
        return [Q(prompt="?")]

    def toolsets(self):
        return [Daemons()]
"""


def test_a_daemon_that_a_shared_toolset_started_ends_with_the_command(cli, source):
    cli("validate", source(DAEMON))
    assert not psutil.pid_exists(int(Path("pid").read_text()))
