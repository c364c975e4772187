"""slime is in no package registry. With a clone on PYTHONPATH, these tests use its own `Sample`."""

import asyncio
import base64
import dataclasses
import enum
import struct
import sys
from types import SimpleNamespace

import pytest
import pytest_asyncio
from aiohttp import web
from trainer_tasks import Drawers

import rollpool as rp
from rollpool.trainers import dataset
from rollpool.trainers.slime import generate_function
from support.model import ScriptedModel, refusal

try:
    from slime.utils.types import Sample
except ImportError:

    @dataclasses.dataclass
    class Sample:
        index: int
        metadata: dict
        session_id: str | None = None
        Status = enum.Enum("Status", "COMPLETED TRUNCATED ABORTED")

        def _validate_response_metadata_lengths(self):
            assert len(self.loss_mask) == len(self.rollout_log_probs) == self.response_length


# Heavy for the tokenizer.
pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600), pytest.mark.asyncio(loop_scope="module")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {"temperature": 0.8, "top_k": -1, "max_new_tokens": 99, "stop": None}
REPLY = [500, 600, 2]  # Eight characters, and the end of the turn.


class AskTwice(rp.Harness):
    async def run(self, context):
        chat, messages = context.client.chat.completions, context.messages
        first = await chat.create(model=context.model, messages=messages)
        kept = [*messages, first.choices[0].message] if context.task.word == "keep" else []
        await chat.create(model=context.model, messages=[*kept, {"role": "user", "content": "So?"}])


TASKS = Drawers(words=("keep", "forget"))
KEEP, FORGET = (row["metadata"] for row in dataset(TASKS))


def sglang(request, ids=REPLY, ending="stop"):
    rows = len(request.body["input_ids"]) + len(ids) - 1
    meta = {
        "output_token_logprobs": [[-0.5, token, None] for token in ids],
        "finish_reason": {"type": ending},
        "weight_version": "7",
    }
    if request.body["return_routed_experts"]:
        experts = struct.pack("<6i", *range(6)) * rows
        meta["routed_experts"] = base64.b64encode(experts).decode()
    return web.json_response({"text": "", "meta_info": meta})


def arguments(model, **settings):
    usual = {"rollout_top_p": 1.0, "use_rollout_routing_replay": False, "hf_checkpoint": MODEL}
    address = {"sglang_router_ip": "127.0.0.1", "sglang_router_port": model.port}
    return SimpleNamespace(**usual | address | settings)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def generate():
    pool = rp.AsyncPool(workers=1)
    generate = generate_function(pool, TASKS, {"harness": AskTwice()})
    with ScriptedModel() as model:  # The first call enters the pool.
        model.script = sglang
        await generate(arguments(model), Sample(index=0, metadata=KEEP), SAMPLING)
    yield generate
    await pool.__aexit__()


async def test_an_episode_fills_the_sample_even_past_an_abort(generate, model):
    def script(request):
        cut = {2: (REPLY[:1], "abort"), 3: (REPLY[1:], "stop")}
        return sglang(request, *cut.get(len(model.requests), ()))

    model.script = script
    args = arguments(model, use_rollout_routing_replay=True, num_layers=3, moe_router_topk=2)
    sample = await generate(args, Sample(index=4, metadata=KEEP, session_id="s"), SAMPLING)
    sample._validate_response_metadata_lengths()
    first, _, last = (request.body for request in model.requests)
    assert sample.tokens == last["input_ids"] + REPLY[1:]
    assert sample.tokens[: -sample.response_length] == first["input_ids"]
    response = zip(sample.tokens[-sample.response_length :], sample.loss_mask, strict=True)
    assert [token for token, sampled in response if sampled] == REPLY * 2
    assert sample.rollout_log_probs == [-0.5 * sampled for sampled in sample.loss_mask]
    assert (sample.index, sample.reward, set(sample.weight_versions)) == (4, 8, {"7"})
    assert sample.status is Sample.Status.COMPLETED
    assert sample.rollout_routed_experts.shape == (len(sample.tokens) - 1, 3, 2)
    sent = first["sampling_params"]
    assert (sent["temperature"], sent["max_new_tokens"]) == (0.8, 99)
    routes = {(r.raw.path, r.headers["X-SMG-Routing-Key"]) for r in model.requests}
    assert routes == {("/generate", "s")}


async def test_an_episode_ends_and_is_scored_when_the_response_length_is_used_up(generate, model):
    model.script, sampling = sglang, SAMPLING | {"max_new_tokens": 5}
    sample = await generate(arguments(model), Sample(index=0, metadata=KEEP), sampling)
    assert (sample.response_length, sample.reward) == (3, 8)
    assert sample.status is Sample.Status.TRUNCATED


async def test_the_sequences_of_one_episode_share_its_id(generate, model):
    model.script = sglang
    samples = await generate(arguments(model), Sample(index=7, metadata=FORGET), SAMPLING)
    assert [(s.rollout_id, s.response_length, s.reward) for s in samples] == [(7, 3, 8)] * 2
    assert samples[0].tokens != samples[1].tokens


async def test_a_fault_is_played_again_and_never_becomes_a_reward(generate, model):
    model.script = lambda request: refusal(400, "a bad day")
    with pytest.raises(rp.PoolError, match=r"3 tries.*a bad day"):
        await generate(arguments(model), Sample(index=0, metadata=KEEP), SAMPLING)
    assert len(model.requests) == 3


async def test_a_rollout_is_given_up_once_slime_has_enough(generate, model, monkeypatch):
    state, gate = SimpleNamespace(aborted=False), model.gate()
    rollout = SimpleNamespace(GenerateState=lambda args: state)
    monkeypatch.setitem(sys.modules, "slime.rollout.sglang_rollout", rollout)

    async def hang(request):
        state.aborted = True
        await gate.wait()

    model.script = hang
    sample = await generate(arguments(model), Sample(index=0, metadata=KEEP), SAMPLING)
    assert sample.status is Sample.Status.ABORTED
    async with asyncio.timeout(60):
        while not model.requests[0].dropped:
            await asyncio.sleep(0.01)


async def test_settings_that_cannot_work_are_refused(generate, model):
    args = arguments(model, rollout_top_p=0.9)
    with pytest.raises(rp.UsageError, match="rollout-top-p"):
        await generate(args, Sample(index=0, metadata=KEEP), SAMPLING)
    with pytest.raises(rp.UsageError, match="AsyncPool"):
        generate_function(rp.Pool(), TASKS)
