"""The client's side of the protocol, as a state machine with no I/O."""

import enum
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec

from rollpool.client.policy import PolicyState
from rollpool_protocol.errors import PoolError, UsageError
from rollpool_protocol.link.endpoints import Dialer
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import Failure, Outcome, decode_chunk, encode_chunk
from rollpool_protocol.text import encodable

# The most unfinished work that a client may have at the broker. The rest waits in the client.
WINDOW_TASKS, WINDOW_BYTES = 1 << 17, 128 << 20
# Bookmarks with this prefix name rollouts that a broker forgot, and that no consumer has read.
_FORGOTTEN = "!"


class Stage(enum.Enum):
    """Where an entry stands. The usual way is WAITING, SENT, DONE and RELEASED."""

    WAITING = enum.auto()  # It is queued in the client, for a connection or room in the window.
    SENT = enum.auto()  # The broker has it, and is sent it again after every reconnection.
    DONE = (
        enum.auto()
    )  # `on_done` has been called. The broker keeps the trace until it is released.
    PARKED = (
        enum.auto()
    )  # Nobody waits for it. A named run keeps it until its id is submitted again.
    RELEASED = enum.auto()  # The core has forgotten it, and its id is free.


class Entry(msgspec.Struct, eq=False):
    """One submission of a rollout or a group step."""

    task: wire.WireTask  # What the broker is sent. Its ticket tells two uses of one id apart.
    on_done: Callable[["Entry", wire.WireTrace | Exception], None]  # Called at most once.
    bookmark: tuple[str, bytes] | None = None  # A bookmark to set once the task has been sent.
    stage: Stage = Stage.WAITING  # Only the core changes it.
    cancelled: bool = False  # The broker has been told to cancel it, and will still send a trace.
    resumed: bool = False  # Its id was inherited, so it may have run before this entry was sent.
    outcome: Outcome | None = None  # The last event of the delivered log.


class Owner(Protocol):
    """The connection, which the core tells of whatever concerns no single rollout."""

    def welcomed(self) -> None: ...
    def dismissed(self, refusal: str | None) -> None: ...
    def hear(self, news: wire.Notice | wire.Unattended | wire.StatusReply) -> None: ...
    def send_folder(self, wanted: wire.FolderWanted) -> None: ...


class ClientCore:
    """What a client has submitted and not yet moved past.

    It holds all that is needed to bring a broker up to date, so a lost connection or a restarted
    broker loses no rollout. Most methods only change state, and the link calls `flush` to send.
    """

    def __init__(self, link: Dialer, owner: Owner, run: str, named: bool) -> None:
        self.entries: dict[str, Entry] = {}  # Every entry that is not released, by id.
        self.bookmarks: dict[str, bytes] = {}  # Notes that a named run keeps for its next client.
        self.inherited: set[str] = set()  # Ids that a named run keeps, and nobody waits for.
        self.jobs: dict[int, wire.WireJob] = {}  # The open jobs, by id.
        self.failed_jobs: dict[int, str] = {}  # Why the broker has given up on each of these jobs.
        self.windows: dict[int, int] = {}  # By job, where the broker has let more rollouts run.
        self.on_window: set[Callable[[], None]] = set()  # Each is called when one has changed.
        self.policy = PolicyState(run, self._send)  # The trained model's version and servers.
        self.is_welcome = False  # The broker has answered this session's greeting.
        self._owner = owner  # It hears of welcomes, refusals and notices.
        self._run, self._named = run, named  # A named run outlives its client.
        self._token: int | None = None  # From the last welcome. It changes if the run is forgotten.
        self._tickets: dict[int, Entry] = {}  # `entries` again, by ticket.
        self._last_ticket = 0  # Tickets count up from 1.
        self._waiting: deque[Entry] = deque()  # To send, in order. Some may have ended since.
        self._sent_tasks = self._sent_bytes = 0  # What the SENT entries take up of the window.
        self._released: list[str] = []  # Released ids that the broker has yet to be told of.
        self._changed_bookmarks: set[str] = set()  # Keys that the broker has yet to be sent.
        self._left_by_predecessor: set[str] = set()  # The first welcome's ids, until discarded.
        self._folder: wire.RunFolder | None = None  # The last that traces were saved in.
        self._leaving = False  # The next flush ends with a goodbye.
        self.use(link)

    def in_flight(self) -> int:
        return self._sent_tasks

    def use(self, link: Dialer) -> None:
        self.link, self.is_welcome = link, False
        link.attach(self)

    def open_job(self, job: wire.WireJob) -> None:
        self.jobs[job.id] = job
        self._send(job)

    def close_job(self, job: int) -> None:
        """Close a job, none of whose entries may be unfinished."""
        del self.jobs[job]
        self.failed_jobs.pop(job, None)
        self.windows.pop(job, None)
        self.link.send(wire.CloseJob(job))

    def submit(self, entry: Entry, failure: Failure | None = None) -> None:
        """Queue an entry and give it a ticket. With a `failure`, it ends at once in that error.

        Its id must not be in `entries`, unless that entry is parked.
        """
        task = entry.task
        if (parked := self.entries.get(task.id)) is None:
            task.ticket = self._last_ticket = self._last_ticket + 1
        elif parked.task.row == task.row:
            task.ticket = parked.task.ticket
        else:  # The client refuses it, since the parked task's trace may be on its way already.
            entry.stage = Stage.RELEASED
            entry.on_done(entry, UsageError(wire.id_in_use(task.id)))
            return
        if task.id in self.inherited:
            self.inherited.remove(task.id)
            entry.resumed, task.history_lost = True, _FORGOTTEN + task.id in self.bookmarks
        self.entries[task.id] = self._tickets[task.ticket] = entry
        if task.job in self.failed_jobs:
            self._done(entry, PoolError(self.failed_jobs[task.job]))
        elif failure is not None:
            self._conclude(entry, Outcome("error", "error", failure))
        else:
            self._waiting.append(entry)
            self.link.wake()

    def cancel(self, entry: Entry) -> None:
        if entry.stage is Stage.WAITING:
            self._conclude(entry, Outcome("cancelled", "cancelled"))
        elif entry.stage is Stage.SENT and not entry.cancelled:
            entry.cancelled = True
            self._send(wire.Cancel(entry.task.id, entry.task.ticket), urgent=True)

    def release(self, entry: Entry) -> None:
        """Move past a trace, or give up an unfinished rollout without one."""
        if self.entries.get(entry.task.id) is entry:
            self._forget(entry)
            self.discard(entry.task.id)

    def discard(self, id: str) -> None:
        """Have the broker drop a rollout that has no entry."""
        self.inherited.discard(id)
        self._left_by_predecessor.discard(id)
        if _FORGOTTEN + id in self.bookmarks:
            self.set_bookmark(_FORGOTTEN + id, None)
        self._released.append(id)
        self.link.wake()

    def discard_inherited(self, is_unwanted: Callable[[str], object]) -> None:
        for id in list(filter(is_unwanted, self.inherited)):
            self.discard(id)

    def park(self, entry: Entry) -> None:
        if self.entries.get(entry.task.id) is entry:
            self._move(entry, Stage.PARKED)
            self.inherited.add(entry.task.id)
            if entry.task.history_lost:
                self.set_bookmark(_FORGOTTEN + entry.task.id, b"")
            self._send(wire.Park(entry.task.id))

    def announce_folder(self, path: Path) -> None:
        self._folder = wire.RunFolder(encodable(str(path.absolute())))
        self._send(self._folder)

    def answer_with(self, part: wire.FolderPart) -> None:
        self._send(part)

    def set_bookmark(self, key: str, value: bytes | None) -> None:
        if value is None:
            self.bookmarks.pop(key, None)
        else:
            self.bookmarks[key] = value
        self._changed_bookmarks.add(key)
        self.link.wake()

    def fail(self, error: Exception, job: int | None = None) -> None:
        """Give up on the unfinished rollouts of one job, or of all."""
        for entry in list(self.entries.values()):
            if entry.stage in (Stage.WAITING, Stage.SENT) and job in (None, entry.task.job):
                self._done(entry, error)

    def leave(self) -> None:
        self._leaving = True
        self.link.wake()

    # For the link.

    def greet(self) -> wire.Message:
        self.is_welcome = False
        self._released.clear()  # Leaving their tickets out of the greeting releases them.
        tickets, jobs = list(self._tickets), list(self.jobs)
        return wire.ClientHello(self._run, self._named, self._token, tickets, jobs)

    def refused(self, reason: str) -> None:
        self._owner.dismissed(reason)

    def receive(self, message: wire.Message) -> None:
        match message:
            case wire.WireTrace():
                if (entry := self._tickets.get(message.ticket)) and entry.stage is Stage.SENT:
                    entry.outcome = _read_outcome(message)
                    self._done(entry, message)
            case wire.Rejected():
                if entry := self._tickets.get(message.ticket):
                    awaited = entry.stage in (Stage.WAITING, Stage.SENT)
                    self._forget(entry)
                    self.inherited.add(entry.task.id)
                    if awaited:
                        entry.on_done(entry, UsageError(message.reason))
            case wire.JobFailed():
                if message.job in self.jobs:
                    self.failed_jobs[message.job] = message.reason
                    self.fail(PoolError(message.reason), message.job)
            case wire.InForce():
                self.policy.hear(message)
            case wire.ClientWelcome():
                self._catch_up(message)
            case wire.Goodbye():
                self._owner.dismissed(None)
            case wire.Window():
                if message.job in self.jobs:
                    self.windows[message.job] = message.rollouts
                    for listener in list(self.on_window):
                        listener()
            case wire.FolderWanted():
                self._owner.send_folder(message)
            case wire.Notice() | wire.Unattended() | wire.StatusReply():
                self._owner.hear(message)

    def flush(self) -> None:
        if not self.is_welcome:
            return
        send = self.link.send
        # Releases go first, since a task that follows may use an id again.
        if self._released:
            send(wire.Release(self._released))
            self._released = []
        waiting = self._waiting
        while waiting and self._sent_tasks < WINDOW_TASKS and self._sent_bytes < WINDOW_BYTES:
            entry = waiting.popleft()
            if entry.stage is Stage.WAITING:
                entry.stage = Stage.SENT
                self._sent_tasks += 1
                self._sent_bytes += len(entry.task.row)
                send(entry.task)
                if entry.bookmark is not None:
                    self.set_bookmark(*entry.bookmark)
        # Sorting sends the marks of forgotten rollouts before any cursor. A cursor that arrived
        # without them would make those rollouts look done.
        for key in sorted(self._changed_bookmarks):
            send(wire.Bookmark(key, self.bookmarks.get(key)))
        self._changed_bookmarks.clear()
        if self._leaving:
            send(wire.Goodbye())
            self.is_welcome = False

    def _catch_up(self, welcome: wire.ClientWelcome) -> None:
        """Send the broker all that it may have missed. Sending anything twice is harmless."""
        forgotten = self._token not in (None, welcome.token)
        if self._token is None:
            self.bookmarks, self.inherited = welcome.bookmarks, set(welcome.inherited)
            self._left_by_predecessor = set(welcome.inherited)
            self.policy.inherit(welcome.policy)
            self.inherited |= {key[1:] for key in self.bookmarks if key.startswith(_FORGOTTEN)}
        else:
            self._changed_bookmarks |= self.bookmarks.keys() | welcome.bookmarks.keys()
            self._released += [
                id for id in welcome.inherited if id not in self._left_by_predecessor
            ]
        if forgotten:
            self._note_forgotten()
        self._token, self.is_welcome = welcome.token, True
        send = self.link.send
        if self._folder is not None:
            send(self._folder)
        send(wire.Release(self._released))
        self._released = []
        self.policy.resend()  # The policy must arrive before the tasks that it governs.
        for job in self.jobs.values():
            send(job)
        for entry in self.entries.values():
            task = entry.task
            if entry.stage is Stage.SENT:
                send(task)
                if entry.cancelled:
                    send(wire.Cancel(task.id, task.ticket))
            elif entry.stage is Stage.PARKED:
                send(wire.Park(task.id))
        self._owner.welcomed()

    def _note_forgotten(self) -> None:
        """The broker has lost the run. Mark what is not sent again now, for the next client."""
        unsent = set(self.inherited)
        for id, entry in self.entries.items():
            if entry.resumed or entry.stage is not Stage.WAITING:
                entry.task.history_lost = True
                if self._named and entry.stage is not Stage.SENT:
                    unsent.add(id)
        for id in unsent:
            self.set_bookmark(_FORGOTTEN + id, b"")

    def _conclude(self, entry: Entry, outcome: Outcome) -> None:
        """End an entry that has not been sent."""
        entry.outcome = outcome
        self._done(entry, wire.WireTrace(entry.task.ticket, 0, [encode_chunk([outcome])]))

    def _done(self, entry: Entry, result: wire.WireTrace | Exception) -> None:
        self._move(entry, Stage.DONE)
        entry.on_done(entry, result)

    def _forget(self, entry: Entry) -> None:
        self._move(entry, Stage.RELEASED)
        del self.entries[entry.task.id], self._tickets[entry.task.ticket]

    def _move(self, entry: Entry, stage: Stage) -> None:
        if entry.stage is Stage.SENT:
            self._sent_tasks -= 1
            self._sent_bytes -= len(entry.task.row)
            if self._waiting:
                self.link.wake()
        entry.stage = stage

    def _send(self, message: wire.Message, urgent: bool = False) -> None:
        """Send a message if there is a session. Otherwise `_catch_up` sends it later."""
        if self.is_welcome:
            self.link.send(message, urgent)


def _read_outcome(trace: wire.WireTrace) -> Outcome:
    """The log's last event. The broker does not read logs, so a damaged one is caught here."""
    try:
        last = decode_chunk(trace.log[-1])[-1]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, IndexError):
        last = None
    if isinstance(last, Outcome):
        return last
    failure = Failure("crash", "its worker sent a log that cannot be read")
    outcome = Outcome("error", "error", failure)
    trace.log = [encode_chunk([outcome])]
    return outcome
