"""Each page's examples, taken from the page and run in order."""

import contextlib
import itertools
import json
import re
import shutil
from pathlib import Path

import pydantic
import pytest
from manual_pages import PAGES, Example, commands, examples
from manual_reader import Reader

import rollpool as rp
from support.hub import parquet, serve_datasets
from support.model import PausableModel, calls
from support.quiz import Question

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# What a page takes for granted: the files in `home`, the names in `given`, and these.
_A_RUN = "rollpool run questions.csv --model NAME --base-url URL --out runs/first\n"
_A_POOL = """
    rollpool broker --bind tcp://127.0.0.1:7420 --address-file pool/address
    rollpool worker --broker tcp://127.0.0.1:7420 --workers 1
"""
BEFORE = {
    "checking-tasks.md": _A_RUN,
    "live-page.md": _A_RUN + "cp -r runs/first runs/second",
    "ray-slurm-kubernetes.md": "mkdir pool" + _A_POOL,
    "pools.md": "mkdir pool" + _A_POOL,
    "traces.md": _A_RUN,
    "monitoring.md": _A_RUN,
}
DATASETS = {
    "openai/gsm8k": {"main/test-00000-of-00001.parquet": parquet(question="6*7", answer="#### 42")},
    "nlile/hendrycks-MATH-benchmark": {"test.parquet": parquet(problem="?", answer="42", level=5)},
}
# For the classes that a page defines and does not make.
FIELDS = {
    "prompt": "What is six times seven?",
    "answer": "42",
    "secret": 42,
    "wish": "a refund",
    "fix": "true",
    "rubric": ["It is true."],
    "code": "x = 1",
    "tests": "from solution import x",
}


@pytest.fixture
def model():
    with PausableModel() as server:
        yield server


def good_replies():
    """A script that earns a reward from every task in the manual."""
    bids = itertools.cycle("83")

    def script(request):
        said, last = str(request.messages), request.messages[-1]
        if last["role"] == "tool":
            return last["content"]
        if asked := re.search(r"What is (\d+) \+ 1", said):
            adding = calls(("add", {"a": int(asked[1]), "b": 1}))
            return adding if request.body.get("tools") else str(int(asked[1]) + 1)
        if "Buy milk" in said:
            return calls(("add", {"item": "milk"}))
        if "Bid one digit" in said:
            return next(bids)
        if "Say BYE" in said:
            return "BYE"
        if keys := re.findall(r'"(\w+)": true or false', request.messages[0]["content"]):
            return json.dumps(dict.fromkeys(keys, True))
        return "It is 42." if "in words" in said else "42"

    return script


class Varied(Question):
    @rp.reward
    async def place(self, trace: rp.Trace) -> float:
        return trace.rollout_index


class Many(rp.Taskset[Varied]):
    def load(self):
        return [Varied(id=number) for number in range(64)]


class Math(Many):
    pass


class Code(Many):
    pass


def given(model):
    return {
        "__name__": "__main__",
        "rp": rp,
        "agent": model.agent(),
        "task": Varied(),
        **dict.fromkeys(["taskset", "heldout"], Many()),
        "Quiz": Many,
        "Math": Math,
        "Code": Code,
        **dict.fromkeys(["train", "log", "push_weights"], lambda *_: None),
    }


class Seated(rp.Taskset[rp.Task]):
    judge: rp.Agent
    user: rp.Agent
    tools: tuple[rp.Toolset, ...] = ()

    def seats(self, agent):
        return {"judge": self.judge, "user": self.user, "rival": agent}

    def toolsets(self):
        return list(self.tools)


def try_out(thing, pool, model, agent):
    """A block that only defines something has not shown that it works."""
    seats = {"judge": model.agent(), "user": model.agent()}
    taskset, task = Seated(**seats), Question()
    if is_defined(thing, pydantic.BaseModel):
        needed = [name for name, field in thing.model_fields.items() if field.is_required()]
        thing = thing(**{name: (FIELDS | seats)[name] for name in needed})
    elif is_defined(thing, object):
        thing = thing()
    elif not isinstance(thing, rp.Agent | rp.Harness):
        return
    match thing:
        case rp.Agent():
            agent = thing
        case rp.Harness():
            agent = model.agent(harness=thing)
        case rp.Toolset(sandbox=rp.Sandbox()):

            class Owning(Question):
                def toolsets(self):
                    return [thing]

            task = Owning()
        case rp.Toolset():
            taskset.tools = (thing,)
        case rp.Taskset():
            taskset, task = thing, next(iter(thing.load()))
        case rp.Task():
            task = thing
        case _:
            return
    trace = pool.submit(taskset, task, agent).result(100)
    assert trace.error is None
    assert trace.reward > 0 or not trace.rewards, trace.messages
    if hasattr(task, "solution"):
        assert rp.debug(taskset, task).error is None


def is_defined(thing, base):
    return isinstance(thing, type) and issubclass(thing, base) and thing.__module__ == "__main__"


@pytest.mark.parametrize("page", [p for p in PAGES if any(e.is_run for e in examples(p))])
def test_a_page_works_as_it_is_written(page, model, cluster, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("home"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # As for a script that is run there.
    model.script = good_replies()
    pool = rp.Pool(workers=1, labels={"sandbox": "", "zone": "eu"}, resources={"gpu": 1})
    before = [Example("sh", command) for command in commands(BEFORE.get(page, ""))]
    with serve_datasets(DATASETS, tmp_path / "hub") as (_, env), contextlib.closing(pool):
        reader = Reader(model, cluster, env | {"JUDGE_KEY": "key"}, names := given(model))
        for example in filter(lambda example: example.is_run, [*before, *examples(page)]):
            names["pool"] = pool  # An earlier block may have closed one of its own.
            known = dict(names)
            reader.follow(example)
            new = {name: thing for name, thing in names.items() if thing is not known.get(name)}
            # A taskset tries the tasks and tools of its block with it.
            tasksets = [thing for thing in new.values() if is_defined(thing, rp.Taskset)]
            for thing in tasksets or new.values():
                try_out(thing, pool, model, names["agent"])
            for name in new:
                if name.startswith("test_"):
                    names[name]()
        assert not reader.unused
        assert {server.poll() for server in reader.servers} <= {None, 0}
