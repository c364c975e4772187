"""A toolset for each task: every task makes up its own words, and a tool that explains them.

    rollpool run examples/tools/glossary.py -n 4 --model NAME --base-url URL --max-turns 8

`Task.toolsets()` runs for each rollout, so the toolset can be built from the task's own fields.
"""

import random

import rollpool as rp
from rollpool import graders

SYLLABLES = ["ka", "lo", "mi", "nu", "pe", "ra", "si", "tu"]
THINGS = ["apple", "bridge", "candle", "drum", "feather", "harbour", "ladder", "mirror"]


class Glossary(rp.Toolset):
    def __init__(self, meanings: dict[str, str]) -> None:
        self.meanings = meanings

    @rp.tool
    async def define(self, word: str) -> str:
        """What a word of this language means."""
        if word not in self.meanings:
            raise LookupError(f"the glossary has no {word!r}")
        return self.meanings[word]


class Translation(rp.Task):
    meanings: dict[str, str]

    def toolsets(self):
        return [Glossary(self.meanings)]

    @rp.reward
    async def translated(self, trace: rp.Trace) -> float:
        return float((graders.tagged(trace) or "").split() == list(self.meanings.values()))


class Translations(rp.Taskset[Translation]):
    size: int = 100

    def load(self):
        for seed in range(self.size):
            rng = random.Random(seed)
            words = rng.sample([a + b for a in SYLLABLES for b in SYLLABLES], 3)
            prompt = f"Translate, word for word, in <answer></answer> tags: {' '.join(words)}"
            meanings = dict(zip(words, rng.sample(THINGS, 3), strict=True))
            yield Translation(prompt=prompt, meanings=meanings)
