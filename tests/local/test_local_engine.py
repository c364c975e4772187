"""The engine, stepped by hand on tiny random networks, against transformers' own results."""

import copy
import math
from collections import Counter
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.heavy

TINY = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
}


@pytest.fixture(scope="module")
def lib():
    """Imports that need torch, kept out of collection."""
    import torch
    import transformers

    from rollpool.local import engine, loading, sampling

    torch.set_num_threads(1)
    return SimpleNamespace(
        torch=torch, transformers=transformers, engine=engine, loading=loading, sampling=sampling
    )


def tiny_network(lib, kind="llama", **settings):
    lib.torch.manual_seed(0)
    config = lib.transformers.AutoConfig.for_model(kind, **TINY, **settings)
    return lib.transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


class Bench:
    def __init__(self, lib, network=None, max_batch=4):
        self.lib = lib
        self.reference = network or tiny_network(lib)
        self.network = copy.deepcopy(self.reference)
        self.engine = lib.engine.Engine(lib.loading.adopt(self.network, None), max_batch=max_batch)
        self.tokens_run = 0
        self.network.get_input_embeddings().register_forward_pre_hook(self._count)

    def _count(self, module, inputs):
        self.tokens_run += inputs[0].numel()

    def submit(self, prompt, max_tokens=6, salt="", end_ids=(), **sampling):
        out = []
        sampler = self.lib.sampling.Sampler(**sampling)
        self.latest = self.lib.engine.Sequence(
            list(prompt), max_tokens, frozenset(end_ids), sampler, out.append, salt
        )
        self.engine.submit(self.latest)
        return out

    def drain(self):
        while any(self.engine.load().values()):
            self.engine.step()

    def assert_exact(self, prompt, out):
        ids = [token.id for token in out]
        logits = self.reference(self.lib.torch.tensor([[*prompt, *ids]])).logits[0]
        expected = logits[len(prompt) - 1 :].log_softmax(-1)[range(len(ids)), ids].tolist()
        assert out and [token.logprob for token in out] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("sixteen_bit", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 5}),
        ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 2}),
    ],
)
def test_batching_chunking_and_sharing_change_no_logprob(lib, kind, settings, sixteen_bit):
    network = tiny_network(lib, kind, **settings)
    if sixteen_bit:
        for weight in network.parameters():
            weight.copy_(weight.bfloat16())
    bench = Bench(lib, network)
    long = [i * i % 293 for i in range(700)]
    prompts = [[5], long, [*long[:600], 7, 8], [9, 8, 7], long, long[:40]]
    outs = []
    for prompt in prompts:
        outs.append(bench.submit(prompt, max_tokens=70, temperature=0.7, seed=len(outs)))
        bench.engine.step()
    bench.drain()
    for prompt, out in zip(prompts, outs, strict=True):
        bench.assert_exact(prompt, out)


def test_attention_that_would_come_out_wrong_is_refused(lib):
    with pytest.raises(NotImplementedError, match="capped"):
        lib.loading.adopt(tiny_network(lib, "gemma2"), None)


def test_a_shared_prompt_is_computed_once_for_each_salt(lib):
    bench = Bench(lib)
    for salt in "aaab":
        bench.submit(range(100), max_tokens=1, salt=salt)
    bench.drain()
    assert bench.tokens_run == 100 + 1 + 1 + 100

    bench.submit(range(110), max_tokens=1, salt="a")
    bench.drain()
    assert bench.tokens_run == 202 + 10


def test_a_full_batch_queues_and_a_cancelled_sequence_frees_its_place(lib):
    bench = Bench(lib, max_batch=1)
    first = bench.submit([1], max_tokens=99)
    running = bench.latest
    never = bench.submit([2])
    bench.latest.cancelled = True
    last = bench.submit([3])
    bench.engine.step()
    assert bench.engine.load() == {"running": 1, "waiting": 2}

    running.cancelled = True
    bench.drain()
    assert len(first) <= 2 and (len(never), len(last)) == (0, 6)


def test_a_failed_step_is_reported_and_the_engine_goes_on(lib):
    bench = Bench(lib)
    failed = bench.submit([TINY["vocab_size"]])
    bench.drain()
    healthy = bench.submit([1, 2])
    bench.drain()
    assert [type(event) for event in failed] == [IndexError]
    bench.assert_exact([1, 2], healthy)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [2, 5, 0, 3]),
        ({"temperature": 0.5}, [4, 25, 0, 9]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 5, 0, 3]),
        ({"top_p": 0.6}, [0, 5, 0, 3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_tokens_follow_the_asked_distribution_and_logprobs_stay_raw(lib, settings, weights):
    probs = [0.2, 0.5, 0.0, 0.3]
    sampler = lib.sampling.Sampler(seed=0, **settings)
    tokens = [sampler.sample(lib.torch.tensor(probs).log()) for _ in range(2000)]
    counts = Counter(token.id for token in tokens)
    for i, weight in enumerate(weights):
        assert counts[i] / 2000 == pytest.approx(weight / sum(weights), rel=0.2)
    assert math.exp(tokens[0].logprob) == pytest.approx(probs[tokens[0].id])


def test_a_wide_nucleus_is_not_cut_short(lib):
    sampler = lib.sampling.Sampler(seed=0, top_p=0.9)
    assert len({sampler.sample(lib.torch.zeros(2000)).id for _ in range(600)}) > 400


@pytest.mark.parametrize("sixteen_bit", [False, True])
@pytest.mark.parametrize("names", ["embed_tokens", "layers.1.self_attn.q_proj.bias", ""])
def test_new_weights_take_over_within_a_reply_and_leave_no_stale_cache(lib, names, sixteen_bit):
    network = tiny_network(lib, "qwen2", tie_word_embeddings=True)
    if sixteen_bit:
        for weight in network.parameters():
            weight.copy_(weight.bfloat16())
    bench, prompt = Bench(lib, network), list(range(40))
    bench.submit(prompt)
    bench.drain()
    out = bench.submit(prompt, max_tokens=6)
    bench.engine.step()
    bench.engine.step()
    bench.assert_exact(prompt, out)

    changed = {
        name: weight.add_(lib.torch.randn_like(weight), alpha=0.1).clone()
        for name, weight in bench.reference.named_parameters()
        if names in name
    }
    done = bench.engine.update(changed, 7)
    later = bench.submit(prompt)
    bench.drain()
    assert done.result(0) is None
    assert [token.version for token in out] == [0, 0, 7, 7, 7, 7]
    bench.assert_exact([*prompt, out[0].id, out[1].id], out[2:])
    bench.assert_exact(prompt, later)


@pytest.mark.parametrize(
    ("name", "values", "complaint"),
    [
        ("module.model.norm.weight", [1.0] * 32, "has no weight 'module"),
        ("model.norm.weight", [1.0] * 3, r"shape \[3\], not \[32\]"),
        ("model.norm.weight", [math.nan] * 32, "NaN"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(lib, name, values, complaint):
    bench = Bench(lib)
    weights = {"lm_head.weight": lib.torch.ones(300, 32), name: lib.torch.tensor(values)}
    with pytest.raises(ValueError, match=complaint):
        bench.engine.update(weights, 1)
    out = bench.submit([1, 2])
    bench.drain()
    bench.assert_exact([1, 2], out)
    assert out[0].version == 0
