import json
import pkgutil
import re
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from rollpool.tasksets import BUILT_IN
from rollpool.tasksets.arithmetic import Arithmetic
from rollpool.tasksets.calculator import Calculator
from rollpool.tasksets.datafile import DataFile
from rollpool.tasksets.gsm8k import GSM8K
from rollpool_protocol.errors import UsageError

GSM8K_TEST = Path(__file__).resolve().parents[3] / "shared" / "data" / "gsm8k-test.jsonl"


async def reward(task: Any, reply: str) -> float:
    return await task.correct(SimpleNamespace(last_reply=reply, stop_reason="completed"))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_is_listed_under_its_own_name(name: str) -> None:
    assert pkgutil.resolve_name(BUILT_IN[name]).name == name


@pytest.mark.skipif(not GSM8K_TEST.exists(), reason=f"GSM8K's test split is not at {GSM8K_TEST}")
async def test_every_gsm8k_solution_scores_on_its_problem_and_a_changed_one_does_not() -> None:
    solutions = [json.loads(line)["answer"] for line in GSM8K_TEST.read_bytes().splitlines()]
    tasks = GSM8K(path=GSM8K_TEST).load()
    assert len(tasks) == 1319
    for task, solution in zip(tasks, solutions, strict=True):
        assert await reward(task, solution) == 1, solution
        assert await reward(task, f"{solution}1") == 0, solution
        assert await reward(task, "") == 0


def test_gsm8k_names_the_line_of_an_answer_that_is_no_number(tmp_path: Path) -> None:
    path = tmp_path / "mine.csv"
    path.write_text("question,answer\nTwo and two?,4\nAnd then?,lots\n")
    with pytest.raises(UsageError, match=r"mine\.csv, line 3: the answer 'lots' is not one number"):
        GSM8K(path=path).load()


def test_arithmetic_depends_on_its_seed_alone() -> None:
    def prompts(**settings: Any) -> list[Any]:
        return [task.prompt for task in islice(Arithmetic(**settings).load(), 50)]

    assert prompts(seed=1) == prompts(seed=1, calculator=True) != prompts(seed=-1)


async def test_arithmetic_answers_follow_from_the_wording() -> None:
    for task in islice(Arithmetic().load(), 500):
        result, *others = map(int, re.findall(r"\d+", task.prompt))
        steps = re.findall("buys|gives away|boxes with|equally into", task.prompt)
        for step, n in zip(steps, others, strict=True):
            result = {
                "buys": result + n,
                "gives away": result - n,
                "boxes with": result * n,
                "equally into": result / n,
            }[step]
        assert result > 0
        assert await reward(task, f"That makes {result}.") == 1
        assert await reward(task, f"That makes {result + 1}.") == 0


def test_the_calculator_is_offered_only_when_asked_for() -> None:
    assert Arithmetic().toolsets() == []
    assert [type(toolset) for toolset in Arithmetic(calculator=True).toolsets()] == [Calculator]


@pytest.mark.parametrize(
    ("reply", "exact", "number"),
    [(" 007\n", 1, 1), ("7", 0, 1), ("Agent **007**", 0, 1), ("0070", 0, 0), ("", 0, 0)],
)
async def test_a_data_file_is_graded_exactly_unless_told_otherwise(
    tmp_path: Path, reply: str, exact: int, number: int
) -> None:
    path = tmp_path / "quiz.csv"
    path.write_text("prompt,answer\nWhich agent?,007\n")
    assert await reward(DataFile(path=path).load()[0], reply) == exact
    assert await reward(DataFile(path=path, grader="number").load()[0], reply) == number
