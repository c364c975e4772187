"""A worker's side of the protocol with the broker, with no I/O."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rollpool_protocol.link.endpoints import Dialer
from rollpool_protocol.messages import wire
from rollpool_protocol.messages.calls import CallFigures
from rollpool_protocol.messages.events import Event, Interrupted, Outcome, encode_chunk
from rollpool_protocol.messages.history import Digest
from rollpool_protocol.messages.status import ServerStatus
from rollpool_worker.link.cache_use import CacheReports, CacheUse
from rollpool_worker.link.policy_gate import PolicyGate

# Before Python 3.12, looking up a member of an enum costs as much as a call.
RUNNING, FINISHED, RETURNED = wire.Phase.RUNNING, wire.Phase.FINISHED, wire.Phase.RETURNED


@dataclass(slots=True, eq=False)
class Attempt:
    """One lease on a rollout. Its events are kept until the broker settles it, for resending.

    Its phase begins as RUNNING, in which events are recorded, and changes once: to FINISHED, when
    the last event is the outcome, or to RETURNED, when another attempt must continue the rollout.
    CONFIRM exists only on the wire, for a running attempt that waits for its events to be stored.
    """

    lease: int  # The broker's number for this attempt, which it never uses again.
    base: int = 0  # The position of its first event in the rollout's whole log.
    sent: int = 0  # The position in that log up to which events have been sent.
    cache_uses: dict[int, CacheUse] = field(default_factory=dict)  # By the number of their seat.
    phase: wire.Phase = RUNNING
    events: list[Event] = field(default_factory=list)  # All that this attempt has recorded.
    # Callbacks that wait for the broker to store the log, each up to a position.
    store_waiters: list[tuple[int, Callable[[], object]]] = field(default_factory=list)
    permit_waiters: deque[Callable[[bool], object]] | None = None  # In the order of asking.
    tokens: int = 0  # What it has spent of the run's token budget.
    outcome: bytes | None = None  # Sent before the teardown, in case that kills the worker.
    digest: Digest | None = None  # The outcome's figures, so that the broker need not open it.
    held_s: float = 0.0  # How long its model calls have waited for permits and weight updates.
    # Callbacks that wait for a part of a folder, by its digest and offset.
    folder_waiters: dict[tuple[str, int], Callable[[wire.FolderPart], object]] | None = None


class Executor(Protocol):
    """What runs the jobs and attempts: the `Worker`, or a stand-in in the simulator."""

    def load_job(self, job: wire.WireJob) -> None: ...
    def close_job(self, job: int) -> None: ...
    def start(self, attempt: Attempt, assign: wire.Assign) -> None: ...
    def revoke(self, lease: int, hand_back: bool) -> None: ...
    def survey(self, job: int, url: str) -> None: ...
    def dismissed(self, refusal: str | None) -> None: ...


class WorkerCore:
    """What a worker holds, and what the broker has yet to hear of it.

    The link repairs no loss. It starts a new session, whose welcome says how much of each log the
    broker holds, and `_catch_up` sends the rest. An attempt that the welcome omits is revoked.
    """

    def __init__(self, link: Dialer, executor: Executor, hello: wire.WorkerHello) -> None:
        self.attempts: dict[int, Attempt] = {}  # By lease, from `Assign` until `Settled`.
        self.cache_reports = CacheReports(link.wake)
        self._link, self._executor = link, executor
        self._hello = hello  # Opens each session, with the capacity that was last granted.
        # The open jobs, each with its report once it has loaded or failed.
        self._jobs: dict[int, wire.JobReady | wire.JobFailed | None] = {}
        self._changed: dict[int, Attempt] = {}  # The attempts that the next `flush` reports.
        # Each run's gate, for as long as a job or `_gates_with_policy` refers to it.
        self._gates: weakref.WeakValueDictionary[str, PolicyGate] = weakref.WeakValueDictionary()
        self._gates_with_policy: dict[str, PolicyGate] = {}  # Kept for jobs that are yet to come.
        self._servers: dict[str, ServerStatus] = {}  # As last reported in this session.
        self._stages: dict[int, str] = {}  # As last reported in this session.
        self._welcomed = False  # The broker has said what it holds, so progress can be sent.
        self._leaving = False  # The next `flush` ends with a goodbye.
        link.attach(self)

    # For the executor.

    def grant(self, capacity: int) -> None:
        if capacity != self._hello.capacity:
            self._hello.capacity = capacity
            self._link.send(wire.Grant(capacity))

    def gate(self, run: str) -> PolicyGate:
        if (gate := self._gates.get(run)) is None:
            gate = self._gates[run] = PolicyGate(run, self._confirm_policy, self._send)
        return gate

    def cache_use(self, attempt: Attempt, assign: wire.Assign, seat: int) -> CacheUse:
        if (use := attempt.cache_uses.get(seat)) is None:
            use = CacheUse(attempt.lease, seat, assign.server, assign.rank, assign.priority)
            attempt.cache_uses[seat] = use
        return use

    def report_servers(self, servers: list[ServerStatus], figures: dict[str, CallFigures]) -> None:
        """Send what has changed of the model servers, and of the conversations with them."""
        if self._welcomed:
            self._send_contexts()
            known, self._servers = self._servers, {server.url: server for server in servers}
            changed = [server for server in servers if known.pop(server.url, None) != server]
            if changed or figures or known:
                self._link.send(wire.ServerReport(changed, figures, list(known)))

    def report_facts(self, facts: wire.ServerFacts) -> None:
        self._link.send(facts)

    def report_started(self, attempt: Attempt) -> None:
        self._send(wire.Started(attempt.lease))

    def report_stages(self, stages: dict[int, str]) -> None:
        if stages != self._stages:
            self._stages = stages
            self._send(wire.Stages(stages))

    def report_job(self, report: wire.JobReady | wire.JobFailed) -> None:
        if report.job in self._jobs:
            self._jobs[report.job] = report
            self._send(report)

    def notify(self, job: int, text: str) -> None:
        self._link.send(wire.Notice(job, text))

    def notify_all(self, text: str) -> None:
        """Pass on to every job what this worker has logged."""
        for job in self._jobs:
            self._link.send(wire.Notice(job, text, logged=True))

    def record(self, attempt: Attempt, event: Event) -> None:
        if attempt.phase is RUNNING:
            attempt.events.append(event)
            if attempt.lease not in self._changed:
                self._mark_changed(attempt)

    def end(self, attempt: Attempt, phase: wire.Phase) -> None:
        attempt.phase, attempt.outcome = phase, None
        for use in attempt.cache_uses.values():
            self.cache_reports.forget(use)
        self._mark_changed(attempt)

    def send_outcome_early(self, attempt: Attempt, outcome: Outcome) -> None:
        """Leave the outcome with the broker, to be delivered if this worker is lost."""
        attempt.outcome = encode_chunk([outcome])
        self._mark_changed(attempt)

    def when_stored(self, attempt: Attempt, then: Callable[[], object]) -> None:
        """Call back once the broker holds every event so far. A superseded attempt never hears."""
        attempt.store_waiters.append((attempt.base + len(attempt.events), then))
        self._mark_changed(attempt)

    def ask_permit(self, attempt: Attempt, then: Callable[[bool], object]) -> None:
        if attempt.permit_waiters is None:
            attempt.permit_waiters = deque()
        attempt.permit_waiters.append(then)
        self._send(wire.AskPermit(attempt.lease))

    def return_permit(self, attempt: Attempt, tokens: int) -> None:
        attempt.tokens += tokens
        self._send(wire.Spent(attempt.lease, attempt.tokens, 1))

    def ask_for_folder(
        self, attempt: Attempt, digest: str, offset: int, then: Callable[[wire.FolderPart], object]
    ) -> None:
        attempt.folder_waiters = (attempt.folder_waiters or {}) | {(digest, offset): then}
        self._send(wire.FolderWanted(attempt.lease, digest, offset))

    def leave(self) -> None:
        """Say goodbye after whatever is still unsent. The executor is dismissed on the answer."""
        self._leaving = True
        self._link.wake()

    # For the link.

    def greet(self) -> wire.Message:
        self._welcomed = False
        self._hello.leases, self._hello.jobs = list(self.attempts), list(self._jobs)
        return self._hello

    def refused(self, reason: str) -> None:
        self._executor.dismissed(reason)

    def flush(self) -> None:
        if not self._welcomed:
            return
        if self.cache_reports.crowded:
            self._send_contexts()
        changed, self._changed = self._changed, {}
        for lease, attempt in changed.items():
            if lease not in self.attempts:
                continue
            events, phase = attempt.events[attempt.sent - attempt.base :], attempt.phase
            if attempt.store_waiters and phase is RUNNING:
                phase = wire.Phase.CONFIRM
            start, attempt.sent = attempt.sent, attempt.sent + len(events)
            chunk = encode_chunk(events)
            progress = wire.Progress(
                lease, start, attempt.sent, chunk, phase, attempt.outcome, attempt.digest
            )
            if phase is RETURNED and events and isinstance(events[-1], Interrupted):
                progress.reason = events[-1].reason
            self._link.send(progress)
        if self._leaving:
            self._link.send(wire.Goodbye())
            self._welcomed = False

    def receive(self, message: wire.Message) -> None:
        match message:
            case wire.Assign():
                started = self.attempts[message.lease] = Attempt(
                    message.lease, message.events, message.events
                )
                self._executor.start(started, message)
            case wire.Settled():
                for lease in message.leases:
                    self.attempts.pop(lease, None)
            case wire.Resume():
                self.cache_reports.resume(message)
            case wire.Crowded():
                self._set_crowded(message.crowded)
            case wire.Survey():
                self._executor.survey(message.job, message.url)
            case wire.Revoke():
                self._executor.revoke(message.lease, message.hand_back)
            case wire.Stored():
                if attempt := self.attempts.get(message.lease):
                    while attempt.store_waiters and attempt.store_waiters[0][0] <= message.events:
                        attempt.store_waiters.pop(0)[1]()
            case wire.Permit():
                if (attempt := self.attempts.get(message.lease)) and attempt.permit_waiters:
                    attempt.permit_waiters.popleft()(message.granted)
            case wire.FolderPart(wanted):
                waiters = (attempt := self.attempts.get(wanted.lease)) and attempt.folder_waiters
                if waiters and (then := waiters.pop((wanted.digest, wanted.offset), None)):
                    then(message)
            case wire.WireJob():
                self._jobs[message.id] = None
                self._executor.load_job(message)
            case wire.CloseJob():
                if message.job in self._jobs:
                    del self._jobs[message.job]
                    self._executor.close_job(message.job)
            case wire.WorkerWelcome():
                self._set_crowded(message.crowded)
                self._catch_up(message.events_held)
                ended = {run: wire.Policy(run) for run in self._gates_with_policy}
                for policy in (ended | {p.run: p for p in message.policies}).values():
                    self._apply_policy(policy)
            case wire.Policy():
                self._apply_policy(message)
            case wire.Goodbye():
                self._executor.dismissed(None)

    def _catch_up(self, events_held: dict[int, int]) -> None:
        self._welcomed, self._servers, self._stages = True, {}, {}
        for report in self._jobs.values():
            if report is not None:
                self._send(report)
        for lease, attempt in list(self.attempts.items()):
            if lease not in events_held:
                del self.attempts[lease]
                self._executor.revoke(lease, hand_back=True)
                continue
            attempt.sent = events_held[lease]
            self._mark_changed(attempt)
            for use in attempt.cache_uses.values():
                self.cache_reports.note(use)
            if attempt.tokens:
                self._send(wire.Spent(lease, attempt.tokens, 0))
            for _ in attempt.permit_waiters or ():
                self._send(wire.AskPermit(lease))
        self._link.wake()

    def _set_crowded(self, crowded: bool) -> None:
        self.cache_reports.crowded = crowded
        if crowded:
            self._link.wake()
        else:
            self.cache_reports.stop_asking()

    def _send_contexts(self) -> None:
        if contexts := self.cache_reports.take():
            self._link.send(wire.Contexts(contexts))

    def _apply_policy(self, policy: wire.Policy) -> None:
        gate = self._gates_with_policy[policy.run] = self.gate(policy.run)
        if not policy.serial:
            del self._gates_with_policy[policy.run]
        gate.apply(policy)

    def _confirm_policy(self, policy: wire.Policy) -> None:
        self._send(wire.InForce(policy.run, policy.serial))

    def _mark_changed(self, attempt: Attempt) -> None:
        self._changed[attempt.lease] = attempt
        self._link.wake()

    def _send(self, message: wire.Message) -> None:
        """Send a message that `_catch_up` repeats, and so can be dropped before the welcome."""
        if self._welcomed:
            self._link.send(message)
