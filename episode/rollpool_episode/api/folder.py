"""A task's data files, which travel to the nodes as an archive that is named by its hash."""

import bisect
import functools
import hashlib
import itertools
import os
import re
import stat
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic_core import core_schema

from rollpool_protocol.errors import UsageError

PART_BYTES = 4 << 20
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_MTIME = 946684800  # The same for all files, so that a copy has the same hash. ZIP needs 1980 on.
_known: dict[str, "Folder"] = {}


class Folder:
    """A folder of the client's machine, as a field of a task.

    The task holds only a hash of its names and contents. `ignore` is given each relative path,
    with a `/` after a folder's, and says which to leave out.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, ignore: Callable[[str], bool] | None = None
    ) -> None:
        self._path, self._ignore = Path(os.path.abspath(path)), ignore

    @functools.cached_property
    def digest(self) -> str:
        """Its hash. The files are first read for this, since workers import the same code."""
        digest = _digest(self._listing())
        _known[digest] = self
        return digest

    @classmethod
    def _of(cls, digest: object) -> Self:
        if isinstance(digest, cls):
            return digest
        if not (isinstance(digest, str) and _DIGEST.fullmatch(digest)):
            raise ValueError("give an rp.Folder(path)")
        folder = cls.__new__(cls)
        vars(folder)["digest"] = digest
        return folder

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            cls._of,
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(
                str, return_schema=core_schema.str_schema(), when_used="json"
            ),
        )

    def __str__(self) -> str:
        return self.digest

    def __repr__(self) -> str:
        return f"Folder({str(vars(self).get('_path') or self.digest)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Folder) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, _: object) -> Self:
        return self  # A class's default is copied on workers too, which cannot read it.

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (self.digest,)

    def _listing(self) -> "tuple[_Entry, ...]":
        try:
            return tuple(self._walk(self._path))
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None

    def _follows(self, link: Path) -> bool:
        """Whether to take what a link leads to, in place of the link."""
        return False

    def _walk(self, folder: Path) -> "Iterator[_Entry]":
        for path in sorted(folder.iterdir()):
            about, name = path.lstat(), path.relative_to(self._path).as_posix()
            if self._ignore and self._ignore(name + "/" * stat.S_ISDIR(about.st_mode)):
                continue
            if stat.S_ISLNK(about.st_mode) and self._follows(path):
                about = path.stat()
            member = tarfile.TarInfo(name)
            member.mtime, member.mode = _MTIME, 0o755 if about.st_mode & 0o100 else 0o644
            if stat.S_ISREG(about.st_mode):
                member.size = about.st_size
            elif stat.S_ISDIR(about.st_mode):
                member.type = tarfile.DIRTYPE
            elif path.is_symlink():
                target = Path(os.path.realpath(path))
                if not target.is_relative_to(self._path.resolve()):
                    raise UsageError(f"{path} is a link that leads out of {self._path}")
                member.type = tarfile.SYMTYPE
                member.linkname = os.path.relpath(target, folder.resolve())
            else:
                raise UsageError(f"{path} is not a file, a folder or a link")
            header = member.tobuf(tarfile.GNU_FORMAT, "utf-8")
            yield _Entry(header, path, member.size, about.st_ctime_ns)
            if member.isdir():
                yield from self._walk(path)


class _Entry(NamedTuple):
    header: bytes
    path: Path
    size: int
    changed_ns: int


class _Archive:
    """A tar archive that can be read at any offset, and is never written out."""

    def __init__(self, entries: tuple[_Entry, ...]) -> None:
        self._pieces: list[bytes | Path] = []
        sizes = [0]
        for header, path, size, _ in entries:
            self._pieces += header, path, bytes(padding := -size % tarfile.BLOCKSIZE)
            sizes += len(header), size, padding
        self._pieces.append(bytes(tarfile.RECORDSIZE))
        self._starts = list(itertools.accumulate([*sizes, tarfile.RECORDSIZE]))

    def read(self, offset: int) -> bytes:
        """`PART_BYTES` from there, or fewer at the end."""
        parts, end = [], min(offset + PART_BYTES, self._starts[-1])
        while offset < end:
            place = bisect.bisect_right(self._starts, offset) - 1
            skip, size = offset - self._starts[place], min(end, self._starts[place + 1]) - offset
            if isinstance(piece := self._pieces[place], bytes):
                parts.append(piece[skip : skip + size])
            else:
                with piece.open("rb") as file:
                    file.seek(skip)
                    parts.append(file.read(size))
            offset += size
        return b"".join(parts)


@functools.lru_cache(maxsize=16)  # Many tasks may name one large folder.
def _digest(entries: tuple[_Entry, ...]) -> str:
    archive, total = _Archive(entries), hashlib.sha256()
    for offset in itertools.count(0, PART_BYTES):
        total.update(part := archive.read(offset))
        if len(part) < PART_BYTES:
            break
    return f"sha256:{total.hexdigest()}"


@functools.lru_cache(maxsize=16)
def _archive(folder: Folder, path: Path) -> _Archive:
    return _Archive(folder._listing())


def read_part(digest: str, offset: int) -> tuple[bytes, str]:
    """A part of the archive of a folder that this process has hashed, or why it cannot be had."""
    if (folder := _known.get(digest)) is None:
        return b"", "the client has no such rp.Folder. Make the task with its taskset's load()"
    try:
        return _archive(folder, folder._path).read(offset), ""
    except (OSError, UsageError) as error:
        return b"", str(error)
