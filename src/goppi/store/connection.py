"""Transactions on one SQLite file, safe beside other threads and processes.

SQLite before 3.51.3 can lose commits when a checkpoint starts just as another connection restarts
the WAL. So automatic checkpoints are off, and ours run while we hold the write lock.
"""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from goppi.core.errors import StoreError
from goppi.store import schema

LOCK_PATIENCE = 60  # Seconds.
_CHECKPOINT_BYTES = 8 * 2**20
_COMMIT_BYTES = 12 * 1024  # What a commit adds to the WAL besides its data, roughly.


class Database:
    def __init__(self, path: Path | None) -> None:
        self.location = str(path or ":memory:")
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock() if path else self._write_lock
        self._unchecked = 0  # Bytes written since the last checkpoint.
        self.writer = _connect(self.location, timeout=0)
        self._reader = _connect(self.location, timeout=LOCK_PATIENCE) if path else self.writer
        weakref.finalize(self, _close, os.getpid(), (self._write_lock, self.writer), (self._read_lock, self._reader))
        with self.reading() as db:
            version = schema.check(db, self.location)
        if path:
            self._when_free("PRAGMA journal_mode = WAL")
            self._when_free("PRAGMA synchronous = NORMAL")
            self.writer.execute("PRAGMA wal_autocheckpoint = 0")
            self.writer.execute(f"PRAGMA journal_size_limit = {4 * _CHECKPOINT_BYTES}")
            # Short-lived processes never write enough to checkpoint, so they count what others left.
            wal = Path(f"{path}-wal")
            self._unchecked = wal.stat().st_size if wal.exists() else 0
        if version < len(schema.MIGRATIONS):
            with self.writing() as db:
                schema.migrate(db, self.location)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """One consistent view."""
        with self._read_lock, self.explained("read"), self._reader:
            self._reader.execute("BEGIN")
            yield self._reader

    @contextmanager
    def writing(self, *, durable: bool = False, size: int = 0) -> Iterator[sqlite3.Connection]:
        with self._write_lock, self.explained("write"):
            if self._unchecked > _CHECKPOINT_BYTES:
                self._checkpoint()
            self._unchecked += size + _COMMIT_BYTES
            if durable:
                self._when_free("PRAGMA synchronous = FULL")
            try:
                self._when_free("BEGIN IMMEDIATE")
                with self.writer:
                    yield self.writer
            finally:
                if durable:
                    self._when_free("PRAGMA synchronous = NORMAL")

    def begin_now(self, size: int) -> bool:
        """Begin a write if nothing is in the way. Follow with `with database.writer`, and then `end_now`."""
        if self._unchecked + size > _CHECKPOINT_BYTES or not self._write_lock.acquire(blocking=False):
            return False
        try:
            self.writer.execute("BEGIN IMMEDIATE")
        except sqlite3.Error:
            self._write_lock.release()
            return False
        self._unchecked += size + _COMMIT_BYTES
        return True

    def end_now(self) -> None:
        self._write_lock.release()

    def erase_freed(self) -> None:
        """Overwrite what deleted rows left in the file and in the WAL."""
        with self._write_lock, self.explained("write"):
            self._when_free("VACUUM")
            self._checkpoint()
            # The WAL is cut to this limit when a commit restarts it.
            self.writer.execute("PRAGMA journal_size_limit = 0")
            self._when_free(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")
            self.writer.execute(f"PRAGMA journal_size_limit = {4 * _CHECKPOINT_BYTES}")

    @contextmanager
    def explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(f"Cannot {verb} the store {self.location}: {error}.") from error

    def _checkpoint(self) -> None:
        if self._reader is not self.writer:
            self._when_free("BEGIN IMMEDIATE")
            with self.writer, self._read_lock:
                self._reader.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._unchecked = 0

    def _when_free(self, statement: str) -> None:
        """SQLite's own wait sleeps up to 100 ms at a time, in which busier processes starve a writer."""
        deadline, pause = time.monotonic() + LOCK_PATIENCE, 0.0005
        while True:
            try:
                self.writer.execute(statement).fetchall()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(pause * 2, 0.005)


def _connect(location: str, timeout: float) -> sqlite3.Connection:
    return sqlite3.connect(location, timeout=timeout, isolation_level=None, check_same_thread=False)


_inherited: list[object] = []


def _close(pid: int, *connections: "tuple[threading.Lock, sqlite3.Connection]") -> None:
    if pid != os.getpid():
        _inherited.append(connections)  # A forked child must not close its parent's connections.
        return
    for lock, db in connections:
        if lock.acquire(timeout=1):
            db.close()
            lock.release()
