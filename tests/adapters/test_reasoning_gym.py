import json
import os
import subprocess

import pytest
from environments_kit import descendants, python_of

import rollpool as rp
from rollpool.adapters.reasoning_gym import ReasoningGym
from support.processes import rollpool, wait_until
from support.sandboxes import require_bubblewrap

pytestmark = pytest.mark.heavy

BY_ITSELF = """
import json, sys, reasoning_gym
dataset, replies = reasoning_gym.create_dataset(sys.argv[1], size=4, seed=7), {}
for n, entry in enumerate(dataset):
    answer = [entry["answer"], f"It is {entry['answer']}", "0", None][n]
    replies[entry["question"]] = answer, dataset.score_answer(answer, entry)
print(json.dumps(replies))
"""
FROM_THE_STACK = (
    "[f.f_locals['entry']['answer'] for f, _ in __import__('traceback').walk_stack("
    "__import__('sys')._getframe()) if 'entry' in f.f_locals][0]"
)


def gym(name, **settings):
    require_bubblewrap()
    return ReasoningGym(dataset=name, python=python_of("reasoning-gym"), **settings)


# With partial credit, with an entry that JSON would change, and with a question made from a set.
@pytest.mark.parametrize("name", ["spell_backward", "arc_agi", "ransom_note", "countdown"])
def test_questions_and_scores_are_its_own(pool, model, name):
    taskset, env = gym(name, size=4, seed=7), os.environ | {"PYTHONHASHSEED": "0"}
    own = json.loads(subprocess.check_output([taskset.python, "-c", BY_ITSELF, name], env=env))
    model.script = lambda r: f"<answer>{a}</answer>" if (a := own[r.prompt][0]) else "I pass."
    traces = list(pool.run(taskset, model.agent()))
    assert {t.task["prompt"]: t.reward for t in traces} == {q: s for q, (_, s) in own.items()}
    assert {t.reward for t in traces} > {1}


def test_scoring_is_in_a_sandbox(pool, model):
    assert list(pool.run(gym("leg_counting", size=1), model.agent()))
    assert any(process.name() == "bwrap" for process in descendants("leg_counting"))


def test_the_command_line_takes_its_options_and_leaves_no_process(tmp_path):
    python = gym("chain_sum").python
    flags = "--set", f"python={python}", "--set", "options.max_terms=2", "-n", 3
    done = rollpool("validate", "reasoning-gym:chain_sum", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    wait_until(lambda: not descendants("chain_sum"), "the end of its processes")


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("string_insertion", "oracle_answer"),
        ("polynomial_multiplication", f'S(eval("{FROM_THE_STACK}"))'),
    ],
)
def test_an_answer_cannot_read_the_solution_from_its_scorer(pool, model, name, answer):
    model.script = lambda request: f"<answer>{answer}</answer>"
    [trace] = pool.run(gym(name, size=1), model.agent())
    assert trace.reward == 0


@pytest.mark.parametrize(
    ("name", "answer"), [("prime_factorization", "x y"), ("n_queens", "__import__('os')._exit(1)")]
)
def test_an_answer_that_breaks_its_scorer_earns_nothing(pool, model, name, answer):
    model.script = lambda request: f"<answer>{answer}</answer>"
    traces = pool.run(gym(name, size=2), model.agent())
    assert [(trace.status, trace.reward) for trace in traces] == [("ok", 0)] * 2


def test_a_wrong_name_or_option_is_named(pool, model):
    with pytest.raises(rp.UsageError, match="Did you mean 'chain_sum'"):
        list(pool.run(gym("chain_sun"), model.agent()))
    with pytest.raises(rp.UsageError, match="max_therms"):
        list(pool.run(gym("chain_sum", options={"max_therms": 2}), model.agent()))
