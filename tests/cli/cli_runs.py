"""Running `rollpool run` in a test's own folder."""

import json

from support.processes import ROLLPOOL, rollpool

QUIZ = """\
import rollpool as rp

class Question(rp.Task):
    @rp.reward(weight=2)
    def exact(self, trace: rp.Trace) -> float:
        return float(trace.last_reply == "42")

    @rp.metric
    def length(self, trace: rp.Trace) -> float:
        return len(trace.last_reply)

class Quiz(rp.Taskset[Question]):
    size: int = 6

    def load(self):
        return [Question(prompt=str(index)) for index in range(self.size)]
"""


class Runs:
    def __init__(self, folder, url, broker=None):
        self.folder, self.out = folder, folder / "out"
        self.url, self.broker = url, broker
        (folder / "quiz.py").write_text(QUIZ)

    def run(self, *flags, taskset="quiz.py:Quiz", **options):
        return rollpool("run", taskset, *self._flags(), *flags, cwd=self.folder, **options)

    def command(self, *flags):
        return [*ROLLPOOL, "run", "quiz.py:Quiz", *self._flags(), *flags]

    def _flags(self):
        pool = f"--broker={self.broker}" if self.broker else "--workers=1"
        return ["--model=m", f"--base-url={self.url}", pool, "--out=out"]

    def written(self):
        path = self.out / "traces.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def lines(self):
        text = (self.out / "traces.jsonl").read_text("utf-8")
        return [json.loads(line, parse_constant=_refuse) for line in text.splitlines()]

    def indexes(self):
        return sorted(line["task_index"] for line in self.lines())

    def summary(self):
        return json.loads((self.out / "summary.json").read_text(), parse_constant=_refuse)


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


def hold_from(model, first):
    """Tasks from this index on wait until the gate is opened."""
    gate = model.gate()

    async def script(request):
        if int(request.prompt) >= first:
            await gate.wait()
        return "42"

    model.script = script
    return gate
