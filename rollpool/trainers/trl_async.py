"""The rollout loop for TRL's `AsyncGRPOTrainer`."""

import secrets
from collections.abc import Mapping
from typing import Any, ClassVar

from rollpool.async_pool import AsyncPool
from rollpool.trainers.episodes import (
    RowPlayer,
    sampling_of,
    split_sample,
    tokenizer_of,
    usable_samples,
    why_unusable,
)
from rollpool_episode.api.task import Task, Taskset
from rollpool_protocol.errors import PoolError, UsageError

try:
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord
except ImportError as error:
    raise UsageError(
        f"this needs TRL 1.20 ({error}). Install the extra 'trl': run "
        "`pip install 'rollpool[trl]'`."
    ) from error

__all__ = ["RolloutLoop"]

_FAILURES_IN_A_ROW = 256


class RolloutLoop(AsyncRolloutLoop):  # type: ignore[misc]
    """Subclass it in a module, set these attributes, and make it the trainer's `loop_cls`."""

    pool: ClassVar[AsyncPool]
    taskset: ClassVar[Taskset[Task]]
    agent: ClassVar[Mapping[str, Any]] = {}
    """Fields of `rp.Agent`. The model, its server and the sampling come from the trainer."""

    async def setup(self) -> None:
        self._player = RowPlayer(self.pool, self.taskset, self.agent)
        self._failures = 0
        # Data-parallel engines are seeded alike, and would repeat each other's samples. The
        # workers derive each call's own seed from this one.
        self._seed = secrets.randbits(31)
        if self.sampling_replay or self.num_sampler_logprobs:
            raise UsageError(
                "with top_p, top_k or score_centering, TRL needs each token's other candidates, "
                "which vLLM's route lacks. Set score_centering=False, top_p=1 and top_k=0."
            )
        await self._player.open()

    async def close(self) -> None:
        await self._player.close()

    async def generate_one(self, prompt: list[Any], tools: list[Any], group_id: int = 0) -> Any:
        if tools:
            raise UsageError("the taskset brings the tools, so give the trainer none")
        extras = {
            "cache_salt": f"v{self.model_version}",
            "seed": self._seed,
            "stop_token_ids": self.eos_token_ids,
        }
        agent = self._player.agent(
            model=self._request_model,
            base_url=f"{self.vllm_server_url}/v1",
            sampling=sampling_of(vars(self.config)) | extras,
            variables=self.chat_template_kwargs,
            max_tokens=self.config.max_completion_length,
            # TRL has checked that the server's logprobs are those that it sampled from.
            tokens=tokenizer_of(self.tokenizer) | {"logprobs_taken": "after_temperature"},
        )
        trace = await self._player.play(prompt, agent, group_id=f"{self._seed}-{group_id}")
        parts = [split_sample(sample) for sample in usable_samples(trace)]
        if not parts:
            self._failures += 1
            if self._failures >= _FAILURES_IN_A_ROW:
                why = why_unusable(trace)
                raise PoolError(f"{self._failures} rollouts in a row have failed. The last: {why}")
            return Rollout([], [], [], rollout_id=trace.id)  # Left out of its group's mean.
        self._failures = 0

        completion = trace.messages[len(prompt) :]
        return Rollout(
            completion=completion,
            completion_ids=[
                token
                for part in parts
                for token, sampled in zip(part.response_ids, part.mask, strict=True)
                if sampled
            ],
            turns=[TurnRecord(p.prompt_ids, p.response_ids, p.logprobs, p.mask) for p in parts],
            tool_call_count=sum(message["role"] == "tool" for message in completion),
            reward=trace.reward,
            rollout_id=trace.id,
        )
