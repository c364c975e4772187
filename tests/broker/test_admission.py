"""The scheduler, through the broker's core: what starts, where, and what is held."""

from collections import Counter

import pytest

from rollpool_broker.core.admission.scheduler import LONGEST_HOLD_S
from rollpool_broker.core.monitor import queries
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import Outcome, encode_chunk
from rollpool_protocol.messages.history import Digest
from rollpool_protocol.messages.status import ServerStatus
from sim.rig import Rig


class Fleet(Rig):
    """One worker, and one job on servers whose ranks hold `caches` tokens."""

    def __init__(self, engine="vllm", capacity=1000, **caches):
        super().__init__()
        self.engine, self.caches, self.capacity = engine, caches, capacity
        self.job = wire.WireJob(1, b"", servers=[*caches], adaptive=True)
        self.client(jobs=[self.job])
        self.worker("worker", capacity)

    def queue(self, *groups, size=1, **fields):
        tasks = []
        for group in groups:
            for index in range(size):
                self.tickets += 1
                id = f"{group}.{index}"
                tasks.append(
                    wire.WireTask(id, self.tickets, 1, b"", str(group), 0, index, **fields)
                )
        self.say("client", *tasks)

    def started(self):
        self.load("worker")
        self.advance(0.5)
        for survey in self.take("worker", wire.Survey):
            self.say(
                "worker", wire.ServerFacts(survey.url, True, self.engine, self.caches[survey.url])
            )
        return self.assigned("worker")

    def report(self, assign, tokens, opening=0, calling=True, asks=False, seat=0):
        place = assign.server, assign.rank
        context = wire.Context(assign.lease, seat, *place, tokens, opening, 0, 0, calling, asks)
        self.say("worker", wire.Contexts([context]))

    def resumed(self):
        return {resume.lease: resume.server for resume in self.take("worker", wire.Resume)}


def overfull(**caches):
    """Three episodes on server `a`, of which the last asks to call and is held."""
    fleet = Fleet(a=[10_000], **caches)
    fleet.queue("g", size=3)
    large, medium, small = fleet.started()
    fleet.report(large, 7000)
    fleet.report(medium, 4000)
    return fleet, large, small


def test_nothing_starts_until_the_servers_have_been_asked_or_one_try_has_passed():
    fleet = Fleet(a=[10_000])
    fleet.queue(1)
    fleet.load("worker")
    fleet.advance(1)
    assert fleet.take("worker", wire.Survey) and not fleet.assigned("worker")
    fleet.advance(3)
    assert len(fleet.assigned("worker")) == 1


def test_episodes_start_while_they_fit_with_room_to_grow():
    fleet = Fleet(a=[10_000], b=[20_000])
    fleet.queue(*range(30))
    first = fleet.started()
    assert Counter(assign.server for assign in first) == {"a": 4, "b": 9}
    fleet.finish("worker", first[0])
    assert [assign.server for assign in fleet.assigned("worker")] == [first[0].server]


@pytest.mark.parametrize(("groups", "size", "more"), [(["g"], 3, 1), ("abc", 1, 0)])
def test_a_prompt_that_a_group_shares_counts_once(groups, size, more):
    fleet = Fleet(a=[20_000])
    fleet.queue(*groups, size=size)
    for assign in fleet.started():
        fleet.report(assign, 6000, opening=6000)
    fleet.queue("next")
    assert len(fleet.started()) == more


def test_a_group_stays_on_one_rank_while_it_fits_and_is_then_split():
    fleet = Fleet(a=[10_000, 10_000])
    fleet.queue("g", size=6)
    assert [assign.rank for assign in fleet.started()] == [0, 0, 0, 0, 1, 1]


def test_an_episode_in_a_tool_call_keeps_its_room_but_not_for_ever():
    fleet = Fleet(a=[10_000])
    fleet.queue(1, 2)
    resting, calling = fleet.started()
    fleet.report(resting, 6000, calling=False)
    fleet.report(calling, 1000)
    fleet.queue(3)
    assert not fleet.started()
    fleet.advance(60)
    assert len(fleet.started()) == 1


def test_an_idle_server_takes_an_episode_however_full_its_cache_is():
    fleet = Fleet(a=[10_000])
    fleet.queue(1)
    fleet.report(fleet.started()[0], 50_000, calling=False)
    fleet.queue(2, 3)
    assert len(fleet.started()) == 1


def test_a_small_episode_is_held_and_goes_on_before_any_new_one():
    fleet, large, small = overfull()
    fleet.report(small, 1000, asks=True)
    fleet.report(large, 7100, asks=True)
    assert fleet.resumed() == {large.lease: "a"}
    fleet.queue("new")
    fleet.finish("worker", large)
    assert fleet.resumed() == {small.lease: "a"}
    assert not fleet.started() and not fleet.take("worker", wire.Revoke)


def test_a_held_episode_resumes_wherever_there_is_room():
    fleet, _, small = overfull(b=[10_000])
    fleet.report(small, 1000, asks=True)
    assert fleet.resumed() == {small.lease: "b"}


def test_a_hold_is_bounded():
    fleet, _, small = overfull()
    fleet.report(small, 1000, asks=True)
    fleet.advance(LONGEST_HOLD_S - 1)
    assert not fleet.resumed()
    fleet.advance(2)
    assert fleet.resumed() == {small.lease: "a"}


def test_a_judge_is_counted_and_never_held():
    fleet, large, _ = overfull()
    fleet.report(large, 500, seat=1)
    fleet.say("worker", wire.ServerReport([ServerStatus("a", True, 3, 0, None, 0.0)]))
    fleet.say("client", wire.StatusRequest())
    (server,) = fleet.take("client", wire.StatusReply)[0].status.servers
    assert (server.used_tokens, server.cache_tokens, server.waiting) == (11_500, 10_000, 0)


def test_episodes_leave_a_server_that_has_died():
    fleet = Fleet(a=[10_000], b=[10_000])
    fleet.queue(1)
    (assign,) = fleet.started()
    fleet.say("worker", wire.ServerReport([ServerStatus("a", False, 0, 0, None, 0.0)]))
    fleet.report(assign, 1000, asks=True)
    assert (assign.server, fleet.resumed()) == ("a", {assign.lease: "b"})


def test_a_restarted_broker_counts_again_from_the_workers_reports():
    fleet = Fleet(a=[10_000, 10_000])
    fleet.queue(*range(10))
    running = fleet.started()
    fleet.restart()
    fleet.worker("worker", 1000, leases=[assign.lease for assign in running], jobs=[1])
    fleet.say("worker", wire.JobReady(1))
    for assign in running:
        fleet.report(assign, 2000)
    assert not fleet.started() and not fleet.started()
    for assign in running:
        fleet.finish("worker", assign)
    assert len(fleet.started()) == 2


@pytest.mark.parametrize(("engine", "priorities"), [("vllm", [1, 2]), ("sglang", [-1, -2])])
def test_the_batch_that_is_due_goes_first_here_and_on_the_server(engine, priorities):
    fleet = Fleet(engine, a=[100_000])
    fleet.queue("later", due=2, expected_tokens=9000)
    fleet.queue("sooner", due=1, expected_tokens=10)
    started = fleet.started()
    assert [assign.task.group_id for assign in started] == ["sooner", "later"]
    assert [assign.priority for assign in started] == priorities


def test_the_longest_start_first_by_their_task_and_then_by_their_siblings():
    fleet, order = Fleet(capacity=1, a=[100_000]), []
    for group, tokens in ("short", 100), ("long", 900), ("medium", 500):
        fleet.queue(group, size=2, due=1, expected_tokens=tokens)
    while started := fleet.started():
        order.append(started[0].task.group_id)
        fleet.advance(1)
        chunk, digest = encode_chunk([Outcome("ok", "completed")]), Digest("ok", tokens=1)
        done = wire.Progress(started[0].lease, 0, 1, chunk, wire.Phase.FINISHED, digest=digest)
        fleet.say("worker", done)
    assert order == ["long", "medium", "long", "medium", "short", "short"]


def test_a_standstill_is_named_before_what_the_last_rollouts_showed():
    fleet = Fleet(a=[100_000])
    fleet.queue(*range(4))
    first, *rest = fleet.started()
    fleet.advance(1)
    fleet.finish("worker", first)
    for assign in rest:
        fleet.report(assign, 100)

    def limit_after(seconds):
        fleet.advance(seconds)
        return queries.bottleneck(fleet.core.ledger)

    assert limit_after(9).limit == "client"  # It has not read the one trace.
    found = limit_after(2)
    assert found.limit == "model_stalled" and "server a is the limit" in found.sentence
    slow = ServerStatus("a", True, 3, 0, None, latency_s=4.0)
    fleet.say("worker", wire.ServerReport([slow]))
    assert limit_after(1).limit == "client"
    assert limit_after(10).limit == "model_stalled"
    fleet.crash("worker", own_fault=False)
    assert limit_after(1).limit == "no_workers"
    assert "with 3 queued" in limit_after(600).sentence


def test_an_episode_whose_worker_is_lost_keeps_its_room():
    fleet = Fleet(a=[10_000])
    fleet.queue("g", size=10)
    first, *others = fleet.started()
    fleet.report(first, 8000)
    fleet.worker("heir", 1000)
    fleet.load("heir")
    fleet.crash("worker", own_fault=False)
    fleet.advance(1)
    assert [assign.attempt for assign in fleet.assigned("heir")] == [2] * (1 + len(others))
    [cache] = fleet.core.ledger.scheduler.servers["a"].caches
    assert cache.tokens == 8000
