"""Workers around the real `WorkerCore`, and the supervisors that keep them."""

from rollpool_protocol.messages import wire
from rollpool_protocol.messages.events import (
    Failure,
    Interrupted,
    Node,
    Outcome,
    ToolIntent,
    ToolRun,
    decode_log,
)
from rollpool_protocol.messages.status import ServerStatus
from rollpool_worker.link.core import WorkerCore
from sim.clients import SERVERS
from sim.network import Peer
from sim.trainers import call_model


class SimWorker(Peer):
    def __init__(self, node, quarantine):
        super().__init__(node.world, "worker")
        self.node, self.quarantine = node, quarantine
        self.capacity = self.random.randint(1, 6)
        self.jobs, self.loading, self.plays, self.revoked = {}, {}, {}, {}
        self.hand_back_at = None
        hello = wire.WorkerHello(node.id, "host", 1, 1, quarantine, self.capacity, [], [])
        self.core = WorkerCore(self.link, self, hello)

    def work(self):
        world, random = self.world, self.random
        for id in [id for id in self.loading if random.random() < 0.6]:
            job = self.loading.pop(id)
            if job.body == b"fatal":
                self.exit(own_fault=True, suspects=[id])
                return
            if job.body == b"broken":
                self.core.report_job(wire.JobFailed(id, "broken"))
            else:
                self.jobs[id] = job
                offer = wire.SandboxOffer(1, 12) if id % 3 == 0 else None
                self.core.report_job(wire.JobReady(id, sandboxes=offer))
        for lease, (attempt, play) in list(self.plays.items()):
            hand_back = self.revoked.get(lease)
            if self.hand_back_at is not None and world.now >= self.hand_back_at:
                hand_back = True
            if not self.alive or random.random() < 0.3:
                continue
            if hand_back is None:
                last = next(play)
            else:
                last = Interrupted("set aside") if hand_back else Outcome("cancelled", "cancelled")
            if last is not None:
                self.end(attempt, last)
        down = [url for url in SERVERS if world.happens("model servers down", 0.02)]
        servers = [ServerStatus(url, url not in down, 0, 0, None, 0.0) for url in SERVERS]
        self.core.report_servers(servers, {})
        if self.hand_back_at is None:
            self.core.grant(0 if world.happens("capacity withdrawn", 0.03) else self.capacity)
        elif not self.plays:
            self.core.leave()

    def play(self, attempt, assign, job):
        """Yields None to wait, and at last the event that ends the attempt."""
        core, row, oracle = self.core, assign.task.row, self.world.oracle
        script = oracle.script(row, f"started by {self.id} as {attempt.lease}")
        past = [type(event) for event in decode_log(assign.history)]
        gate, weights = core.gate(job.run_name), self.world.weights[job.run_name]
        core.report_started(attempt)
        for turn in range(past.count(Node), script.turns):
            answers = []
            if job.allowance is not None:
                core.ask_permit(attempt, answers.append)
                while not answers:
                    yield
                if not answers.pop():
                    yield Outcome("cancelled" if script.cancelled else "ok", "budget_spent")
                yield
                core.return_permit(attempt, 10)
            if turn == script.tool_at and ToolRun not in past:
                if ToolIntent in past or assign.task.history_lost:
                    yield Outcome("error", "error", Failure("tool", "it may have run"))
                core.record(attempt, ToolIntent(0, 0))
                core.when_stored(attempt, lambda answers=answers: answers.append(True))
                while not answers:
                    yield
                oracle.tool_ran(row)
                core.record(attempt, ToolRun(0, 0, False, b""))
            use = core.cache_use(attempt, assign, seat=0)
            verdict = yield from self.call_when_there_is_room(job, use, call_model(gate, weights))
            position = attempt.base + len(attempt.events)
            core.record(attempt, Node(position, b"%s %d %s" % (row, attempt.lease, verdict)))
        yield
        if script.guilt:
            oracle.script(row, f"crashed {self.id}, {script.guilt}")
            suspects = [] if script.guilt == "unmarked" else [attempt.lease]
            if script.guilt == "marked":  # Others' code may be running in threads.
                suspects = list({*suspects, self.random.choice(list(self.plays))})
            self.exit(True, suspects, overdue=script.guilt == "overdue")
            yield
        if script.turns % 2:  # It has a teardown.
            core.send_outcome_early(attempt, Outcome("ok", "completed"))
            yield
        yield Outcome("ok", "completed")

    def call_when_there_is_room(self, job, use, call):
        reports, leave = self.core.cache_reports, []
        use.server = use.server or next(iter(job.servers), "")
        use.grow_to([b"x" * 4000] * (use.messages + 1), [])
        use.calls += 1
        try:
            if job.adaptive and reports.crowded and reports.must_ask(use):
                reports.ask(use, lambda: leave.append(True))
                while not leave:
                    yield
            reports.note(use)
            verdict = yield from call
            use.replied(use.tokens, self.random.choice([100, 3000]))
        finally:
            reports.end_call(use)
        return verdict

    def end(self, attempt, last):
        if attempt.lease in self.plays:
            self.plays.pop(attempt.lease)[1].close()
        self.revoked.pop(attempt.lease, None)
        self.core.record(attempt, last)
        finished = isinstance(last, Outcome)
        self.core.end(attempt, wire.Phase.FINISHED if finished else wire.Phase.RETURNED)

    def drain(self, grace_s):
        self.hand_back_at = self.world.now + grace_s
        self.core.grant(0)

    def exit(self, own_fault=False, suspects=(), overdue=False):
        self.world.counts["workers crashed"] += own_fault
        self.die()
        self.node.bury(wire.WorkerExited(self.id, "ended", own_fault, list(suspects), overdue))

    # What the core asks of its host.

    def load_job(self, job):
        self.loading[job.id] = job

    def close_job(self, job):
        self.loading.pop(job, None)
        self.jobs.pop(job, None)

    def start(self, attempt, assign):
        if job := self.jobs.get(assign.task.job):
            self.plays[attempt.lease] = attempt, self.play(attempt, assign, job)
        else:
            self.end(attempt, Interrupted("its job is not loaded"))

    def revoke(self, lease, hand_back):
        if lease in self.plays:
            self.revoked.setdefault(lease, hand_back)

    def survey(self, job, url):
        if not self.world.happens("surveys lost", 0.1):
            ranks = 3 if self.world.happens("ranks changed", 0.2) else SERVERS.index(url)
            self.core.report_facts(wire.ServerFacts(url, True, "vllm", [9000] * ranks))

    def dismissed(self, refusal):
        assert refusal is None
        if self.alive:
            self.exit()


class SimNode(Peer):
    def __init__(self, world):
        super().__init__(world, "node")
        self.size, self.quarantines = self.random.randint(1, 2), 0
        self.workers, self.exits, self.unsent = {}, [], []
        self.link.attach(self)

    def work(self):
        for quarantine, size in (False, self.size), (True, min(self.quarantines, 4)):
            staying = [w for w in self.workers.values() if w.hand_back_at is None]
            staying = [w for w in staying if w.quarantine == quarantine]
            if len(staying) < size:
                worker = SimWorker(self, quarantine)
                self.workers[worker.id] = worker
            elif len(staying) > size and self.random.random() < 0.1:
                min(staying, key=lambda worker: len(worker.plays)).drain(2)

    def bury(self, exit):
        del self.workers[exit.worker]
        self.exits = [*self.exits[-15:], exit]
        self.unsent.append(exit)

    def greet(self):
        self.unsent = list(self.exits)
        return wire.NodeHello("host")

    def flush(self):
        while self.unsent:
            self.link.send(self.unsent.pop(0))

    def receive(self, message):
        if isinstance(message, wire.Demand):
            self.quarantines = message.quarantines
        elif (worker := self.workers.get(message.worker)) and self.random.random() < 0.5:
            worker.drain(0)

    def refused(self, reason):
        raise AssertionError(reason)
