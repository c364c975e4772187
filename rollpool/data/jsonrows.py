"""Objects one after another or in one array, since `.json` and `.jsonl` get mixed up."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from rollpool.data.columns import Maker, Pairs, tidy
from rollpool_protocol.errors import UsageError

CHUNK_CHARS = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*+")  # Joined files keep their byte-order marks.
_LONGEST_TOKEN = 16  # An error this close to the end of what has been read may be no error.
# Numbers stay as typed: 1.50 is not 1.5 to an exact match.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


class _Window:
    """The part of a file that is being parsed."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._position, self.line = file, "", 0, 1

    def next_character(self) -> str:
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._move_to(space.end())
            if self._position < len(self._text) or not self._extend():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        if found := self.next_character() == character:
            self._position += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut = "Unterminated" in error.msg or error.pos > len(self._text) - _LONGEST_TOKEN
                line = self.line + self._text.count("\n", self._position, error.pos)
                if not (cut and self._extend()):
                    raise ValueError(f"{error.msg.removesuffix(' at')}, in line {line}") from None
            except RecursionError:
                raise ValueError("nested too deeply") from None
            else:
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        more = self._file.read(max(CHUNK_CHARS, len(self._text) - self._position))
        self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def json_records(name: str, file: TextIO, maker: Maker[Any]) -> Iterator[tuple[str, Pairs]]:
    window = _Window(file)
    in_array = window.skip("[")
    number = last_line = 0
    while window.next_character():
        if in_array and window.skip("]"):
            if window.next_character():
                raise UsageError(f"{name}, line {window.line}: there is more after the array.")
            return
        number += 1
        where = f"{name}, line {window.line}" + f", row {number}" * (window.line == last_line)
        last_line = window.line
        try:
            record = window.value()
        except UnicodeDecodeError:
            raise
        except ValueError as error:
            raise UsageError(
                f"{where}: this row is not valid JSON ({error}). Mend or remove it."
            ) from None
        if number == 1 and (rows := _wrapped_rows(record, maker)) and not window.next_character():
            for place, row in enumerate(rows, start=1):
                yield _record(f"{name}, row {place}", row)
        else:
            yield _record(where, record)
        window.skip(",")
    if in_array:
        raise UsageError(f"{name}, line {last_line}: the array is never closed. Is it complete?")


def _record(where: str, record: object) -> tuple[str, Pairs]:
    if not isinstance(record, dict):
        raise UsageError(
            f'{where}: this row is not an object. Write it as {{"prompt": ..., "answer": ...}}.'
        )
    return where, record.items()


def _wrapped_rows(record: object, maker: Maker[Any]) -> list[Any]:
    """The rows of a file such as {"version": 1, "data": [...]}, if there is one such list."""

    def is_row(value: object) -> bool:
        return isinstance(value, dict) and maker.fits([*map(tidy, value)])

    if not isinstance(record, dict) or is_row(record):
        return []
    lists = [value for value in record.values() if isinstance(value, list) and value]
    found = [value for value in lists if is_row(value[0])]
    return found[0] if len(found) == 1 else []
