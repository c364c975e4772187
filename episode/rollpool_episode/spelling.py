"""Help with a mistyped name."""

from collections.abc import Collection


def nearest(word: str, known: Collection[str]) -> str:
    """A sentence to add to the error, if one of the known names is likely to be meant."""
    import difflib

    matches = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
