import random

import pytest

from rollpool.runs.statistics import Rewards
from rollpool_broker.core.monitor.bottleneck import diagnose
from rollpool_protocol.messages.history import PARTS, Span


def span(at=0.0, held_s=0.0, busy=0.0, **parts):
    seconds = [parts.get(part, 0.0) for part in PARTS]
    return Span("w", at, at + seconds[0], at + sum(seconds), *seconds, held_s, busy)


@pytest.mark.parametrize("part", PARTS)
def test_the_largest_part_is_named(part):
    found = diagnose([span(**dict.fromkeys(PARTS, 1) | {part: 15})] * 3)
    assert (found.limit, found.shares[part], found.mean_s) == (part, 0.75, 20)
    assert "75%" in found.sentence and sum(found.shares.values()) == pytest.approx(1)


def test_waits_that_are_not_the_models_are_not_blamed_on_it():
    assert diagnose([span(model=10, busy=0.9)]).limit == "worker_cpu"
    assert diagnose([span(model=10, held_s=8)]).limit == "held"
    assert diagnose([span(model=10)], unread_s=100).limit == "client"


def test_the_start_of_a_run_is_not_a_lack_of_room():
    assert diagnose([span(queue=5, model=1)] * 8, whole=True).limit == "model"
    assert "with 100% of" in diagnose([span(queue=5, model=1)] * 8, whole=True).sentence
    in_turn = [span(queue=5 + turn, model=1) for turn in range(8)]
    assert diagnose(in_turn, whole=True).limit == "queue"


def test_a_client_is_judged_by_the_room_it_leaves_empty():
    ten_at_once = [span(at, model=10) for at in range(200)]
    assert diagnose(ten_at_once, concurrency=10).limit == "model"
    assert diagnose(ten_at_once, concurrency=100).limit == "client"
    assert diagnose([span(at, model=0.1) for at in range(20)]).limit == "client"


@pytest.mark.parametrize("at", [-1000, 199])
def test_a_straggler_is_not_the_clients_fault(at):
    spans = [span(start, model=10) for start in range(200)] + [span(at, model=1100)]
    assert diagnose(spans, concurrency=11).limit == "model"


def test_nothing_to_go_by():
    assert diagnose([]) is None and diagnose([span()]) is None


def rewards_of(*groups, per_task=None):
    rewards = Rewards(per_task)
    for task, group in enumerate(groups):
        for reward in group:
            rewards.add(task, reward)
    return rewards


@pytest.mark.parametrize("scores", [(0, 1), (1e6, 1e6 + 0.25, 1e6 + 1)])
def test_whole_tasks_are_forgotten_and_change_no_estimate(scores):
    draw = random.Random(0)
    groups = [draw.choices(scores, k=size) for size in [4] * 200 + [1, 3] + [4] * 50]
    kept, summed = rewards_of(*groups), rewards_of(*groups, per_task=4)
    assert summed.interval() == pytest.approx(kept.interval(), abs=1e-8)
    assert summed.pass_at_k() == pytest.approx(kept.pass_at_k())
    assert list(summed._tasks) == [200, 201]


def test_intervals_agree_with_the_textbook():
    wilson = rewards_of(*[[1]] * 8, *[[0]] * 2).interval()
    assert wilson == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert rewards_of(*[[1]] * 10).interval() == pytest.approx((0.7225, 1), abs=1e-4)
    student = rewards_of(*([n] for n in range(1, 11))).interval()
    assert student == pytest.approx((3.334, 7.666), abs=1e-3)
    assert rewards_of([0, 1]).interval() is rewards_of([1e308], [-1e308]).interval() is None


def test_rollouts_that_only_repeat_their_task_do_not_narrow_the_interval():
    once, often = ([[n % 2] * size for n in range(10)] for size in (1, 50))
    assert rewards_of(*often).interval() == pytest.approx(rewards_of(*once).interval())


def test_pass_at_k_counts_a_task_with_too_few_rewards_by_those_it_has():
    estimates = rewards_of([1, 0, 0], [0, 0.5, 0], [2]).pass_at_k()
    assert estimates == pytest.approx({1: 4 / 9, 2: 5 / 9, 3: 2 / 3})
    one_solved = rewards_of([1] * 4, *[[0, 0, 0, None]] * 9)
    assert one_solved.pass_at_k() == pytest.approx({1: 0.1, 2: 0.1, 4: 0.1})
    assert one_solved.incomplete_tasks == 9
    assert rewards_of().pass_at_k() == {}
