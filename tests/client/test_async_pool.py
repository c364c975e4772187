import asyncio

import pytest
from client_tasks import Diary, EndlessAsync, hold, hold_second_turn, is_idle

import rollpool as rp
from support.processes import wait_until
from support.quiz import Question, Quiz


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


async def test_runs_and_submissions_share_a_pool(model):
    async def rewards(taskset):
        return [trace.reward async for trace in pool.run(taskset, agent, tasks=5, rollouts=2)]

    agent = model.agent()
    async with rp.AsyncPool(workers=2) as pool:
        assert len((await pool.status())["workers"]) == 2
        twins = [pool.submit(Quiz(), Question(), agent, id="one") for _ in range(2)]
        *runs, first, second = await asyncio.gather(
            rewards(Quiz(size=9)), rewards(EndlessAsync()), *twins
        )
        assert runs == [[1.0] * 10] * 2
        assert first is second is await twins[0]
        assert len(model.requests) == 21


async def test_every_way_of_cancelling_ends_the_rollout(model, tmp_path):
    diary, agent = Diary(path=str(tmp_path / "diary"), size=1), model.agent()
    gate = hold_second_turn(model)

    async def consume():
        async for _ in pool.run(diary, agent):
            pass

    async with rp.AsyncPool(workers=1) as pool:
        direct, awaited, named = (pool.submit(diary, diary.task(n), agent) for n in (1, 2, 3))
        waiters = [asyncio.ensure_future(awaited), asyncio.create_task(consume())]
        await until(lambda: gate.waiting == 4)
        assert direct.cancel()
        pool.cancel(id=named.id)
        for waiter in waiters:
            waiter.cancel()
        await asyncio.wait(waiters)
        assert [(await one).status for one in (direct, awaited, named)] == ["cancelled"] * 3
        assert not direct.cancel()
        await until(lambda: not gate.waiting and len(diary.entries("teardown")) == 4)
    assert diary.entries("teardown") == ["0", "1", "2", "3"]


async def test_leaving_the_loop_cancels_the_rest(model):
    gate = hold(model, lambda request: request.prompt != "0")
    taskset = EndlessAsync()
    async with rp.AsyncPool(workers=1) as pool:
        async for _ in pool.run(taskset, model.agent(), concurrency=4):
            await until(lambda: gate.waiting == 3)
            break
        await until(lambda: not gate.waiting and taskset._closed)
        async with asyncio.timeout(30):
            while not is_idle(await pool.status()):
                pass


async def test_a_pool_works_only_while_it_is_entered(model):
    hold(model)
    pool, agent = rp.AsyncPool(workers=1), model.agent()
    with pytest.raises(rp.UsageError, match="async with"):
        pool.submit(Quiz(), Question(), agent)
    async with pool:
        unfinished = pool.submit(Quiz(), Question(), agent)
    for late in (unfinished, pool.status(), anext(pool.run(Quiz(), agent))):
        with pytest.raises(rp.PoolError, match="closed"):
            await late
    with pytest.raises(rp.PoolError, match="closed"):
        pool.submit(Quiz(), Question(), agent)
    with pytest.raises(rp.UsageError, match="only once"):
        await pool.__aenter__()
