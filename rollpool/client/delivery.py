"""Turning what the broker delivers into a trace."""

from rollpool_episode.trace import Labels, Trace
from rollpool_protocol import wire
from rollpool_protocol.events import Outcome, decode_chunk


def make_trace(task: wire.WireTask, labels: Labels, delivered: wire.WireTrace) -> Trace:
    outcome = decode_chunk(delivered.log[-1])[-1]
    assert isinstance(outcome, Outcome)
    return Trace(task, labels, delivered.attempts, outcome, delivered.log)
