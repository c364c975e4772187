"""Ready-made graders. Each gives 1 or 0, and raises if the reference is unusable.

Each picks one answer from a reply without looking at the reference, so listing many gains nothing.
A reply is text, or a trace, which stands for its last reply and shows whether that was cut off.
"""

import functools
import importlib.util
import re
from collections.abc import Sequence
from string import ascii_uppercase

from rollpool.graders import letters
from rollpool.graders.blocks import code_block
from rollpool.graders.final_number import gives_number
from rollpool.graders.formulas import final_formula, unwrapped
from rollpool.graders.grade import Grade
from rollpool.graders.processes import Checker, check_call
from rollpool.graders.programs import code
from rollpool.graders.replies import Reply, boxed, spoken, tagged
from rollpool.graders.repositories import TEST_FILES, repository
from rollpool_protocol.errors import UsageError

__all__ = [
    "TEST_FILES",
    "Grade",
    "boxed",
    "choice",
    "code",
    "code_block",
    "exact",
    "math",
    "number",
    "regex",
    "repository",
    "spoken",
    "tagged",
]

_MOST_MATH_CHARS = 2000
_INTEGER = re.compile(r"0|-?[1-9][0-9]*+")
_equivalence = Checker("rollpool.graders.equivalence")
_patterns = Checker("rollpool.graders.patterns")


def exact(reply: Reply, answer: str) -> float:
    """Whether the reply is the answer, its thinking and surrounding whitespace aside."""
    wanted, said = _given(answer), spoken(reply).strip()
    whole = reply if isinstance(reply, str) else reply.last_reply
    return float(wanted == said or wanted == whole.strip())


def number(reply: Reply, answer: str | float, *, finished: bool = True) -> float:
    """Whether the reply's final number equals the answer exactly.

    A reply that is not `finished` must mark its answer: the number it breaks off at is none.
    """
    finished = finished and (isinstance(reply, str) or reply.stop_reason == "completed")
    return float(gives_number(reply, str(answer), finished))


def choice(reply: Reply, answer: str, choices: Sequence[str] = ()) -> float:
    """Whether the reply picks the letter `answer` alone, or the text of that one of `choices`."""
    letter = answer.strip().strip("().").upper()
    if letter not in list(ascii_uppercase[: len(choices) or None]):
        raise ValueError(f"the answer {answer[:60]!r} is not the letter of a choice, such as B")
    return float(letters.picked(reply, choices) == letter)


def regex(reply: Reply, pattern: str, *, timeout: float = 3) -> Grade:
    """Whether the whole reply matches, within `timeout` seconds of CPU time. This blocks."""
    check_call("regex", timeout)
    try:
        re.compile(pattern := _given(pattern))
    except re.error as error:
        raise ValueError(f"{pattern[:60]!r} is not a regular expression: {error}") from None
    if not (text := spoken(reply).strip()):
        return Grade(0)
    return _patterns.grade(text, pattern, timeout=timeout)


def math(reply: Reply, answer: str, *, timeout: float = 3) -> Grade:
    """Whether the reply's final answer is equivalent, within `timeout` seconds of CPU time.

    `answer` is LaTeX, or a worked solution that ends in a box. This blocks.
    """
    check_call("math", timeout)
    _require_math_verify()
    in_box = boxed(answer)
    wanted = _given(unwrapped(answer if in_box is None else in_box))
    given = unwrapped(final_formula(reply)[: 2 * _MOST_MATH_CHARS])
    if given == wanted or not 0 < len(given) <= _MOST_MATH_CHARS:
        return Grade(given == wanted)
    if _INTEGER.fullmatch(given) and _INTEGER.fullmatch(wanted):
        return Grade(0)
    return _equivalence.grade(given, wanted, timeout=timeout)


def _given(reference: str) -> str:
    if not reference.strip():  # It would reward an empty reply.
        raise ValueError("the answer is empty")
    return reference.strip()


@functools.cache
def _require_math_verify() -> None:
    if importlib.util.find_spec("math_verify") is None:
        raise UsageError("grading mathematics needs an extra: pip install 'rollpool[math]'")
