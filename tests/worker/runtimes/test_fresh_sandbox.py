"""`runtime.fresh`, and the options of `run` that save a grader a shell line."""

import pytest

import rollpool as rp
from support.quiz import Question, play
from support.sandboxes import Sleeper, Workshop, in_turn, sh, work

pytestmark = pytest.mark.slow


class GradedApart(Question):
    sleeper: str

    @rp.metric
    async def sees_the_agents_file(self, runtime: rp.Runtime) -> float:
        other = await runtime.fresh()
        await other.run(["sh", "-c", f"echo kept >log; {self.sleeper}"], check=True)
        await other.keep("log")
        return (await other.run(["cat", "planted"])).exit_code == 0

    @rp.metric
    def sees_the_other_graders_file(self, runtime: rp.Runtime) -> float:
        return runtime.fresh().run(["cat", "log"]).exit_code == 0


def test_a_fresh_sandbox_is_untouched_and_goes_with_the_rollout(anywhere, model):
    model.script, sleeper = in_turn(sh("touch planted")), Sleeper()
    task = GradedApart(sleeper=sleeper.daemon)
    trace = play(anywhere.pool, model.agent(**anywhere(cpus=1)), task, Workshop())
    assert trace.metrics == {"sees_the_agents_file": 0, "sees_the_other_graders_file": 0}
    assert trace.artifacts["log"].content == "kept\n"
    assert not sleeper.processes()


def test_a_command_runs_in_the_folder_that_it_is_given(anywhere, model):
    steps = sh("mkdir -p './-a b'"), sh('basename "$PWD"', cwd="-a b"), sh("true", cwd="none")
    _, there, nowhere = work(anywhere.pool, model, *steps, **anywhere())
    assert there["stdout"] == "-a b\n"
    assert nowhere["exit_code"] and "none" in nowhere["stderr"]


class Checked(Question):
    when: str

    async def setup(self, runtime: rp.Runtime):
        await self.fail_if("setup", runtime)

    async def finalize(self, runtime: rp.Runtime):
        await self.fail_if("finalize", runtime)

    async def fail_if(self, when, runtime):
        if when == self.when:
            await runtime.run(["sh", "-c", "echo no $((6 * 7)) >&2; exit 3"], check=True)


def test_a_checked_command_that_fails_is_the_tasks_error_until_the_agent_has_played(pool, model):
    before = play(pool, model.agent(), Checked(when="setup"))
    assert before.error.kind == "task"
    assert "exited with status 3\nno 42" in before.error.message
    after = play(pool, model.agent(), Checked(when="finalize"))
    assert (after.status, after.stop_reason, after.reward) == ("ok", "workspace_broken", 0)
