"""What a grader that has a deadline returns."""

from typing import Self


class Grade(float):
    """A score that also says whether checking ran out of time.

    When a reward returns one, the trace gets the metric `<reward>_timed_out`.
    """

    timed_out: bool

    def __new__(cls, score: float, *, timed_out: bool = False) -> Self:
        grade = super().__new__(cls, score)
        grade.timed_out = timed_out
        return grade
