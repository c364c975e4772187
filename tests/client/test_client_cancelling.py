import random
from collections import Counter

import pytest
from client_tasks import Diary, Endless, hold, hold_second_turn, is_idle

from support.model import calls
from support.processes import wait_until
from support.quiz import Question, Quiz


@pytest.fixture
def diary(tmp_path):
    return Diary(path=str(tmp_path / "diary"))


def test_a_rollout_cancelled_in_turn_two_does_nothing_more(pool, model, diary):
    gate = hold_second_turn(model)
    future = pool.submit(diary, diary.task(0), model.agent(max_turns=10))
    wait_until(lambda: gate.waiting)
    assert future.cancel()
    trace = future.result(60)
    assert (trace.status, trace.reward) == ("cancelled", None)
    assert [message["role"] for message in trace.messages][:2] == ["user", "assistant"]
    wait_until(lambda: model.requests[1].dropped and is_idle(pool.status()))
    assert len(model.requests) == 2
    assert diary.entries("step") == diary.entries("teardown") == ["0"]
    assert not future.cancel()


def test_a_thousand_rollouts_cancelled_as_they_are_submitted_each_end_once(pool, model, diary):
    gate, agent, futures, ends = hold(model), model.agent(), [], []
    for index in range(1000):
        futures.append(pool.submit(diary, diary.task(index), agent))
        futures[-1].add_done_callback(ends.append)
        futures[-1].cancel()
    assert {future.result(60).status for future in futures} == {"cancelled"}
    wait_until(lambda: is_idle(pool.status()) and not gate.waiting)
    assert Counter(ends) == Counter(futures)
    assert not Counter(diary.entries("setup")) - Counter(diary.entries("teardown"))


def test_cancels_at_random_moments_leave_every_slot_free(pool, model, diary):
    rng, agent, futures, live = random.Random(0), model.agent(), [], []

    def script(request):  # The model's own pace picks the moments.
        if live and rng.random() < 0.5:
            live.pop(rng.randrange(len(live))).cancel()
        return calls(("step", {})) if request.turn < 4 else "42"

    model.script = script
    for index in range(2000):
        futures.append(pool.submit(diary, diary.task(index), agent))
        live.append(futures[-1])
        if index >= 50:
            futures[index - 50].result(60)
    statuses = Counter(future.result(60).status for future in futures)
    assert statuses.keys() == {"ok", "cancelled"}
    wait_until(lambda: is_idle(pool.status()))
    teardowns = diary.entries("teardown")
    assert set(diary.entries("setup")) <= set(teardowns)
    assert len(teardowns) == len(set(teardowns))


def test_cancelling_a_group_spares_the_others(pool, model):
    gate = hold(model)
    futures = [pool.submit(Quiz(), Question(), model.agent(), group_id=g) for g in "aabb"]
    wait_until(lambda: gate.waiting == 4)
    pool.cancel(group_id="a")
    wait_until(lambda: gate.waiting == 2)
    gate.open()
    assert [f.result(60).status for f in futures] == ["cancelled", "cancelled", "ok", "ok"]


def test_cancelling_a_group_of_a_run_reaches_the_rollouts_not_yet_begun(pool, model):
    hold(model, lambda request: request.prompt == "question 0" and request.rollout[-1] != "0")
    traces = pool.run(Quiz(size=2), model.agent(), rollouts=4, concurrency=2)
    pool.cancel(group_id=next(traces).group_id)
    rest = Counter((trace.task_index, trace.status) for trace in traces)
    assert rest == {(0, "cancelled"): 3, (1, "ok"): 4}


def test_cancelling_everything_ends_an_endless_run_and_keeps_the_pool(pool, model):
    gate = hold(model, lambda request: request.prompt != "0")
    single = pool.submit(Quiz(), Question(), model.agent())
    traces = pool.run(Endless(), model.agent(), concurrency=4)
    assert next(traces).status == "ok"
    wait_until(lambda: gate.waiting == 4)
    pool.cancel()
    assert [trace.status for trace in (*traces, single.result(60))] == ["cancelled"] * 4
    gate.open()
    assert [trace.status for trace in pool.run(Quiz(size=1), model.agent())] == ["ok"]


def test_leaving_the_loop_closes_the_requests_and_tears_down_once(pool, model, diary):
    gate = hold(model, lambda request: request.prompt != "0")
    for _ in pool.run(diary, model.agent()):
        wait_until(lambda: gate.waiting == 3)
        break
    wait_until(lambda: not gate.waiting and is_idle(pool.status()))
    assert diary.entries("teardown") == ["0", "1", "2", "3"]
