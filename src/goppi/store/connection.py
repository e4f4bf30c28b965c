"""Transactions on one SQLite file, safe beside other threads and processes.

SQLite before 3.51.3 can lose commits when a checkpoint starts just as another connection restarts
the WAL. So automatic checkpoints are off, and ours run while we hold the write lock.
"""

import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from goppi.core.errors import StoreError
from goppi.store import schema
from goppi.store.tables import T

LOCK_PATIENCE: float = 60  # Seconds.
_CHECKPOINT_BYTES = 8 * 2**20
_KEPT_WAL_BYTES = 4 * _CHECKPOINT_BYTES
_COMMIT_BYTES = 12 * 1024  # What a commit adds to the WAL besides its data, roughly.


class _Connection:
    """Used by one thread at a time, under `lock`, and opened whenever it is needed."""

    def __init__(self, path: Path | None, *pragmas: str) -> None:
        # Never created here, where the file would not be private.
        self._uri = f"{path.as_uri()}?mode=rw" if path else ":memory:"
        self._pragmas = pragmas
        self.lock = threading.Lock()
        self.db: sqlite3.Connection | None = None

    def open(self) -> sqlite3.Connection:
        if self.db is None:
            db = sqlite3.connect(self._uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
            try:
                for pragma in self._pragmas:
                    _when_free(db, f"PRAGMA {pragma}")
            except sqlite3.Error:
                db.close()
                raise
            self.db = db
        return self.db

    def close(self) -> None:
        if self.db:
            self.db.close()
            self.db = None


class Database:
    def __init__(self, path: Path | None) -> None:
        self.location = str(path or ":memory:")
        self._wal = path and Path(f"{path}-wal")
        self._writer = _Connection(
            path,
            "journal_mode = WAL",
            "synchronous = NORMAL",
            "wal_autocheckpoint = 0",
            f"journal_size_limit = {_KEPT_WAL_BYTES}",
        )
        self._reader = _Connection(path, f"busy_timeout = {LOCK_PATIENCE * 1000:.0f}") if path else self._writer
        weakref.finalize(self, _close, self._writer, self._reader)
        # Bytes since the last checkpoint. Short-lived processes never write enough, so they count what others left.
        self._unchecked = _size(self._wal)
        with self.reading() as db:
            version = schema.check(db, self.location)
        if version < len(schema.MIGRATIONS):
            with self.writing() as db:
                schema.migrate(db, self.location)

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self._reader.lock, self._explained("read"):
            return self._reader.open().execute(sql, values).fetchall()

    def change(self, sql: str, *values: Any, durable: bool = False) -> int:
        with self.writing(durable=durable) as db:
            return db.execute(sql, values).rowcount

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self.reading() as db:
            return work(db)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """One consistent view."""
        with self._reader.lock, self._explained("read"), self._reader.open() as db:
            db.execute("BEGIN")
            yield db

    @contextmanager
    def writing(self, *, durable: bool = False, size: int = 0) -> Iterator[sqlite3.Connection]:
        with self._writer.lock, self._explained("write"):
            db = self._writer.open()
            if self._unchecked + size > _CHECKPOINT_BYTES:
                self._checkpoint(db)
            self._unchecked += size + _COMMIT_BYTES
            if durable:
                _when_free(db, "PRAGMA synchronous = FULL")
            try:
                _when_free(db, "BEGIN IMMEDIATE")
                with db:
                    yield db
            finally:
                if durable:
                    _when_free(db, "PRAGMA synchronous = NORMAL")

    def begin_now(self, size: int) -> sqlite3.Connection | None:
        """Begin a write if nothing is in the way. Commit it, or not, and then call `end_now`."""
        writer = self._writer
        if self._unchecked + size > _CHECKPOINT_BYTES or not writer.lock.acquire(blocking=False):
            return None
        try:
            if writer.db:
                writer.db.execute("BEGIN IMMEDIATE")
                self._unchecked += size + _COMMIT_BYTES
                return writer.db
        except sqlite3.Error:
            pass
        writer.lock.release()
        return None

    def end_now(self, db: sqlite3.Connection) -> None:
        try:
            if db.in_transaction:
                db.rollback()
        finally:
            self._writer.lock.release()

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """Of a file only: a database in memory would be lost."""
        with self._writer.lock, self._reader.lock:
            self._writer.close()
            self._reader.close()
            yield

    def erase_freed(self) -> None:
        """Rewrite the file and empty the WAL, so that nothing is left of deleted rows."""
        with self._writer.lock, self._explained("compact"):
            db = self._writer.open()
            _when_free(db, "VACUUM")
            one_commit = 2 * db.execute("PRAGMA page_size").fetchone()[0]
            deadline = time.monotonic() + LOCK_PATIENCE
            # A commit that restarts the WAL cuts it to this limit. Any reader or other writer can thwart that.
            db.execute("PRAGMA journal_size_limit = 0")
            try:
                while True:
                    self._checkpoint(db)
                    _when_free(db, f"PRAGMA application_id = {schema.APPLICATION_ID}")
                    if _size(self._wal) < one_commit:
                        return
                    if time.monotonic() > deadline:
                        raise StoreError(f"Cannot compact the store {self.location}: another program keeps reading it.")
                    time.sleep(0.01)
            finally:
                db.execute(f"PRAGMA journal_size_limit = {_KEPT_WAL_BYTES}")

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(f"Cannot {verb} the store {self.location}: {error}.") from error

    def _checkpoint(self, writer: sqlite3.Connection) -> None:
        if self._wal:
            with self._reader.lock:  # First, or a long read here would hold up the writers of every process.
                reader = self._reader.open()
                reader.execute("PRAGMA schema_version").fetchall()  # Until it reads, it may not know of the WAL.
                _when_free(writer, "BEGIN IMMEDIATE")
                with writer:
                    reader.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._unchecked = 0


def _when_free(db: sqlite3.Connection, statement: str) -> None:
    """SQLite's own wait sleeps up to 100 ms at a time, in which busier processes starve a writer."""
    deadline, pause = time.monotonic() + LOCK_PATIENCE, 0.0005
    while True:
        try:
            db.execute(statement).fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(pause * 2, 0.005)


def _size(file: Path | None) -> int:
    try:
        return file.stat().st_size if file else 0
    except FileNotFoundError:
        return 0


def _close(*connections: _Connection) -> None:
    for connection in connections:
        if connection.lock.acquire(timeout=1):  # At exit, a thread may still be using it.
            connection.close()
            connection.lock.release()
