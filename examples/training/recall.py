"""A two-turn task that SmolLM2-135M can learn on one CPU core: hear a word, then repeat it."""

import rollpool as rp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = """
    cat dog sun tree fish milk book rain door moon bird cake ship king snow rose horse apple river
    chair bread stone cloud grass water house train music paper glass night green money table light
    sugar tiger ocean lemon piano coffee garden window silver forest bridge winter doctor castle
    mirror island rabbit pepper engine flower candle
"""


class Word(rp.Task):
    word: str

    async def play(self, episode: rp.Episode) -> None:
        await episode.ask()
        await episode.ask("Repeat it.")

    @rp.reward
    def repeated(self, trace: rp.Trace) -> float:
        return float(self.word in trace.last_reply.lower())


class Recall(rp.Taskset[Word]):
    def load(self):
        return [Word(system_prompt="Be brief.", prompt=f"Word: {w}", word=w) for w in WORDS.split()]


def load_policy(layers: int = 8):
    """The model, with all but its last layers frozen: a step then takes seconds on a CPU."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    model.model.layers[-layers:].requires_grad_(True)
    return model
