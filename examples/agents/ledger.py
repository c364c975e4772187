"""A ledger that is longer than the context. Its pages come once, so a summary must carry the sum.

    rollpool run examples/agents/ledger.py:Ledgers -n 4 --model NAME --base-url URL \
        --agent compact_within=4096 --max-turns 60

A ledger of 30 pages has some 20 kB of text. Without `compact_within`, a model whose window is
4,096 tokens stops with `context`, and earns nothing.
"""

import random

from pydantic import Field

import rollpool as rp
from rollpool import graders

PEOPLE = ["Ada", "Bo", "Cy", "Dee", "Eli", "Fay", "Gus", "Hal", "Ida", "Jo"]
GOODS = ["flour", "rope", "lamp oil", "nails", "salt", "candles"]


class Unread(rp.State):
    pages: list[str] = Field(default_factory=list)


class Reader(rp.Toolset):
    @rp.tool
    async def next_page(self, unread: Unread) -> str:
        """Turn to the ledger's next page. There is no way back."""
        return unread.pages.pop(0) if unread.pages else "The ledger ends here."


class Audit(rp.Task):
    pages: list[str]
    answer: int

    async def setup(self, unread: Unread) -> None:
        unread.pages = list(self.pages)

    @rp.reward
    async def correct(self, trace: rp.Trace) -> float:
        return float(graders.tagged(trace) == str(self.answer))


class Ledgers(rp.Taskset[Audit]):
    size: int = 100
    pages: int = 30

    def load(self):
        for seed in range(self.size):
            rng = random.Random(seed)
            who, total, pages = rng.choice(PEOPLE), 0, []
            for _ in range(self.pages):
                sales = [(rng.choice(PEOPLE), rng.randint(2, 9)) for _ in range(20)]
                total += sum(coins for name, coins in sales if name == who)
                lines = [f"{name} paid {n} coins for {rng.choice(GOODS)}." for name, n in sales]
                pages.append("\n".join(lines))
            prompt = (
                f"Read the whole ledger. How many coins did {who} pay in all? "
                "End with the number in <answer></answer> tags."
            )
            yield Audit(prompt=prompt, pages=pages, answer=total)

    def toolsets(self):
        return [Reader()]
