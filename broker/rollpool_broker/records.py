"""What a journal holds. Fields are positional: only ever append one, with a default."""

import msgspec

from rollpool_protocol.wire import Policy, WireJob, WireTask

# The parts of one owner, in the order they are read back.
HEAD, STANDING, FIRST_CHUNK = 0, 1, 2


class _Record(msgspec.Struct, array_like=True, gc=False):
    pass


class RunRecord(_Record, tag=0):
    name: str
    named: bool
    token: int
    client: str
    bookmarks: dict[str, bytes]
    departed: bool  # Its client has left, or was given up.
    policy: Policy | None = None


class JobRecord(_Record, tag=1):
    run: str
    job: WireJob


class TaskRecord(_Record, tag=2):
    run: str
    owner: str
    task: WireTask
    parked: bool


class StandingRecord(_Record, tag=3):
    """The part of a rollout that changes. One that has never been leased has none."""

    attempts: int
    strikes: int
    losses: int
    cancelled: bool
    done: bool
    lease: int | None
    worker: str | None


class ChunkRecord(_Record, tag=4):
    end: int  # The length of the log, in events, with this chunk.
    chunk: bytes


Record = RunRecord | JobRecord | TaskRecord | StandingRecord | ChunkRecord
