"""For a test that kills a worker, and then counts on what the broker had heard from it."""

import rollpool as rp


class Nothing(rp.Task):
    prompt: str = "unused"

    async def play(self, episode):
        pass


def catch_up(pool):
    """Returns once the broker holds all that the pool's one worker has recorded so far.

    A worker's messages arrive in order, so the trace of an empty rollout comes behind them.
    """
    agent = rp.Agent(model="unused", base_url="http://127.0.0.1:1/v1")  # It is never called.
    trace = pool.submit(rp.Taskset(), Nothing(), agent).result(240)
    assert trace.status == "ok", trace.error
