"""Runs in a grader process, since a pattern can backtrack for ever."""

import re


def prepare() -> None:
    pass


def check(reply: str, pattern: str) -> bool:
    return re.fullmatch(pattern, reply) is not None
