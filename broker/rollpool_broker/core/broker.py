"""The broker's decisions: `handle(stimulus, now) -> effects`, with no I/O, clock or randomness."""

from collections.abc import Callable, Container, Iterable

from rollpool_broker.core.effects import Disconnected, Effects, Received, Stimulus, Tick, no_effects
from rollpool_broker.core.ledger import Ledger
from rollpool_broker.core.monitor.status import pool_status, take_sample
from rollpool_broker.core.peers import clients, nodes, policies, workers
from rollpool_broker.core.records import Record
from rollpool_broker.core.restore import restore
from rollpool_broker.core.scheduling import model_servers, sandboxes
from rollpool_broker.core.scheduling.dispatch import dispatch
from rollpool_broker.core.scheduling.node_matching import report_unplaceable, waiting
from rollpool_broker.core.state import Node
from rollpool_protocol.errors import ProtocolError
from rollpool_protocol.messages import wire

# The share of the liveness limit that a peer has to reconnect in. ZeroMQ's heartbeats, which
# notice that it is gone, take most of the rest.
_RECONNECT_SHARE = 0.3
_UNATTENDED_REPORT_S = 1.0
_HELLOS = frozenset((wire.ClientHello, wire.WorkerHello, wire.NodeHello))


class BrokerCore:
    """The broker's state machine: it takes one stimulus at a time, and returns its effects.

    It passes messages to the modules in `peers/`, and after each stimulus dispatches what can
    start.
    """

    def __init__(self, first_id: int, liveness_s: float, journaled: bool, pid: int = 0) -> None:
        """`first_id` must be random: lease ids count up from it, and must not be an earlier
        broker's.
        """
        self.ledger = Ledger(first_id, liveness_s, journaled)
        self._pid = pid
        self._next_report = 0.0

    @property
    def is_idle(self) -> bool:
        """Whether a tick a second is enough."""
        ledger = self.ledger
        return not (
            ledger.missing_peers
            or ledger.settled
            or any(j.references for j in ledger.jobs.values())
        )

    def restore(self, read: Callable[[], Iterable[Record]], now: float) -> None:
        self.ledger.set_time(now)
        restore(self.ledger, read)

    def extend_deadlines(self, seconds: float) -> None:
        """Give missing peers longer to return, since the broker has not been listening."""
        for peer in self.ledger.missing_peers:
            self.ledger.missing_peers[peer] += seconds

    def handle(self, stimulus: Stimulus, now: float) -> Effects:
        ledger = self.ledger
        ledger.set_time(now)
        if isinstance(stimulus, Received):
            try:
                self._receive(stimulus.peer, stimulus.messages)
            except ProtocolError as error:
                ledger.effects.refusals.append((stimulus.peer, str(error)))
                self._disconnect(stimulus.peer)
        elif isinstance(stimulus, Disconnected):
            self._disconnect(stimulus.peer)
        else:
            self._tick()
        dispatch(ledger)
        # Between ticks, only work that has no worker at all is worth a message.
        if not isinstance(stimulus, Received) or ledger.cohorts or not ledger.workers:
            nodes.publish_demand(ledger)
        if ledger.settled:
            workers.tell_settled(ledger, everyone=isinstance(stimulus, Tick))
        effects, ledger.effects = ledger.effects, no_effects()
        return effects

    def _receive(self, peer: str, messages: list[wire.Message]) -> None:
        ledger = self.ledger
        if messages and type(messages[0]) in _HELLOS:
            self._greet(peer, messages[0])
            messages = messages[1:]
        if worker := ledger.workers.get(peer):
            workers.on_messages(ledger, worker, messages)
            return
        for message in messages:
            run = ledger.clients.get(peer)
            if run is not None and type(message) is wire.WireTask:
                clients.on_task(ledger, run, message)
            elif isinstance(message, wire.StatusRequest):
                status = pool_status(ledger, self._pid, message)
                ledger.send(peer, wire.StatusReply(status, message.serial))
            elif run is not None:
                clients.on_message(ledger, run, message)
            elif peer in ledger.nodes:
                nodes.on_message(ledger, message, peer)
            elif isinstance(message, wire.Drain):
                nodes.drain(ledger, message)
                ledger.send(peer, wire.StatusReply(pool_status(ledger, self._pid)))
            # Any other message was already on its way when its sender said goodbye.

    def _greet(self, peer: str, message: wire.Message) -> None:
        ledger = self.ledger
        roles: dict[type, Container[str]] = {
            wire.ClientHello: ledger.clients,
            wire.WorkerHello: ledger.workers,
            wire.NodeHello: ledger.nodes,
        }
        if any(peer in known for role, known in roles.items() if role is not type(message)):
            raise ProtocolError("a peer cannot change its role")
        if isinstance(message, wire.ClientHello):
            clients.on_hello(ledger, peer, message)
        elif isinstance(message, wire.WorkerHello):
            workers.on_hello(ledger, peer, message)
        elif isinstance(message, wire.NodeHello):
            ledger.nodes[peer] = Node(peer, hello=message)
            nodes.publish_demand(ledger)

    def _disconnect(self, peer: str) -> None:
        ledger = self.ledger
        ledger.nodes.pop(peer, None)
        if worker := ledger.workers.get(peer):
            worker.connected = False
            ledger.worker_index.touch(worker)
            if worker.exit is not None:
                workers.lose(ledger, worker)
                return
        elif run := ledger.clients.get(peer):
            run.attached = False
        else:
            return
        ledger.missing_peers.setdefault(peer, ledger.now + ledger.liveness_s * _RECONNECT_SHARE)

    def _tick(self) -> None:
        ledger = self.ledger
        for peer in [peer for peer, limit in ledger.missing_peers.items() if limit <= ledger.now]:
            if worker := ledger.workers.get(peer):
                workers.lose(ledger, worker)
            else:
                clients.lose(ledger, ledger.clients[peer])
        for job in ledger.backlog.values():
            workers.fail_if_hopeless(ledger, job)
        model_servers.on_tick(ledger)
        ledger.sandbox_changes += 1
        if ledger.now >= self._next_report:
            self._next_report = ledger.now + _UNATTENDED_REPORT_S
            policies.on_tick(ledger)
            model_servers.on_second(ledger)
            self._report_unattended()
            report_unplaceable(ledger)
            sandboxes.forget_lost_nodes(ledger)
            take_sample(ledger)

    def _report_unattended(self) -> None:
        ledger = self.ledger
        attended = any(worker.capacity or worker.leases for worker in ledger.workers.values())
        unattended = set() if attended else {job.run for job in waiting(ledger)}
        for run in ledger.runs.values():
            if run not in unattended:
                run.unattended_since = None
            elif run.unattended_since is None:
                run.unattended_since = ledger.now
            else:
                ledger.tell_client(run, wire.Unattended(ledger.now - run.unattended_since))
