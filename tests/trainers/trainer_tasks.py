"""A tool task whose rows share one prompt, and a model that plays it."""

import rollpool as rp
from support.model import calls, refusal


class Drawer(rp.Toolset):
    def __init__(self, word):
        self.word = word

    @rp.tool
    async def look(self) -> str:
        """Look in the drawer."""
        return self.word


class Hidden(rp.Task):
    prompt: str = "What is in the drawer?"
    word: str

    def toolsets(self):
        return [Drawer(self.word)]

    @rp.reward
    async def length(self, trace: rp.Trace) -> float:
        return len(trace.last_reply)


class Drawers(rp.Taskset[Hidden]):
    words: tuple[str, ...] = ("key", "spoon", "broken")

    def load(self):
        return [Hidden(word=word) for word in self.words]


class StartOver(rp.Harness):
    """Its two calls do not join into one sequence."""

    async def run(self, context):
        for text in ("a", "bbb"):
            messages = [{"role": "user", "content": text}]
            await context.client.chat.completions.create(model=context.model, messages=messages)


def look_then_tell(request):
    if request.turn == 1:
        return calls(("look", {}))
    found = request.messages[-1]["content"]
    return refusal(400, "a bad day") if found == "broken" else found


def sampled_text(ids, mask):
    return bytes(i for i, sampled in zip(ids, mask, strict=True) if sampled and i < 256).decode()
