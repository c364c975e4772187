"""Makes and scores reasoning-gym's problems, in the forks of `forking/server.py`."""

import ast
import builtins
import difflib
import random
import resource
import signal
import sys
from typing import Any

_CPU_S, _WALL_S, _MEMORY_BYTES = 10, 120, 4 << 30  # For scoring one answer.
_BUILTINS = set(dir(builtins)) - {"abs", "pow"}


def _read_answers_as_data(scorer: Any, entry: dict[str, Any]) -> None:
    """Some scorers `eval` an answer, which could then name their own variable with the solution."""
    from sympy.parsing import sympy_parser

    def literal(source: str) -> Any:
        texts = [
            text for text in (entry["answer"], *entry["metadata"].values()) if type(text) is str
        ]
        return eval(source, {}) if source in texts else ast.literal_eval(source.strip())

    def formula(code: str, *names: Any, evaluate: Any = sympy_parser.eval_expr) -> Any:
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Attribute | ast.Lambda) or getattr(node, "id", 0) in _BUILTINS:
                raise ValueError("an answer is a formula, and no program")
        return evaluate(code, *names)

    vars(sys.modules[type(scorer).__module__])["eval"] = literal
    sympy_parser.eval_expr = formula


class Problems:
    def __init__(self, dataset: Any, utils: Any) -> None:
        self.dataset, self.utils = dataset, utils

    def make(self, index: int) -> dict[str, Any]:
        """An entry does not survive JSON, so a worker makes it again, and keeps it for `score`."""
        random.seed(self.dataset.seed + index)
        self.entry = entry = self.dataset[index]
        return {
            "prompt": entry["question"],
            "system_prompt": self.utils.SYSTEM_PROMPTS["default"],
            "answer": None if entry["answer"] is None else str(entry["answer"]),
        }

    def score(self, reply: str) -> float:
        signal.alarm(_WALL_S)
        signal.setitimer(signal.ITIMER_PROF, _CPU_S)
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        _read_answers_as_data(self.dataset, self.entry)
        try:
            return float(self.dataset.score_answer(self.utils.extract_answer(reply), self.entry))
        except Exception:  # Some scorers raise for an answer that they cannot parse.
            return 0.0


def start(dataset: str, options: dict[str, Any]) -> Problems:
    import reasoning_gym
    import reasoning_gym.utils

    if dataset not in (known := reasoning_gym.factory.DATASETS):
        near = difflib.get_close_matches(dataset, known, n=1)
        sys.exit(f"there is no such dataset.{f' Did you mean {near[0]!r}?' if near else ''}")
    try:
        return Problems(reasoning_gym.create_dataset(dataset, **options), reasoning_gym.utils)
    except (TypeError, ValueError, AssertionError) as error:
        sys.exit(f"its options are wrong: {error}")
