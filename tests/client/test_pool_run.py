import asyncio
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from client_tasks import Endless, EndlessAsync, Given, Loose, hold, is_idle

import rollpool as rp
from support.processes import wait_until
from support.quiz import Question, Quiz


def test_each_task_is_played_as_a_group(pool, model):
    traces = list(pool.run(Quiz(size=9), model.agent(), tasks=5, rollouts=3, concurrency=2))
    places = sorted((trace.task_index, trace.rollout_index) for trace in traces)
    assert places == list(itertools.product(range(5), range(3)))
    assert len({trace.id for trace in traces}) == len(model.requests) == 15
    assert list(Counter((t.group_id, t.task_index) for t in traces).values()) == [3] * 5
    for trace in traces:
        assert (trace.status, trace.reward, trace.taskset) == ("ok", 1.0, "Quiz")
        assert trace.task["prompt"] == f"question {trace.task_index}"


class Thrifty(Question):
    @rp.stop
    async def budget_spent(self) -> bool:
        return True


@pytest.mark.parametrize("token_budget", [None, 1_000_000])
def test_a_stop_condition_is_not_taken_for_the_runs_budget(pool, model, token_budget):
    class Thrift(Quiz):
        def load(self):
            return [Thrifty()] * 9

    traces = pool.run(Thrift(), model.agent(), concurrency=3, token_budget=token_budget)
    assert [(trace.stop_reason, trace.reward) for trace in traces] == [("budget_spent", 1)] * 9


def test_a_run_of_no_tasks_ends(pool, model):
    assert list(pool.run(Quiz(size=0), model.agent())) == []
    assert list(pool.run(Endless(), model.agent(), tasks=0)) == []


def test_traces_come_as_they_finish(pool, model):
    gate = hold(model, lambda request: request.prompt == "question 0")
    traces = pool.run(Quiz(size=3), model.agent())
    assert {next(traces).task_index, next(traces).task_index} == {1, 2}
    gate.open()
    assert [trace.task_index for trace in traces] == [0]


def test_concurrency_is_reached_and_never_passed(pool, model):
    gate = hold(model)
    with ThreadPoolExecutor() as threads:
        done = threads.submit(list, pool.run(Quiz(size=20), model.agent(), concurrency=7))
        wait_until(lambda: gate.waiting >= 7)
        status = pool.status()
        gate.open()
        assert (status["queued"], status["in_flight"]) == (0, 7)
        assert [worker["in_flight"] for worker in status["workers"]] == [7]
        assert len(done.result(60)) == 20


@pytest.mark.parametrize("kind", [Endless, EndlessAsync])
def test_a_slow_consumer_holds_back_an_endless_taskset(pool, model, kind):
    taskset = kind()
    traces = pool.run(taskset, model.agent(), concurrency=4)
    for _ in range(10):
        next(traces)
    wait_until(lambda: len(model.requests) >= 9 + 4 and pool.status()["runs"][0]["unread"] >= 4)
    assert len(model.requests) == 9 + 4
    assert taskset._drawn <= 9 + 2 * 4
    traces.close()
    wait_until(lambda: taskset._closed and is_idle(pool.status()))


def test_load_may_be_a_coroutine(pool, model):
    class Fetched(rp.Taskset[Question]):
        async def load(self):
            await asyncio.sleep(0)
            return [Question()]

    assert [trace.reward for trace in pool.run(Fetched(), model.agent())] == [1.0]


@pytest.mark.parametrize(
    ("item", "raised", "words"),
    [
        (KeyError("no such row"), KeyError, "no such row"),
        (SystemExit(3), RuntimeError, "load.. raised SystemExit"),
        ({"prompt": "a dict"}, rp.UsageError, "must be an rp.Task, not dict"),
    ],
)
def test_a_failing_load_is_raised_after_the_tasks_before_it(pool, model, item, raised, words):
    traces = pool.run(Given.of(Question(), Question(), item), model.agent())
    assert [next(traces).status, next(traces).status] == ["ok", "ok"]
    with pytest.raises(raised, match=words):
        next(traces)


def test_a_load_that_returns_nothing_is_named(pool, model):
    class Forgetful(rp.Taskset[Question]):
        def load(self):
            pass

    with pytest.raises(rp.UsageError, match="Forgetful must return or yield tasks"):
        list(pool.run(Forgetful(), model.agent()))


def nested(levels):
    return [nested(levels - 1)] if levels else []


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("x" * 5000, "'task_bytes'"),
        (object(), "cannot travel as JSON"),
        ("\ud83d", "cannot travel as JSON"),
        (nested(120), "'nesting'"),
        (nested(400), "Loose"),
    ],
    ids=["large", "not JSON", "half a surrogate pair", "deep", "very deep"],
)
def test_a_task_that_cannot_travel_fails_alone(pool, model, extra, words):
    agent, bad = model.agent(limits={"task_bytes": 4000}), Loose(extra=extra)
    traces = sorted(pool.run(Given.of(Loose(), bad, Loose()), agent), key=lambda t: t.task_index)
    assert [trace.reward for trace in traces] == [1.0, None, 1.0]
    assert traces[1].error.kind == "task"
    assert words in traces[1].error.message
    with pytest.raises(rp.UsageError, match=words):
        pool.submit(Quiz(), bad, agent)


@pytest.mark.parametrize(
    "wrong",
    [
        {"rollouts": 0},
        {"concurrency": 1.5},
        {"tasks": -1},
        {"priority": float("nan")},
        {"requests_per_minute": 0},
        {"token_budget": "many"},
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused_at_the_call(pool, model, wrong):
    with pytest.raises(rp.UsageError, match=next(iter(wrong))):
        pool.run(Quiz(), model.agent(), **wrong)


def test_a_class_in_place_of_a_taskset_is_refused(pool, model):
    with pytest.raises(rp.UsageError, match="an instance"):
        pool.run(Quiz, model.agent())
    pool.submit(Quiz(), Question(), model.agent()).result(60)
    with pytest.raises(rp.UsageError, match=r"must be an rp\.Agent"):
        pool.submit(Quiz(), Question(), "m")


def test_threads_share_a_pool(pool, model):
    model.script = lambda request: request.prompt

    def work(name):
        futures = [
            pool.submit(Quiz(), Question(prompt=f"{name}/{n}"), model.agent()) for n in range(30)
        ]
        assert len(list(pool.run(Quiz(size=30), model.agent(), concurrency=4))) == 30
        assert pool.status()["workers"]
        return [future.result(60).last_reply for future in futures]

    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(work, range(6)))
    assert replies == [[f"{name}/{n}" for n in range(30)] for name in range(6)]
