import io
import json
import os
import pkgutil
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow
import pyarrow.parquet
import pytest

from rollpool.tasksets import BUILT_IN
from rollpool.tasksets.arithmetic import Arithmetic
from rollpool.tasksets.calculator import Calculator
from rollpool.tasksets.datafile import DataFile
from rollpool.tasksets.gsm8k import GSM8K
from rollpool_protocol.errors import UsageError

GSM8K_TEST = Path(__file__).resolve().parents[3] / "shared" / "data" / "gsm8k-test.jsonl"
PROBLEM = {"question": "Ten crates hold 120 tins each. How many tins?", "answer": "x10\n#### 1,200"}


async def reward(task: Any, reply: str) -> float:
    return await task.correct(SimpleNamespace(last_reply=reply))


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


class Hub(BaseHTTPRequestHandler):
    """Serves the train split as the Hugging Face hub serves a file."""

    def do_GET(self) -> None:
        if self.path != "/datasets/openai/gsm8k/resolve/main/main/train-00000-of-00001.parquet":
            self.send_error(404)
            return
        file = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([PROBLEM]), file)
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"train"')
        self.send_header("Content-Length", str(file.tell()))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(file.getvalue())

    do_HEAD = do_GET


@pytest.fixture
def hub_port() -> Iterator[int]:
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def refusing_port() -> Iterator[int]:
    with socket.socket() as bound_but_not_listening:
        bound_but_not_listening.bind(("127.0.0.1", 0))
        yield bound_but_not_listening.getsockname()[1]


def load_from_hub(port: int, cache: Path) -> str:
    """In a process of its own, because the hub's library reads its settings once, on import."""
    script = (
        "from rollpool.tasksets.gsm8k import GSM8K, UsageError\n"
        "try: print([(task.prompt, task.answer) for task in GSM8K(split='train').load()])\n"
        "except UsageError as error: print(error)"
    )
    environment = {k: v for k, v in os.environ.items() if not re.match("(?i)hf_|.*_proxy", k)}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(cache)}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_gsm8k_comes_from_the_hub_and_then_from_its_cache(
    hub_port: int, refusing_port: int, tmp_path: Path
) -> None:
    expected = f"{[(PROBLEM['question'], '1,200')]}\n"
    assert load_from_hub(hub_port, tmp_path) == expected
    assert load_from_hub(refusing_port, tmp_path) == expected


def test_an_unreachable_hub_points_at_the_path_setting(refusing_port: int, tmp_path: Path) -> None:
    assert re.search("refused.*--set path=FILE", load_from_hub(refusing_port, tmp_path))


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
