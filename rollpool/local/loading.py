"""From a name to a model that is ready to serve, or to one message that says why not."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rollpool.local.cache import KVCache
from rollpool.local.model import Chunk, Model
from rollpool.local.prompt import Prompter
from rollpool_protocol.errors import UsageError

_EXAMPLE = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ELSEWHERE = "Serve it with vLLM or SGLang, and pass --base-url in place of --local."


def load(name: str, max_model_len: int | None = None) -> tuple[Model, Prompter]:
    """Load a model from the Hugging Face hub or a folder. Never runs code that comes with it."""
    # The small files first, so that a wrong model is refused before its weights are downloaded.
    with _explained(
        f"cannot load the model {name!r}",
        f"Give a folder or a Hugging Face name such as {_EXAMPLE}, and check the network. "
        "A private or gated model needs HF_TOKEN.",
    ):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.chat_template:
        raise UsageError(
            f"the model {name!r} has no chat template, so it cannot take messages. "
            f"Use an instruction-tuned model, such as {_EXAMPLE}."
        )

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(_threads())
    # On most CPUs bfloat16 is several times slower than float32.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float)

    with _explained(f"cannot serve the model {name!r}", _ELSEWHERE):
        network: Any = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=False
        )
        model = adopt(network.to(device), tokenizer.eos_token_id, max_model_len)
    return model, Prompter(tokenizer)


def adopt(network: Any, eos_id: int | None, max_model_len: int | None = None) -> Model:
    """Take over a loaded network, or raise if packed batches would change what it computes."""
    config = network.config.get_text_config()
    layer_kinds = set(getattr(config, "layer_types", None) or ())
    if not network.is_backend_compatible() or layer_kinds - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"the {config.model_type} architecture is not supported")

    window = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # One longer sequence would rescale the whole batch.
        window = rope["original_max_position_embeddings"]

    ends = network.generation_config.eos_token_id
    end_ids = {eos_id, *(ends if isinstance(ends, list) else [ends])}
    model = Model(
        network,
        window=min(window, max_model_len or window),
        end_ids=frozenset(end for end in end_ids if end is not None),
    )
    model.forward([Chunk([0, 0], KVCache())])  # Fail now, not on every request.
    return model


def _threads() -> int:
    """Leave a core to the pool: torch's threads spin, and crawl if one of them has to wait."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, min(cores - 1, 16))


@contextmanager
def _explained(what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, tokenisers, safetensors and torch each have their own.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UsageError(f"{what}: {reason}. {way_out}") from None
