import pytest

from rollpool.tasksets.calculator import calculate


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        (" (3 + 4) * 12 ", "84"),
        ("0.1 + 0.2", "0.3"),
        ("36 / 2", "18"),
        ("1 / 3 * 3", "1"),
        ("-7 // 2", "-4"),
        ("7 % 4", "3"),
        ("2 ^ 10", "1024"),
        ("2 ** -2", "0.25"),
        ("6 \N{MULTIPLICATION SIGN} 7", "42"),
    ],
)
def test_arithmetic_is_exact(expression: str, result: str) -> None:
    assert calculate(expression) == result


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        *[(text, "use only numbers") for text in ("", "1 +", "abs(1)", "x", "(1).real", "'a' * 9")],
        *[(text, "use only numbers") for text in ("True", "1j", "1 << 9", "1,000", "(" * 250)],
        *[(text, "too large") for text in ("9**9**9**9", "1e999", "0.1**9999", "9**300 * 9**300")],
        ("1 / 0", "division by zero"),
        ("0 ** -1", "division by zero"),
        ("2 ** 0.5", "whole number"),
        ("1+" * 1000 + "1", "characters"),
    ],
)
def test_anything_else_is_refused_with_the_reason(expression: str, reason: str) -> None:
    with pytest.raises(ValueError, match=reason):
        calculate(expression)
