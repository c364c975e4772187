"""Which node the broker gives a rollout that needs a sandbox, and when."""

import pytest

from rollpool_broker.core.monitor.status import pool_status
from rollpool_protocol.messages import wire
from sim.rig import Rig

OFFER = wire.SandboxOffer(1, 10)


class Nodes(Rig):
    """Two nodes of one worker, one CPU and 10 bytes each."""

    def __init__(self):
        super().__init__()
        self.client()
        for name in "ab":
            self.say(name, wire.WorkerHello(f"node {name}", "host", 1, 1, False, 100, [], []))
        self.play("warm-up")
        for name in "ab":
            self.say(name, wire.JobReady(1, sandboxes=OFFER))
        self.advance(1)
        for name in "ab":
            for assign in self.assigned(name):
                self.finish(name, assign)

    def play(self, group, size=1, key=b"", memory=0, first=0, job=1):
        tasks = []
        for index in range(first, first + size):
            self.tickets += 1
            tasks.append(wire.WireTask(f"{group}{index}", self.tickets, job, b"", group, 0, index))
            tasks[-1].needs = wire.SandboxNeeds(key, memory)
        self.say("client", *tasks)

    def second_job(self, offer=OFFER, **fields):
        self.say("client", wire.WireJob(2, b"", **fields))
        self.play("second", job=2)
        for name in "ab":
            self.say(name, wire.JobReady(2, sandboxes=offer))
        self.advance(1)
        for name, [assign] in self.given().items():
            self.finish(name, assign)
        self.outcomes()

    def given(self):
        return {name: assigns for name in "ab" if (assigns := self.assigned(name))}

    def start(self, name, assigns):
        self.say(name, *(wire.Started(assign.lease) for assign in assigns))


@pytest.fixture
def nodes():
    return Nodes()


def counts(given):
    return {name: len(assigns) for name, assigns in given.items()}


def test_a_node_is_given_more_only_as_its_sandboxes_start(nodes):
    nodes.play("group", 10)
    given = nodes.given()
    assert counts(given) == {"a": 2, "b": 2}
    nodes.start("b", given["b"])
    assert counts(nodes.given()) == {"b": 2}


def test_small_sandboxes_do_not_pass_one_that_waits_for_memory(nodes):
    nodes.play("running", 2, memory=6)
    given = nodes.given()
    nodes.play("large", memory=6)
    nodes.play("small", memory=1)
    assert not nodes.given()
    nodes.finish("a", given["a"][0])
    assert nodes.given()["a"][0].task.id == "large0"


def test_one_rollout_goes_ahead_and_its_siblings_follow_it(nodes):
    nodes.play("group", 3, b"key")
    [(name, [first])] = nodes.given().items()
    nodes.play("other")
    assert sum(counts(nodes.given()).values()) == 1, "other tasks need not wait"
    nodes.advance(10)
    assert not nodes.given()
    nodes.start(name, [first])
    assert nodes.given().keys() == {name}


def test_one_that_is_cancelled_while_it_prepares_leaves_that_to_one_sibling(nodes):
    nodes.play("group", 4, b"key")
    [(name, [first])] = nodes.given().items()
    nodes.say("client", wire.Cancel(first.task.id, first.task.ticket))
    nodes.finish(name, first)
    nodes.advance(5)
    assert sum(counts(nodes.given()).values()) == 1


def test_an_idle_node_takes_over_what_has_waited_as_long_as_preparing_took(nodes):
    nodes.play("group", 3, b"key", memory=10)
    [(name, [first])] = nodes.given().items()
    nodes.advance(10)
    nodes.start(name, [first])
    nodes.advance(9)
    assert not nodes.given()
    nodes.advance(2)
    assert counts(nodes.given()) == {"b" if name == "a" else "a": 1}


def test_what_many_groups_share_is_prepared_on_every_node_at_once(nodes):
    for group in "pqr":
        nodes.play(group, 2, b"image")
    assert counts(nodes.given()) == {"a": 1, "b": 1}


def test_a_task_is_prepared_ahead_where_it_was_before_since_it_may_have_been_evicted(nodes):
    nodes.outcomes()
    nodes.play("ahead", key=b"key", first=wire.PREPARATION)
    [(name, [step])] = nodes.given().items()
    nodes.play("meanwhile", key=b"key", first=wire.PREPARATION)
    assert not nodes.given() and len(nodes.outcomes()) == 1
    for again in "pqr":
        nodes.finish(name, step)
        nodes.play(again, key=b"key", first=wire.PREPARATION)
        [step] = nodes.given()[name]
    nodes.play("group", 2, b"key")
    assert counts(nodes.given()) == {name: 2}


def test_preparations_are_not_rollouts_in_the_status_or_in_the_window(nodes):
    nodes.second_job(window=1)
    for key in "pqrstu":
        nodes.play(key, key=key.encode(), first=wire.PREPARATION, job=2)
    assert counts(nodes.given()) == {"a": 2, "b": 2}
    status = pool_status(nodes.core.ledger, 0, wire.StatusRequest(detailed=True))
    [run] = status.runs
    assert (status.queued, status.in_flight, run.queued, run.in_flight) == (0, 0, 0, 0)
    assert status.oldest == []
    nodes.play("group", 2, job=2)
    assert sum(counts(nodes.given()).values()) == 1


def test_a_job_without_sandboxes_on_the_nodes_has_nothing_prepared(nodes):
    nodes.second_job(offer=None)
    nodes.play("ahead", key=b"key", first=wire.PREPARATION, job=2)
    assert not nodes.given() and len(nodes.outcomes()) == 1


def test_another_jobs_small_sandboxes_do_not_starve_a_large_one(nodes):
    nodes.second_job()
    nodes.play("small", 50, memory=5)
    running = [(name, each) for name, assigns in nodes.given().items() for each in assigns]
    nodes.play("large", memory=10, job=2)
    for _ in range(8):
        nodes.finish(*running.pop(0))
        running += [(name, each) for name, assigns in nodes.given().items() for each in assigns]
        if any(assign.task.id == "large0" for _, assign in running):
            return
    pytest.fail("it never started")


def test_a_sandbox_does_not_wait_for_a_large_node_that_cannot_run_its_job(nodes):
    nodes.say("c", wire.WorkerHello("node c", "host", 1, 1, False, 100, [], [1]))
    nodes.say("c", wire.JobReady(1, sandboxes=wire.SandboxOffer(1, 100)))
    nodes.second_job()
    nodes.say("c", wire.JobFailed(2, "it has no docker"))
    nodes.play("large", memory=50, job=2)
    assert sum(counts(nodes.given()).values()) == 1, "a node is to refuse it by name"
