"""Which node the broker gives a rollout that needs a sandbox, and when."""

import pytest

from rollpool_protocol.messages import wire
from sim.rig import Rig


class Nodes(Rig):
    """Two nodes of one worker, one CPU and 10 bytes each."""

    def __init__(self):
        super().__init__()
        self.client()
        for name in "ab":
            self.say(name, wire.WorkerHello(f"node {name}", "host", 1, 1, False, 100, [], []))
        self.play("warm-up")
        for name in "ab":
            self.say(name, wire.JobReady(1, sandboxes=wire.SandboxOffer(1, 10)))
        self.advance(1)
        for name in "ab":
            for assign in self.assigned(name):
                self.finish(name, assign)

    def play(self, group, size=1, key=b"", memory=0, first=0):
        tasks = []
        for index in range(first, first + size):
            self.tickets += 1
            tasks.append(wire.WireTask(f"{group}{index}", self.tickets, 1, b"", group, 0, index))
            tasks[-1].needs = wire.SandboxNeeds(key, memory)
        self.say("client", *tasks)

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


def test_a_task_that_a_node_has_is_not_prepared_ahead_again(nodes):
    nodes.outcomes()
    nodes.play("ahead", key=b"key", first=wire.PREPARATION)
    [(name, [step])] = nodes.given().items()
    nodes.finish(name, step)
    nodes.play("again", key=b"key", first=wire.PREPARATION)
    assert not nodes.given() and len(nodes.outcomes()) == 2
    nodes.play("group", 2, b"key")
    assert counts(nodes.given()) == {name: 2}
