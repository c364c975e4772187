"""The manual's examples, played as they are written."""

import re
import tomllib
from pathlib import Path

from seat_kit import by_model, play

import rollpool as rp

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def examples(page):
    names = {"__name__": "__main__"}
    exec("\n".join(blocks(page, "python")), names)
    return names


def test_the_conversations(pool, model):
    page = examples("conversations.md")
    model.script = by_model(m=["50", "many", "7"], u=["No.", "BYE"])
    assert play(pool, page["Guess"](secret=7), model.agent()).reward == 1
    (trace,) = pool.run(page["Support"](user=model.agent(model="u")), model.agent())
    assert (trace.reward, len(trace.calls)) == (1, 2)
    bids = iter("38")
    model.script = lambda _: next(bids)
    (trace,) = pool.run(page["SelfPlay"](), model.agent(tokens=True))
    assert [(s.seat, s.reward) for s in trace.samples()] == [("main", 0), ("rival", 1)]


def test_the_judges(pool, model):
    page = examples("judges.md")
    model.script = by_model(m="Eliot", j='{"correct": true}', i='{"1": true, "2": false}')
    (trace,) = pool.run(page["Trivia"](judge=model.agent(model="j")), model.agent())
    assert trace.reward == 1
    task = page["Repair"](prompt="Repair it.")
    assert play(pool, task, model.agent(), judge=model.agent(model="i")).reward == 0.5
    (rubric,) = blocks("judges.md", "toml")
    assert rp.Rubric(**tomllib.loads(rubric)).score([True, False, True]) == 0.25
