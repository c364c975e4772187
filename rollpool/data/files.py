"""The records of one file, each with the place that an error should name."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rollpool.data.columns import Maker, Pairs, tidy
from rollpool.data.jsonrows import json_records
from rollpool.data.tables import table_records
from rollpool_protocol.errors import UsageError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_BATCH_ROWS = 1024


class Part(NamedTuple):
    name: str
    size: int
    fetch: Callable[[], Path]


def format_of(name: str) -> str | None:
    name = name.lower()
    return next((s for s in SUFFIXES if name.removesuffix(".gz").endswith(s)), None)


def local(path: Path) -> Part:
    try:
        return Part(str(path), path.stat().st_size, lambda: path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def records(name: str, path: Path, maker: Maker[Any]) -> Iterator[tuple[str, Pairs]]:
    if (suffix := format_of(name)) is None:
        raise UsageError(
            f"cannot tell the format of {name}. Its name must end in one of {', '.join(SUFFIXES)}."
        )
    try:
        if suffix == ".parquet":
            yield from _parquet_records(name, path, maker)
            return
        read = table_records if suffix in (".csv", ".tsv") else json_records
        with _opened(name, path) as text:
            yield from read(name, text, maker)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {name}: {reason}.") from None


@contextmanager
def _opened(name: str, path: Path) -> Iterator[io.TextIOWrapper]:
    with gzip.open(path) if name.lower().endswith(".gz") else path.open("rb") as file:
        # UTF-8, -16 or -32; nothing in it is specific to JSON.
        encoding = json.detect_encoding(file.peek(4)[:4])
        with io.TextIOWrapper(file, encoding) as text:
            try:
                yield text
            except UnicodeDecodeError as error:
                file.seek(0)
                chunks = iter(lambda: file.read(1 << 16), b"")
                raise UsageError(
                    f"{name}, line {_undecodable_line(chunks, encoding)}: this is not "
                    f"{error.encoding.upper()} text. Save the file as UTF-8."
                ) from None


def _undecodable_line(chunks: Iterator[bytes], encoding: str) -> int:
    line = 1
    try:
        for text in codecs.iterdecode(chunks, encoding):
            line += text.count("\n")
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
    return line


def _parquet_records(name: str, path: Path, maker: Maker[Any]) -> Iterator[tuple[str, Pairs]]:
    import pyarrow  # Slow to import, and workers never need it.
    import pyarrow.parquet

    number = 0
    try:
        with path.open("rb") as raw:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            names = file.schema_arrow.names
            wanted = [column for column in names if maker.wants_all or tidy(column) in maker.names]
            for batch in file.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False):
                for place, column in enumerate(batch.columns):
                    if column.type == pyarrow.float32():  # Or 0.1 would be 0.10000000149.
                        exact = column.cast(pyarrow.string()).cast(pyarrow.float64())
                        batch = batch.set_column(place, batch.schema.names[place], exact)
                for record in batch.to_pylist():
                    number += 1
                    yield f"{name}, row {number}", [(key, record.get(key)) for key in names]
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            f"{name} cannot be read as Parquet ({error}). Download or export it again."
        ) from None
