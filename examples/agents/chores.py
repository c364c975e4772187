"""Two small tasksets to try an agent on: one has a tool, the other is done in a shell."""

import rollpool as rp

STOCK = {"bolts": 412, "nuts": 977, "washers": 58}


class Warehouse(rp.Toolset):
    @rp.tool
    async def count(self, item: str) -> int:
        """How many of an item are in stock."""
        return STOCK[item]


class StockQuestion(rp.Task):
    answer: int

    @rp.reward
    async def correct(self, trace: rp.Trace) -> float:
        return float(trace.last_reply.strip() == str(self.answer))


class Stock(rp.Taskset[StockQuestion]):
    def load(self):
        for item, count in STOCK.items():
            prompt = f"How many {item} are in stock? Reply with the number alone."
            yield StockQuestion(prompt=prompt, answer=count)

    def toolsets(self):
        return [Warehouse()]


class SortingJob(rp.Task):
    prompt: str = "Sort the lines of words.txt into sorted.txt."
    words: list[str]

    async def setup(self, runtime: rp.Runtime) -> None:
        await runtime.write("words.txt", "".join(f"{word}\n" for word in self.words))

    @rp.reward
    async def in_order(self, runtime: rp.Runtime) -> float:
        result = await runtime.run(["cat", "sorted.txt"], timeout=10)
        return float(result.stdout.split() == sorted(self.words))


class Sorting(rp.Taskset[SortingJob]):
    def load(self):
        return [SortingJob(words=["pear", "fig", "apple"]), SortingJob(words=["oak", "ash", "elm"])]
