"""A trainer that updates the weights around the real `PolicyState`, and calls that watch them."""

from dataclasses import dataclass


@dataclass
class Weights:
    """What a run's model server really has."""

    version: int | None = 0  # None while it is a mix of two.
    writes: int = 0

    def write(self, version):
        self.version, self.writes = version, self.writes + 1


def train(world, policy, weights):
    """Yields after each step whether an update is under way."""
    random, happens = world.random, world.happens
    while True:
        yield False
        if not happens("updates", 0.1):
            continue
        policy.hold(wait=random.random() < 0.6)
        while policy.in_force < policy.serial and not happens("updates not waited for", 0.02):
            if happens("waits cut short", 0.05):
                policy.stop_waiting()
            yield True
        if policy.in_force < policy.serial:
            policy.abandon(begun=False)
            continue
        version = world.new_id()
        world.note(f"the weights change to {version}")
        for stage in (None, version):
            weights.write(stage)
            while random.random() < 0.5:
                yield True
            if happens("updates that raise", 0.1):
                policy.abandon(begun=True)
                break
        else:
            policy.commit(version)


def call_model(gate, weights):
    """Yields to wait. Returns whether its reply would be labelled rightly, wrongly, or not."""
    while gate.policy.held:
        yield
    label, truth, writes = gate.version, weights.version, weights.writes
    era = gate.enter()
    try:
        yield
    finally:
        changes = gate.leave(era)
    if label is None:
        return b"unlabelled"
    if label != truth or (not changes and writes != weights.writes):
        return b"mislabelled"
    return b"overlapped" if changes else b"labelled"
