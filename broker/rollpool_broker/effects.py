"""What goes into the core, and what it asks its shell to do.

The shell must commit every `Write` and `Erase` before it sends anything that follows them.
"""

import msgspec

from rollpool_broker.records import Record
from rollpool_protocol.wire import Message


class Received(msgspec.Struct, gc=False):
    peer: str
    messages: list[Message]


class Disconnected(msgspec.Struct, gc=False):
    peer: str


class Tick(msgspec.Struct, gc=False):
    pass


Stimulus = Received | Disconnected | Tick


class Send(msgspec.Struct, gc=False):
    peer: str
    message: Message
    urgent: bool = False


class Refuse(msgspec.Struct, gc=False):
    peer: str
    reason: str


class Write(msgspec.Struct, gc=False):
    owner: int  # The serial number of a run, job or rollout.
    part: int
    record: Record


class Erase(msgspec.Struct, gc=False):
    owner: int


class Warn(msgspec.Struct, gc=False):
    text: str
    worker: str = ""


Effect = Send | Refuse | Write | Erase | Warn
