"""What callers send and what they get. The OpenAPI description is made from these."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

Json = dict[str, Any]
_NullAsEmpty = BeforeValidator(lambda value: {} if value is None else value)
_Name = Annotated[str, Field(max_length=1024)]


class _Lenient(BaseModel):
    """Task-app clients send many fields that are meant for other apps."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


class TaskQuery(BaseModel):
    seed: int = 0
    subject: str = "default"


class EnvConfig(_Lenient):
    seed: Any = None
    subject: str | None = None


class Env(_Lenient):
    env_name: str | None = None
    seed: Any = Field(default=None, description="If 0, absent or no number, `config.seed` is used.")
    config: Annotated[EnvConfig, _NullAsEmpty] = Field(default_factory=EnvConfig)

    def chosen_seed(self) -> int:
        return _whole(self.seed) or _whole(self.config.seed)


def _whole(value: Any) -> int:
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return 0


class PolicyConfig(BaseModel):
    model: _Name | None = Field(default=None, description="By default the server's `--model`.")
    inference_url: str | None = Field(
        default=None, description="A model server on the allow list. By default, the `--base-url`s."
    )


class Policy(_Lenient):
    policy_name: str | None = None
    config: Annotated[PolicyConfig, _NullAsEmpty] = Field(default_factory=PolicyConfig)


class RolloutRequest(_Lenient):
    run_id: str
    env: Env
    policy: Policy
    mode: Any = Field(default=None, description="If given, the trajectory repeats `inference_url`.")


class TracesRequest(PolicyConfig):
    model_config = ConfigDict(extra="forbid")

    tasks: list[Annotated[StrictInt, Field(ge=0)] | Json] = Field(
        min_length=1, description="Each is a position in the taskset, or the fields of a task."
    )
    rollouts: Annotated[StrictInt, Field(ge=1, le=65_536)] = 1
    sampling: Json = Field({}, description="Request parameters, laid over the server's own.")
    samples: bool = Field(False, description="Add each trace's training samples. Needs `--tokens`.")


class Root(Struct):
    status: Literal["ok"]
    service: str


class Health(Struct):
    status: Literal["healthy"]
    authorized: bool


class RolloutHealth(Struct):
    ok: bool
    authorized: bool


class Info(Struct):
    service: dict[str, str]
    inference: Json


class Tool(Struct):
    name: str
    description: str
    parameters: Json


class TaskInfo(Struct):
    seed: int
    subject: str
    system: str
    user: str
    tools: list[Tool]
    policy: dict[str, str]
    answer: str | None


class Step(Struct):
    obs: Json
    tool_calls: list[dict[str, str]]
    reward: float | None
    done: bool
    truncated: bool
    info: Json | None


class Trajectory(Struct):
    env_id: str
    policy_id: str
    steps: list[Step]
    final: Json
    length: int
    inference_url: str | UnsetType = UNSET


class Metrics(Struct):
    episode_returns: list[float]
    mean_return: float
    num_steps: int
    num_episodes: int


class RolloutReply(Struct):
    run_id: str
    trajectories: list[Trajectory]
    branches: Json
    metrics: Metrics
    aborted: bool
    ops_executed: int


class Sample(Struct):
    """One sequence to train on, prompt included. The four lists are equally long."""

    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    versions: list[int]
    reward: float
    seat: str


class Complaint(Struct):
    type: str
    loc: list[str | int]
    msg: str


class Invalid(Struct):
    status: Literal["invalid"]
    detail: list[Complaint]


class Problem(Struct):
    detail: str
    status: str | UnsetType = UNSET
    kind: str | UnsetType = UNSET
