"""Keep a list sorted while it grows: a task that drives several turns with scripted follow-ups."""

import random
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

import rollpool as rp
from rollpool import graders
from rollpool.tasksets.words import WORDS

SYSTEM_PROMPT = "Give the whole list in alphabetical order, with commas, in <answer></answer> tags."


class Replies(rp.State):
    texts: list[str] = Field(default_factory=list)


class Sorting(rp.Task):
    batches: list[list[str]]

    async def play(self, episode: rp.Episode, replies: Replies) -> None:
        replies.texts.append(await episode.ask())
        for batch in self.batches[1:]:
            replies.texts.append(await episode.ask(f"Add these to the list: {', '.join(batch)}"))

    @rp.reward
    async def in_order(self, replies: Replies) -> float:
        """The share of turns that were right. One that a limit cut off counts as wrong."""
        given = [re.findall(r"\w+", (graders.tagged(text) or "").lower()) for text in replies.texts]
        return sum(a == b for a, b in zip(given, self._lists(), strict=False)) / len(self.batches)

    def solution(self) -> list[str]:
        return [f"<answer>{', '.join(words)}</answer>" for words in self._lists()]

    def _lists(self) -> list[list[str]]:
        return [sorted(words) for words in accumulate(self.batches)]


class AlphabetSort(rp.Taskset[Sorting]):
    name: ClassVar[str] = "alphabet-sort"

    size: PositiveInt = 1000
    seed: int = 0
    turns: Annotated[int, Field(ge=1, le=20)] = 3
    words: Annotated[int, Field(ge=1, le=10)] = 3

    def load(self) -> Iterator[Sorting]:
        rng = random.Random(str(self.seed))
        for _ in range(self.size):
            words = rng.sample(WORDS, self.turns * self.words)
            batches = [words[turn :: self.turns] for turn in range(self.turns)]
            prompt = f"Sort these words: {', '.join(batches[0])}"
            yield Sorting(prompt=prompt, system_prompt=SYSTEM_PROMPT, batches=batches)
