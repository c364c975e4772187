import concurrent.futures
import queue

import pytest
from client_tasks import hold, is_idle

import rollpool as rp
from support.model import refusal
from support.processes import wait_until
from support.quiz import Question, Quiz


def test_futures_work_with_the_standard_library(pool, model):
    gate = hold(model)
    futures = [pool.submit(Quiz(), Question(), model.agent(), group_id="g") for _ in range(3)]
    with pytest.raises(TimeoutError):
        futures[0].result(0.01)
    gate.open()
    traces = [future.result() for future in concurrent.futures.as_completed(futures, 60)]
    assert {trace.id for trace in traces} == {future.id for future in futures}
    assert [(trace.group_id, trace.reward) for trace in traces] == [("g", 1.0)] * 3


def test_a_failed_rollout_is_a_trace(pool, model):
    model.script = lambda request: refusal(400, "not today")
    trace = pool.submit(Quiz(), Question(), model.agent()).result(60)
    assert (trace.status, trace.reward, trace.error.kind) == ("error", None, "model")


def test_an_id_submitted_again_runs_once_until_its_trace_is_read(pool, model):
    def submit():
        return pool.submit(Quiz(), Question(), model.agent(), id="twice")

    gate = hold(model)
    first, while_running = submit(), submit()
    gate.open()
    concurrent.futures.wait([first], 60)
    assert submit().result(60) is while_running.result(60) is first.result(60)
    assert len(model.requests) == 1
    assert submit().result(60).status == "ok"
    assert len(model.requests) == 2
    wait_until(lambda: is_idle(pool.status()))


def test_an_id_in_use_is_refused_for_another_task_or_agent(pool, model):
    gate = hold(model)
    first = pool.submit(Quiz(), Question(), model.agent(), id="taken")
    for task, agent in [
        (Question(prompt="another"), model.agent()),
        (Question(), model.agent(model="another")),
    ]:
        with pytest.raises(rp.UsageError, match="'taken' is in use"):
            pool.submit(Quiz(), task, agent, id="taken").result(60)
    gate.open()
    assert first.result(60).reward == 1.0


@pytest.mark.parametrize("id", ["", "a\nb", "x" * 300, 7], ids=["empty", "break", "long", "int"])
def test_a_malformed_id_is_refused(pool, model, id):
    with pytest.raises(rp.UsageError, match="printable characters"):
        pool.submit(Quiz(), Question(), model.agent(), id=id)


def test_an_id_need_not_be_ascii(pool, model):
    assert pool.submit(Quiz(), Question(), model.agent(), id="題 1").result(60).status == "ok"


@pytest.mark.parametrize("wait", ["status", "close", "run", "result"])
def test_a_callback_that_would_wait_for_the_pool_is_refused_rather_than_hung(pool, model, wait):
    waits = {
        "status": pool.status,
        "close": pool.close,
        "run": lambda: list(pool.run(Quiz(), model.agent())),
        "result": lambda: pool.submit(Quiz(), Question(), model.agent()).result(),
    }
    gate, raised = hold(model), queue.SimpleQueue()

    def callback(future):
        assert future.result().status == "ok"
        try:
            waits[wait]()
        except rp.UsageError as error:
            raised.put(error)

    pool.submit(Quiz(), Question(), model.agent()).add_done_callback(callback)
    gate.open()
    assert "callback" in str(raised.get(timeout=30))
    wait_until(lambda: is_idle(pool.status()))
