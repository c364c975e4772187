"""A program around the real `ClientCore`: a stream with a bookmark, and ids that it uses again."""

from dataclasses import dataclass, field

from rollpool.client.core import ClientCore, Entry
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages import wire
from sim.network import Peer
from sim.trainers import Weights, train

SINGLES = ("a", "b", "c")
SERVERS = ("x", "y", "z")


@dataclass
class Program:
    """What outlives one client process."""

    name: str
    named: bool
    size: int
    rows: dict = field(default_factory=dict)  # All that were submitted under each id.
    read: set = field(default_factory=set)
    finished: bool = False
    client: "SimClient | None" = None


class SimClient(Peer):
    def __init__(self, world, program):
        super().__init__(world, "client")
        self.program, self.oracle = program, world.oracle
        name = self.run = program.name if program.named else self.id
        self.core = ClientCore(self.link, self, name, program.named)
        self.held, self.results, self.read = {}, {}, set()
        self.job = self.todo = None
        self.strangers = set()  # Inherited ids whose task it can only guess.
        self.leaving = False

    def work(self):
        world, core, random = self.world, self.core, self.random
        if self.todo is None or self.leaving:
            return
        updating = next(self.trainer)
        for entry in [entry for entry in self.results if random.random() < 0.6]:
            if entry in self.results:
                self.consume(entry, self.results.pop(entry))
        while self.todo and len(self.held) < 8:
            index = self.todo.pop(0)
            self.submit(str(index), b"%d" % max(self.cursor, index + 1))
        if world.faulty:
            self.meddle(random.choice(SINGLES))
        elif not (self.todo or self.held or updating):
            for id in sorted(core.inherited):
                self.give_up(id)
            core.set_bookmark("cursor", None)
            core.leave()
            self.leaving = True

    def meddle(self, id):
        happens, core, entry = self.world.happens, self.core, self.held.get(id)
        if happens("streams left", 0.02):
            self.begin_again()
        elif entry is None:
            if id in core.inherited and happens("parked work dropped", 0.3):
                self.give_up(id)
            elif id in core.entries and happens("ids clashed", 0.1):
                self.clash(id)
            if self.random.random() < 0.5:
                self.submit(id)
        elif happens("cancels", 0.1):
            self.oracle.script(entry.task.row, "cancelled").cancelled = True
            core.cancel(entry)
        elif happens("parks", 0.15):
            self.park(entry)
        elif happens("early releases", 0.1):
            self.give_up(id)
            self.submit(id)

    def submit(self, id, cursor=None):
        rows = self.program.rows.setdefault(id, [])
        if id not in self.core.inherited:
            rows.append(self.oracle.invent(id))
        self.oracle.script(rows[-1], f"submitted by {self.id}")
        task = wire.WireTask(id, 0, self.job, rows[-1], id, 0, 0, due=ord(id[-1]) % 3)
        task.needs = wire.SandboxNeeds(b"k" * (ord(id[-1]) % 4), ord(id[-1]) % 5)
        self.held[id] = Entry(task, self.on_done, cursor and ("cursor", cursor))
        self.core.submit(self.held[id])

    def clash(self, id):
        """Another task under the id of a parked one."""

        def on_done(_, result):
            assert isinstance(result, UsageError), "another task was taken under a held id"

        self.core.submit(Entry(wire.WireTask(id, 0, self.job, b"other", id, 0, 0), on_done))

    def park(self, entry):
        self.oracle.script(entry.task.row, "parked")
        del self.held[entry.task.id]
        self.results.pop(entry, None)
        self.core.park(entry)

    def give_up(self, id):
        self.strangers.discard(id)
        for row in self.program.rows[id]:
            self.oracle.script(row, "released").released = True
        self.results.pop(self.held.pop(id, None), None)
        if entry := self.core.entries.get(id):
            self.core.release(entry)
        else:
            self.core.discard(id)

    def on_done(self, entry, result):
        assert entry not in self.results and self.held.get(entry.task.id) is entry, "two outcomes"
        self.results[entry] = result

    def consume(self, entry, result):
        id, row = entry.task.id, entry.task.row
        if isinstance(result, UsageError):
            self.oracle.script(row, "rejected")
            assert id in self.strangers, "a free id was refused"
        elif isinstance(result, Exception):
            self.begin_again()
            return
        else:
            self.oracle.delivered(row, result)
            assert row not in self.read, "two outcomes"
            self.read.add(row)
            self.program.read.add(id)
        self.give_up(id)

    def begin_again(self):
        """Leave the loop, and call `run` again with a new job."""
        core, random = self.core, self.random
        for entry in list(self.held.values()):
            self.park(entry)
        if self.job is not None:
            core.close_job(self.job)
        self.job, body, allowance = self.world.new_id(), b"fine", None
        if self.world.happens("jobs that cannot start", 0.15):
            body = random.choice([b"broken", b"fatal"])
        if random.random() < 0.3:
            allowance = wire.Allowance(
                self.job, random.choice([None, 20]), random.choice([None, 200])
            )
        job = wire.WireJob(self.job, body, random.choice([1, 3]), 3, allowance)
        if random.random() < 0.6:
            job.servers = random.sample(SERVERS, random.randint(1, 3))
            job.adaptive, job.window = random.random() < 0.9, random.choice([None, 2])
        core.open_job(job)
        self.cursor = int(core.bookmarks.get("cursor", b"0"))
        indexes = range(self.program.size)
        self.todo = [i for i in indexes if i >= self.cursor or str(i) in core.inherited]

    # What the core tells its owner.

    def welcomed(self):
        if self.todo is None:
            weights = self.world.weights.setdefault(self.run, Weights())
            if weights.version != 0 and not self.core.policy.serial:  # The run was forgotten.
                weights.write(0)
            self.trainer = train(self.world, self.core.policy, weights)
            self.strangers = self.core.inherited & set(SINGLES)
            self.begin_again()

    def dismissed(self, refusal):
        assert refusal is None
        self.program.finished = True
        self.die()

    def hear(self, news):
        pass
