"""Read prompts and answers from a JSONL, JSON, CSV, TSV or Parquet file."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rollpool.tasksets.numerals import only_number
from rollpool_protocol.errors import UsageError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_PROMPT_COLUMNS = ("prompt", "question", "problem")
_COLUMNS = (*_PROMPT_COLUMNS, "answer")
_NAME_THEM = (
    "Name the prompt's column 'prompt', 'question' or 'problem', and the answer's 'answer'."
)
_ROWS_ABOVE_HEADER = 20
_SPACE = re.compile(r"\s*+")

# Where a record is, as an error names it, and its (column, value) pairs.
_Record = tuple[str, Iterable[tuple[str, Any]]]


@dataclass(frozen=True, slots=True)
class Row:
    where: str
    prompt: str | list[dict[str, Any]]
    answer: str

    def numeric_answer(self) -> str:
        """The answer, or what follows the `####` of a worked solution, which must be a number."""
        answer = self.answer.rpartition("####")[2].strip()
        if only_number(answer) is None:
            raise UsageError(
                f"{self.where}: the answer {answer[:60]!r} is not one number. Write it like 18, "
                "-1,234.5 or 3/4, or end a worked solution with '#### 18'."
            )
        return answer


def read_rows(path: str | Path) -> list[Row]:
    """Read the whole file, so that a bad row is found before any model is called."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if suffix == ".parquet":
        records = _parquet_records(path, data)
    elif suffix in (".csv", ".tsv"):
        records = _table_records(path, _decode(path, data))
    elif suffix in SUFFIXES:
        records = _json_records(path, _decode(path, data))
    else:
        raise UsageError(
            f"cannot tell the format of {path}. Its name must end in one of {', '.join(SUFFIXES)}."
        )
    if not (rows := [_row(where, pairs) for where, pairs in records]):
        raise UsageError(f"{path} has no rows. Add at least one prompt with its answer.")
    return rows


def _decode(path: Path, data: bytes) -> str:
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32; nothing in it is specific to JSON.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. "
            "Save the file as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_records(path: Path, text: str) -> Iterator[_Record]:
    """Objects one after another or in one array, since `.json` and `.jsonl` get mixed up."""
    # Numbers stay as typed: 1.50 is not 1.5 to an exact match.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)

    def skip_space(position: int) -> int:
        space = _SPACE.match(text, position)
        return space.end() if space else position

    position, line, counted = skip_space(0), 1, 0
    if in_array := text.startswith("[", position):
        position = skip_space(position + 1)
    while position < len(text):
        if in_array and text[position] == "]" and skip_space(position + 1) == len(text):
            return
        line, counted = line + text.count("\n", counted, position), position
        where = f"{path}, line {line}"
        try:
            record, position = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = error if isinstance(error, json.JSONDecodeError) else "nested too deeply"
            raise UsageError(
                f"{where}: this row is not valid JSON ({reason}). Mend or remove it."
            ) from None
        if not isinstance(record, dict):
            raise UsageError(
                f'{where}: this row is not an object. Write it as {{"prompt": ..., "answer": ...}}.'
            )
        yield where, record.items()
        position = skip_space(position)
        if text.startswith(",", position):
            position = skip_space(position + 1)
    if in_array:
        raise UsageError(f"{path}, line {line}: the array is never closed. Is the file complete?")


def _table_records(path: Path, text: str) -> Iterator[_Record]:
    # The default limit, 128 kB a cell, is less than a long prompt.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    delimiter, header, above = _find_header(path, lines)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(
                f"{where}: this row's quotation marks do not pair up ({error}). Put the whole "
                "cell in quotation marks, and double those inside it."
            ) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(
                f"{where}: this row has {len(cells)} cells and the header has {len(header)}. "
                f"Put a cell that contains {delimiter!r} in quotation marks."
            )
        if any(cell.strip() for cell in cells):
            cells += [""] * (len(header) - len(cells))
            yield where, zip(header, map(str.strip, cells), strict=False)


def _find_header(path: Path, lines: list[str]) -> tuple[str, list[str], int]:
    """The delimiter, the header and its line: whichever split first shows the columns needed."""
    for number, line in enumerate(islice(lines, _ROWS_ABOVE_HEADER + 1), start=1):
        for delimiter in ",\t;|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = {_column(name) for name in header}
            if "answer" in names and not names.isdisjoint(_PROMPT_COLUMNS):
                while not header[-1].strip():  # Padding would hide a row that spills over.
                    header.pop()
                return delimiter, header, number
    first = next((line.strip() for line in lines if line.strip()), "")
    raise UsageError(f"{path}: found no header; the file begins {first[:80]!r}. {_NAME_THEM}")


def _parquet_records(path: Path, data: bytes) -> Iterator[_Record]:
    import pyarrow  # Slow to import, and workers never need it.
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        names = file.schema_arrow.names
        wanted = [name for name in names if _column(name) in _COLUMNS]
        records = file.read(columns=wanted, use_threads=False).to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            f"{path} cannot be read as Parquet ({error}). Download or export it again."
        ) from None
    for number, record in enumerate(records, start=1):
        yield f"{path}, row {number}", [(name, record.get(name)) for name in names]


def _column(name: str) -> str:
    return name.strip().lower()


def _row(where: str, pairs: Iterable[tuple[str, Any]]) -> Row:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if (column := _column(name)) in values and column in _COLUMNS:
            raise UsageError(f"{where}: two columns are called {column!r}. Rename one.")
        values[column] = value
    prompt_column = next((name for name in _PROMPT_COLUMNS if name in values), None)
    if prompt_column is None or "answer" not in values:
        raise UsageError(f"{where}: the columns are {list(values)[:20]}. {_NAME_THEM}")
    row = Row(where, _prompt(where, values[prompt_column]), _answer(where, values["answer"]))
    try:
        json.dumps([row.prompt, row.answer], ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{where}: this row holds something that is not text ({error}). Mend or remove it."
        ) from None
    return row


def _prompt(where: str, value: Any) -> str | list[dict[str, Any]]:
    if isinstance(value, str) and value.strip():
        return value
    if not value or isinstance(value, str):
        raise UsageError(f"{where}: the prompt is empty. Fill it in or remove the row.")
    if not isinstance(value, list) or not all(map(_is_message, value)):
        raise UsageError(
            f"{where}: the prompt is neither text nor chat messages. Write messages as "
            '[{"role": "user", "content": "..."}].'
        )
    # Parquet gives each message the fields of every other, as nulls.
    return [{key: item for key, item in m.items() if item is not None} for m in value]


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("role"), str)
        and (isinstance(value.get("content"), str | list) or bool(value.get("tool_calls")))
    )


def _answer(where: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise UsageError(
            f"{where}: the answer is not a single value. Write it as text or a number."
        )
    # An empty answer would reward an empty reply. NaN is how pandas leaves a cell empty.
    if value is None or value != value or not str(value).strip():
        raise UsageError(f"{where}: the answer is empty. Fill it in or remove the row.")
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()
