"""The journal: the broker's records in SQLite, written in group commits.

It holds only what is live, since a rollout's rows go when its trace is released.
"""

import os
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from rollpool_broker.effects import Erase, Write
from rollpool_broker.records import JobRecord, Record, RunRecord
from rollpool_broker.statefolder import MOUNTS, StateFolder
from rollpool_protocol.errors import PoolError, UsageError

FORMAT = 1
_PART_BITS = 24
_COMMITS = struct.Struct("<Q")
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (key INTEGER PRIMARY KEY, rank INTEGER, checksum INTEGER, body BLOB);
    CREATE TABLE commits (count INTEGER);
    INSERT INTO commits VALUES (0);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_RANKS: dict[type[Record], int] = {RunRecord: 0, JobRecord: 1}
_ROLLOUT_RANK = 2
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


class Journal:
    def __init__(self, folder: Path, mounts: Path = MOUNTS) -> None:
        self.folder = folder
        self._pending: list[Write | Erase] = []
        self._state = StateFolder(folder, mounts)
        try:
            with self._reading():
                self._db = self._open()
        except BaseException:
            self._state.close()
            raise

    def _open(self) -> sqlite3.Connection:
        path = self.folder / "journal.sqlite"
        # The log last: it holds whatever a checkpoint was moving while the database was copied.
        self._state.take_over([path.name, f"{path.name}-wal"])
        path.touch(0o600)
        db = sqlite3.connect(path, isolation_level=None)
        # Before the first read, so that the log's index is kept in this process and not in a mapped
        # file, which a shared file system cannot provide.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            raise UsageError(
                f"the journal in {self.folder} has format {version}, and this release reads up "
                f"to {FORMAT}. Upgrade rollpool, or give another --state folder."
            )
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute(f"PRAGMA journal_size_limit = {8 << 20}")
        if version == 0:
            db.executescript(_SCHEMA)
        elif (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        # SQLite drops the tail of a damaged write-ahead log without a word. The count shows it.
        self._commits: int = db.execute("SELECT count FROM commits").fetchone()[0]
        (known,) = _COMMITS.unpack(os.pread(self._state.lock, _COMMITS.size, 0).ljust(8, b"\0"))
        if self._commits < known:
            raise sqlite3.DatabaseError(f"its last {known - self._commits} commits are missing")
        return db

    def read(self) -> Iterator[tuple[int, Record]]:
        query = "SELECT key, checksum, body FROM records WHERE rank = ? ORDER BY key"
        with self._reading():
            for rank in range(_ROLLOUT_RANK + 1):
                for key, checksum, body in self._db.execute(query, (rank,)):
                    if not isinstance(body, bytes) or _checksum(key, body) != checksum:
                        raise sqlite3.DatabaseError(f"record {key} fails its checksum")
                    yield key >> _PART_BITS, _decode(body)

    def add(self, change: Write | Erase) -> None:
        self._pending.append(change)

    def commit(self) -> None:
        if not self._pending:
            return
        changes, self._pending = self._pending, []
        # Serials are not reused, so nothing is written for an owner after it is erased.
        erased = {change.owner for change in changes if isinstance(change, Erase)}
        latest = {
            change.owner << _PART_BITS | change.part: change.record
            for change in changes
            if isinstance(change, Write) and change.owner not in erased
        }
        spans = [(owner << _PART_BITS, (owner + 1) << _PART_BITS) for owner in erased]
        db = self._db
        try:
            db.execute("BEGIN")
            db.executemany("DELETE FROM records WHERE key >= ? AND key < ?", spans)
            db.executemany("REPLACE INTO records VALUES (?, ?, ?, ?)", map(_row, latest.items()))
            db.execute("UPDATE commits SET count = count + 1")
            db.execute("COMMIT")
            self._state.check_held()
            self._commits += 1
            os.pwrite(self._state.lock, _COMMITS.pack(self._commits), 0)
        except (sqlite3.Error, OSError) as error:
            raise self._unwritable(error) from None

    def shrink(self) -> None:
        """Give some of the space left by a burst back to the file system."""
        try:
            if self._db.execute("PRAGMA freelist_count").fetchone()[0] > 4096:
                self._db.executescript("PRAGMA incremental_vacuum(2048)")
            self._state.check_held()
        except (sqlite3.Error, OSError) as error:
            raise self._unwritable(error) from None

    def close(self) -> None:
        self._db.close()
        self._state.close()

    def _unwritable(self, error: Exception) -> PoolError:
        with suppress(OSError):
            self._state.check_held()  # The likelier cause, where it is so.
        return PoolError(
            f"cannot write the journal in {self.folder}: {error}. All that was acknowledged is "
            "safe. Free some disk space, and start the broker again with the same --state."
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError, TypeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise self._state.in_use() from None
            unwritable = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY)
            if isinstance(error, OSError) or code in unwritable:
                raise self._unwritable(error) from None
            raise PoolError(
                f"the journal in {self.folder} is damaged: {error}. Restore the folder from a "
                "copy, or move it aside to start empty; clients that are still running will "
                "submit their work again."
            ) from None


def _checksum(key: int, body: bytes) -> int:
    return zlib.crc32(body, key % 0xFFFFFFFB)


def _row(item: tuple[int, Record]) -> tuple[int, int, int, bytes]:
    key, record = item
    body = _encode(record)
    return key, _RANKS.get(type(record), _ROLLOUT_RANK), _checksum(key, body), body
