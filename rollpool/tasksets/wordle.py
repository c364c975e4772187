"""Guess a word of five letters from feedback: a task that runs a game loop."""

import random
import re
from collections import Counter
from typing import ClassVar

from pydantic import PositiveInt

import rollpool as rp
from rollpool import graders
from rollpool.tasksets.words import WORDS

RULES = (
    "Find my secret English word of five letters in {guesses} guesses. Make one guess a turn, in "
    "<answer></answer> tags. I mark each letter G (right place), Y (elsewhere in the word) or "
    "X (not in it)."
)


class Board(rp.State):
    guesses: int = 0
    solved: bool = False


class Game(rp.Task):
    word: str
    guesses: int

    async def play(self, episode: rp.Episode, board: Board) -> None:
        message = None  # The prompt.
        while board.guesses < self.guesses and not board.solved:
            guess = (graders.tagged(await episode.ask(message)) or "").lower()
            board.guesses += 1
            board.solved = guess == self.word
            if re.fullmatch("[a-z]{5}", guess):
                message = f"{guess}: {marks(guess, self.word)}."
            else:
                message = "That was not five letters in <answer></answer> tags."
            message += f" Guesses left: {self.guesses - board.guesses}."

    @rp.reward
    async def solved(self, board: Board) -> float:
        return board.solved

    @rp.metric
    async def guesses_used(self, board: Board) -> float:
        return board.guesses

    def solution(self) -> str:
        return f"<answer>{self.word}</answer>"


def marks(guess: str, word: str) -> str:
    """A repeated letter is marked Y only as often as the word has it to spare."""
    spare = Counter(wanted for given, wanted in zip(guess, word, strict=True) if given != wanted)
    result = ""
    for given, wanted in zip(guess, word, strict=True):
        result += "G" if given == wanted else "Y" if spare[given] > 0 else "X"
        spare[given] -= given != wanted
    return result


class Wordle(rp.Taskset[Game]):
    """One game for each word of the list."""

    name: ClassVar[str] = "wordle"

    seed: int = 0
    guesses: PositiveInt = 6

    def load(self) -> list[Game]:
        words = random.Random(str(self.seed)).sample(WORDS, len(WORDS))
        rules = RULES.format(guesses=self.guesses)
        return [Game(prompt=rules, word=word, guesses=self.guesses) for word in words]
