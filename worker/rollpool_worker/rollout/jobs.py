"""The jobs that a worker has loaded, and the shared toolsets behind them."""

import asyncio
import copy
import hashlib
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from rollpool_episode.api.agent import Agent
from rollpool_episode.api.agent_files import Skill
from rollpool_episode.api.command import Command
from rollpool_episode.api.seats import MAIN, TEACHER
from rollpool_episode.api.settings import DEFAULT_TIMEOUTS, Limits
from rollpool_episode.api.task import Task, Taskset
from rollpool_episode.secrets import Secrets
from rollpool_episode.shipping import packing
from rollpool_episode.trace.trace import Labels
from rollpool_protocol.errors import UsageError
from rollpool_protocol.messages import wire
from rollpool_protocol.text import encodable
from rollpool_worker.faults import error_text
from rollpool_worker.link.policy_gate import PolicyGate
from rollpool_worker.models.client import ModelClient
from rollpool_worker.models.requests import RequestBuilder
from rollpool_worker.rollout.job_checks import (
    check_runtime,
    install_agents,
    sandbox_offer,
    with_harness_tools,
)
from rollpool_worker.rollout.services import Services
from rollpool_worker.runtimes.hidden_files import defining_packages
from rollpool_worker.tools.toolbox import Invoke, Toolbox
from rollpool_worker.usercode.clock import Expired, Scope
from rollpool_worker.usercode.signatures import TaskPlan, forget_tools

if TYPE_CHECKING:
    from rollpool_worker.models.teacher import Teacher

_INSTALL_S = 1800.0
_importing = threading.Lock()  # Loading changes what module names mean.


class _SharedToolsets:
    """One taskset's toolsets, started once for all jobs with its hash."""

    def __init__(self) -> None:
        self.toolbox: Toolbox | None = None
        self.plans: dict[bytes, TaskPlan] = {}
        self.secrets = Secrets()  # Those in the taskset's settings.
        self.lock = asyncio.Lock()
        self.jobs = 0


class Job:
    """A taskset and an agent, ready for rollouts. Most fields exist only once it has loaded."""

    agent: Agent
    code_hash: bytes  # Of the taskset's settings, the task's class, and their modules.
    labels: Labels
    limits: Limits
    model: ModelClient
    plan: TaskPlan
    secrets: Secrets
    skills: list[Skill]
    toolbox: Toolbox
    wants_runtime: bool
    sandbox_offer: wire.SandboxOffer | None = None
    seat_number = 0
    teacher: "Teacher | None" = None

    def __init__(self, spec: wire.WireJob, gate: PolicyGate) -> None:
        self.id, self.gate = spec.id, gate
        self.metered = spec.allowance is not None  # Each model call needs the broker's permit.
        self.loaded = asyncio.Event()
        self.failure: str | None = None  # Why it could not start.
        self.unused = asyncio.Event()
        self.scope: Scope | None = None  # The deadline for loading it.
        self.seats: dict[str, Job] = {}  # A copy for each other seat, with that seat's agent.
        self.programs: dict[str, Path] = {}  # The folders of all seats' agents known by name.
        self.notices: set[str] = set()  # What its client has been told already.
        self._users = 1  # The broker, until it closes the job.

    @property
    def has_turns(self) -> bool:
        """Whether its episodes can make more than one model call."""
        plan = self.plan
        is_driven = plan.play is not None or plan.is_foreign or self.agent.harness != "tools"
        return is_driven or plan.has_toolsets or bool(self.toolbox.tools)

    def redact(self, text: str) -> str:
        for job in self, *self.seats.values():
            text = job.model.redact(text)
            if isinstance(program := job.agent.harness, Command):
                text = Secrets({"command": program.command, "env": program.env}).redact(text)
        return self.secrets.redact(text)

    def retain(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self.unused.set()


class Jobs:
    """Loads each job that the broker sends, and stops its toolsets after its last rollout."""

    def __init__(self, services: Services) -> None:
        self.open: dict[int, Job] = {}
        self._services = services
        self._shared: dict[str, _SharedToolsets] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def load(self, spec: wire.WireJob) -> None:
        job = self.open[spec.id] = Job(spec, self._services.core.gate(spec.run_name))
        task = self._services.spawn(self._run_job(job, spec.body))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self, id: int) -> None:
        if job := self.open.pop(id, None):
            job.release()
            if job.scope is not None and not job.loaded.is_set():
                job.scope.expire()

    async def survey(self, id: int, url: str) -> None:
        if (job := self.open.get(id)) is None or not job.loaded.is_set() or job.failure:
            return
        if facts := await job.model.survey(url):
            self._services.core.report_facts(facts)

    async def close_all(self) -> None:
        for id in list(self.open):
            self.close(id)
        await asyncio.gather(*self._tasks)

    async def _run_job(self, job: Job, body: bytes) -> None:
        try:
            parcel = msgspec.msgpack.decode(body, type=packing.Parcel)
        except msgspec.DecodeError as error:
            self._report(job, f"the job is unreadable: {error}")
            return
        shared = self._shared.setdefault(parcel.taskset_hash, _SharedToolsets())
        shared.jobs += 1
        self._report(job, await self._start(job, parcel, shared))
        await job.unused.wait()
        async with shared.lock:  # A job that arrives meanwhile waits, and starts them anew.
            if shared.jobs == 1:
                toolbox, shared.toolbox = shared.toolbox, None
                shared.plans.clear()
                await self._stop(job, toolbox)
        shared.jobs -= 1
        if not shared.jobs:
            del self._shared[parcel.taskset_hash]

    def _report(self, job: Job, failure: str | None) -> None:
        job.failure = failure and encodable(failure)
        job.loaded.set()
        if self.open.get(job.id) is job:
            self._services.core.report_job(
                wire.JobFailed(job.id, job.failure)
                if job.failure
                else wire.JobReady(job.id, job.has_turns, job.sandbox_offer)
            )

    async def _start(self, job: Job, parcel: packing.Parcel, shared: _SharedToolsets) -> str | None:
        """Load the job. Returns why it cannot start, if it cannot."""
        services, name = self._services, parcel.labels.taskset
        timeouts = msgspec.json.decode(parcel.agent)["timeouts"]
        seconds = timeouts.get("setup", DEFAULT_TIMEOUTS["setup"])
        # Imports may rightly take far longer than an agent allows for setting things up.
        seconds, setup_s = max(seconds, DEFAULT_TIMEOUTS["setup"]), seconds
        toolbox = Toolbox()
        async with shared.lock:
            try:
                with Scope(services.clock, seconds) as job.scope:
                    invoke = partial(services.user.call, -job.id, job.scope)
                    job.agent = agent = await invoke(self._unpack_agent, parcel, None)
                    if shared.toolbox is None or parcel.code not in shared.plans:
                        taskset, shared.plans[parcel.code] = await invoke(self._load, parcel)
                        shared.secrets = Secrets(dict(taskset))
                        if shared.toolbox is None:
                            job.scope.restart(seconds := setup_s)
                            await toolbox.start(await invoke(taskset.toolsets), invoke)
                            shared.toolbox = toolbox
                job.plan, job.skills = shared.plans[parcel.code], parcel.skills
                if not (job.plan.rewards or job.plan.group_rewards or job.plan.is_foreign) and (
                    TEACHER not in parcel.seats
                ):
                    text = f"{job.plan.cls.__name__} has no @rp.reward method, so every reward is 0"
                    text += " unless it rewards turns" if job.plan.play else ""
                    services.core.notify(job.id, text)
                job.toolbox = await with_harness_tools(agent, job.plan, shared.toolbox, invoke)
                job.secrets = shared.secrets
                job.labels, job.limits = parcel.labels, Limits(**agent.limits)
                job.wants_runtime = job.plan.wants_runtime or job.toolbox.wants_runtime
                check_runtime(agent, job.plan, job.wants_runtime, services)
                job.sandbox_offer = sandbox_offer(agent, job.plan, job.wants_runtime, services)
                code = msgspec.msgpack.encode([parcel.code, parcel.modules, parcel.packages])
                job.code_hash = hashlib.sha256(code).digest()
                job.model = self._client(job, agent)
                await self._add_seats(job, parcel, invoke)
                with Scope(services.clock, seconds := max(setup_s, DEFAULT_TIMEOUTS["setup"])):
                    for seat in job, *job.seats.values():
                        await seat.model.builder.start()
                with Scope(services.clock, seconds := max(setup_s, _INSTALL_S)) as job.scope:
                    agents = [seat.agent for seat in (job, *job.seats.values())]
                    job.programs.update(await install_agents(agents))
            except Expired:
                failure = f"it did not start in {seconds:g} s (timeout 'setup')"
            except BaseException as error:
                failure = shared.secrets.redact(error_text(error))
            else:
                return None
            if shared.toolbox is not toolbox:
                await self._stop(job, toolbox)
        return f"the taskset {name} cannot start: {failure}"

    def _client(self, job: Job, main: Agent) -> ModelClient:
        return self._connect(job, None if job.agent.trainable is False else main.model, job.agent)

    def _connect(
        self, job: Job, policy: str | None, agent: Agent, builder: RequestBuilder | None = None
    ) -> ModelClient:
        services = self._services
        return ModelClient(
            agent,
            job.limits,
            services.clock,
            services.fleet,
            services.core.cache_reports,
            partial(services.core.notify, job.id),
            job.gate,
            policy,
            builder,
        )

    async def _add_seats(self, job: Job, parcel: packing.Parcel, invoke: Invoke) -> None:
        for method in *job.plan.rewards, *job.plan.group_rewards:
            if method.seat != MAIN and method.seat not in parcel.seats:
                raise UsageError(
                    f"the reward {method.name!r} is for the seat {method.seat!r}, and the seats "
                    f"are: {', '.join([MAIN, *parcel.seats])}."
                )
        for number, (name, shown) in enumerate(parcel.labels.seats, 1):
            seat = copy.copy(job)
            seat.agent = await invoke(partial(self._unpack_agent, parcel, name))
            seat.seat_number, seat.skills = number, parcel.seats[name].skills
            seat.labels = Labels(job.labels.taskset, shown)
            seat.limits = Limits(**seat.agent.limits)
            seat.plan, seat.notices = copy.copy(job.plan), set()
            seat.plan.stops = []  # `@stop` methods apply to the main agent alone.
            try:
                seat.model = self._client(seat, job.agent)
            except UsageError as error:
                raise UsageError(f"seat {name!r}: {error}") from None
            job.seats[name] = seat
            if name == TEACHER:
                from rollpool_worker.models.teacher import Teacher

                job.teacher = Teacher(job.agent, seat.agent, partial(self._connect, seat, None))

    async def _stop(self, job: Job, toolbox: Toolbox | None) -> None:
        if toolbox is not None:
            seconds = DEFAULT_TIMEOUTS["finalize"]
            await self._services.stop_toolbox(-job.id, job.id, seconds, toolbox)

    def _unpack_agent(self, parcel: packing.Parcel, seat: str | None) -> Agent:
        with _importing:
            return packing.unpack_agent(parcel, seat)

    def _unpack_code(self, parcel: packing.Parcel) -> tuple[Taskset[Task], type[Task]]:
        with _importing:
            return packing.unpack_code(parcel)

    def _load(self, parcel: packing.Parcel) -> tuple[Taskset[Task], TaskPlan]:
        taskset, task_class = self._unpack_code(parcel)
        forget_tools()
        task_class.model_rebuild(raise_errors=False)
        return taskset, TaskPlan(task_class, defining_packages(type(taskset), task_class))
