"""Mistakes that would otherwise pass in silence, or be blamed on something else."""

import json

import pytest

import rollpool as rp
from support.model import refusal
from support.processes import rollpool
from support.quiz import Question, Quiz, play


class Scored(Quiz):
    @rp.reward
    def fair(self, trace: rp.Trace) -> float:
        return 1


class Handy(Question):
    @rp.tool
    def add(self, a: int, b: int) -> int:
        return a + b


@pytest.mark.parametrize(
    ("taskset", "task", "words"),
    [
        (Scored(), Question(), r"Scored.fair .* @rp.reward goes on a method of an rp.Task\."),
        (Quiz(), Handy(), r"Handy.add .* @rp.tool goes on a method of an rp.Toolset\."),
    ],
)
def test_a_decorator_on_the_wrong_class_is_refused(pool, model, taskset, task, words):
    with pytest.raises(rp.UsageError, match=words):
        play(pool, model.agent(), task, taskset)


def test_a_toolset_whose_methods_lack_the_decorator_is_refused(pool, model):
    class Calculator(rp.Toolset):
        def add(self, a: int, b: int) -> int:
            return a + b

    class Sums(Quiz):
        def toolsets(self):
            return [Calculator()]

    with pytest.raises(rp.PoolError, match=r"Calculator has no tools\. Put @rp\.tool"):
        list(pool.run(Sums(), model.agent()))


def test_a_wrong_url_is_not_taken_for_a_slow_model(model, tmp_path):
    model.script = lambda request: refusal(404, "Not Found")
    flags = ["--model", "m", "--base-url", model.url.removesuffix("/v1"), "--out", tmp_path]
    done = rollpool("run", "arithmetic", "-n", 2, "--workers", 1, *flags)
    assert "usually ends in /v1" in done.stderr
    assert "--concurrency" not in done.stdout
    assert json.loads((tmp_path / "summary.json").read_text())["bottleneck"] is None


def test_a_reward_that_forgets_to_await_is_told_so(pool, model):
    class Hasty(Question):
        @rp.reward
        async def passes(self, runtime: rp.Runtime):
            return runtime.run(["true"])

    assert "Put 'await' before" in play(pool, model.agent(), Hasty()).error.message


def test_a_task_with_no_reward_draws_a_warning(model, tmp_path):
    (tmp_path / "bare.py").write_text(
        "import rollpool as rp\n"
        "class Bare(rp.Taskset):\n"
        "    def load(self):\n"
        "        return [rp.Task(prompt='Hello.')]\n"
    )
    flags = ["--model", "m", "--base-url", model.url, "--workers", 1]
    done = rollpool("run", "bare.py", *flags, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("Task has no @rp.reward method")) == (0, 1)
