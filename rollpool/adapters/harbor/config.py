"""A task's `task.toml`, and what in it cannot be honoured."""

import ipaddress
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from rollpool_episode.api.mcp_server import LOOPBACK
from rollpool_episode.api.settings import Count, Seconds

_NEWEST_SCHEMA = [1, 4]
_MEGABYTES = {"G": 1024, "M": 1, "K": 1 / 1024}
Mode = Literal["public", "no-network", "allowlist"]
User = Annotated[str, Field(coerce_numbers_to_str=True)] | None


class Phase(BaseModel):
    """The keys that the tables `agent`, `verifier` and `environment` share."""

    user: User = None
    network_mode: Mode | None = None
    allowed_hosts: list[str] = []

    @model_validator(mode="after")
    def _check_hosts(self) -> "Phase":
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError("allowed_hosts needs network_mode = 'allowlist'")
        return self


class Agent(Phase):
    timeout_sec: Seconds | None = None


class Healthcheck(BaseModel):
    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class McpServer(BaseModel):
    name: str
    transport: Literal["stdio", "sse", "streamable-http", "http"] = "sse"
    url: str | None = None
    headers: dict[str, str] = {}
    command: str | None = None
    args: list[str] = []

    @model_validator(mode="after")
    def _check_address(self) -> "McpServer":
        if not getattr(self, needed := "command" if self.transport == "stdio" else "url"):
            raise ValueError(f"the transport {self.transport!r} needs a {needed}")
        return self


class Environment(Phase):
    build_timeout_sec: Seconds = 600
    docker_image: str | None = None
    os: str = "linux"
    cpus: float | None = Field(default=None, gt=0)
    memory_mb: Count | None = None
    storage_mb: Count | None = None
    gpus: int | None = None
    tpu: dict[str, Any] | None = None
    mcp_servers: list[McpServer] = []
    env: dict[str, str] = {}
    skills_dir: str | None = None
    healthcheck: Healthcheck | None = None
    workdir: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_older_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        older: dict[str, object] = {}
        for key in "memory", "storage":
            if isinstance(size := table.get(key), str):
                if not (match := re.fullmatch(r"([\d.]+)\s*([GMK])", size.strip().upper())):
                    raise ValueError(f"{key} is a size such as '2G', not {size!r}")
                older[f"{key}_mb"] = int(float(match[1]) * _MEGABYTES[match[2]])
        if table.get("allow_internet") is False:
            older["network_mode"] = "no-network"
        return older | table


class Collect(BaseModel):
    """A command that writes down the sandbox's state, before the artifacts are taken."""

    command: str
    service: str = "main"
    timeout_sec: Seconds = 60
    user: User = None


class Verifier(Phase):
    timeout_sec: Seconds = 600
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: list[Collect] = []

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class Solution(BaseModel):
    env: dict[str, str] = {}


class Package(BaseModel):
    name: str


class Artifact(BaseModel):
    source: str
    exclude: list[str] = []
    service: str | None = None


Artifacts = list[
    Annotated[Artifact, BeforeValidator(lambda a: {"source": a} if isinstance(a, str) else a)]
]


class Step(BaseModel):
    name: str = Field(pattern=r"^([^./][^/]*)?$")
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    min_reward: float | dict[str, float] = {}
    healthcheck: Healthcheck | None = None
    artifacts: Artifacts = []

    @property
    def path(self) -> str:
        return f"steps/{self.name}" if self.name else "."


class Config(BaseModel):
    schema_version: str = "1.0"
    task: Package | None = None
    metadata: dict[str, Any] = {}
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    environment: Environment = Environment()
    solution: Solution = Solution()
    steps: list[Step] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    artifacts: Artifacts = []

    def each_step(self) -> list[Step]:
        """The steps, with the task's settings where they have none. A plain task is one step."""
        steps = []
        for step in self.steps or [Step(name="")]:
            own, shared = step.verifier, self.verifier
            agent = self.agent.model_copy(update=_given(step.agent))
            merged = {"env": shared.env | own.env, "collect": shared.collect + own.collect}
            verifier = shared.model_copy(update=_given(own) | merged)
            if own.environment_mode == "shared":
                verifier.environment = None
            steps.append(step.model_copy(update={"agent": agent, "verifier": verifier}))
        return steps

    def network(self, phase: Phase, otherwise: Phase | None = None) -> tuple[Mode, list[str]]:
        source = phase if phase.network_mode else otherwise or self.environment
        hosts = source.allowed_hosts if source.network_mode == "allowlist" else []
        return source.network_mode or "public", sorted(
            {h.strip().lower().rstrip(".") for h in hosts}
        )

    def unsupported(self) -> Iterator[str]:
        version = [int(part) for part in re.findall(r"\d+", self.schema_version)[:2]]
        if version > _NEWEST_SCHEMA:
            yield f"schema_version {self.schema_version}"
        network = self.network((steps := self.each_step())[0].agent)
        for step in steps:
            verifier = step.verifier
            for table in filter(None, (self.environment, verifier.environment)):
                if table.os.lower() != "linux":
                    yield f"environment.os {table.os!r}"
                keys = "gpus", "tpu", "skills_dir"
                yield from (f"environment.{key}" for key in keys if getattr(table, key))
            phases = [step.agent] if verifier.is_separate else [step.agent, verifier]
            if any(self.network(phase) != network for phase in phases):
                yield "a network_mode that differs between the phases of one sandbox"
            services = [artifact.service for artifact in self.artifacts + step.artifacts]
            services += [hook.service for hook in verifier.collect]
            yield from (f"the service {name!r}" for name in services if name not in (None, "main"))
        for server in self.environment.mcp_servers:
            if server.transport != "stdio" and (why := self._out_of_reach(server)):
                yield f"the MCP server {server.name!r}, {why}"

    def _out_of_reach(self, server: McpServer) -> str | None:
        """Why this server's URL is neither in the sandbox, nor one that the worker may use."""
        url = urlsplit(server.url or "")
        host, (mode, allowed) = url.hostname or "", self.network(self.agent)
        if (server.transport == "sse") != url.path.rstrip("/").endswith("/sse"):
            return "whose url must end in /sse if, and only if, that is its transport"
        if host in LOOPBACK:
            return None
        try:
            is_inside = not ipaddress.ip_address(host).is_global
        except ValueError:
            last = host.rstrip(".").rpartition(".")
            is_inside = not last[0] or not last[2].isalpha() or last[2] in ("localhost", "internal")
        if is_inside:
            return "whose url is inside the task's own network"
        if mode != "public" and not any(fnmatchcase(host, rule) for rule in allowed):
            return "whose url the network_mode forbids"
        return None


def _given(table: BaseModel) -> dict[str, Any]:
    return {name: getattr(table, name) for name in table.model_fields_set}
