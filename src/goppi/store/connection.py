"""Transactions on one SQLite file, safe beside other threads and processes.

SQLite before 3.51.3 can lose commits when a checkpoint starts just as another connection restarts
the WAL. So automatic checkpoints are off, and ours run while we hold the write lock.
"""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from goppi.core.errors import StoreError
from goppi.store import locks, schema
from goppi.store.locks import FileLocks
from goppi.store.tables import T

LOCK_PATIENCE: float = 60  # Seconds.
_READERS_PATIENCE = 0.05  # How long a checkpoint keeps writers waiting for readers to finish.
_CHECKPOINT_BYTES = 8 * 2**20
_KEPT_WAL_BYTES = 4 * _CHECKPOINT_BYTES
_COMMIT_BYTES = 12 * 1024  # What a commit adds to the WAL besides its data, roughly.
_WRITER_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = NORMAL",
    "wal_autocheckpoint = 0",
    "secure_delete = ON",  # Not every build of SQLite has this by default, and pruning relies on it.
    f"journal_size_limit = {_KEPT_WAL_BYTES}",
)


class _Connections:
    """A connection for reading and one for writing, with the locks that keep their files in place."""

    def __init__(self, path: Path | None, read_only: bool) -> None:
        self._path = path
        self._inodes: dict[str, int] = {}
        self._opened = ExitStack()
        self._index_locks = FileLocks(None)
        self.locks = FileLocks(None)
        try:
            if path:
                self._open_file(path, read_only)
            else:
                self.reader = self.writer = self._connect(":memory:")
        except BaseException:
            self._close_in_order()
            raise

    def missing_file(self) -> str | None:
        """One of the open files that is no longer at its path."""
        for path, inode in self._inodes.items():
            try:
                if os.stat(path).st_ino != inode:
                    return path
            except (FileNotFoundError, NotADirectoryError):
                return path
        return None

    def close(self) -> None:
        if self.missing_file() == str(self._path):
            # SQLite leaves the WAL of a moved file behind, and would apply it to the next file of that name.
            with suppress(OSError, sqlite3.Error), self.locks.holding(locks.WRITING, "exclusive", 1):
                self.writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        # The last connection folds the WAL into the file and deletes it. Nobody may open the store meanwhile.
        if self.locks.take(locks.OPENING, "exclusive", _READERS_PATIENCE):
            self.locks.release(locks.DATABASE_IN_USE)
        self._close_in_order()

    def _open_file(self, path: Path, read_only: bool) -> None:
        if os.access(path, os.W_OK):  # A process that cannot write has nothing to lose.
            self.locks = FileLocks(path)
        with self.locks.holding(locks.OPENING, "exclusive", LOCK_PATIENCE):
            file = path.stat()
            self._inodes[str(path)] = file.st_ino
            if self.locks.work and not file.st_size:
                # A process that still has a deleted store open would otherwise share its index with this new one.
                Path(f"{path}-shm").unlink(missing_ok=True)
            schema.check_file(path)
            uri = f"{path.as_uri()}?mode=rw"  # Never created here, where the file would not be private.
            self.writer = self._connect(uri, *(["query_only = ON"] if read_only else _WRITER_PRAGMAS))
            # Only its first read makes a connection open the WAL.
            self.reader = self._connect(uri, f"busy_timeout = {LOCK_PATIENCE * 1000:.0f}", "schema_version")
            if self.reader.execute("PRAGMA journal_mode").fetchall() == [("wal",)]:
                self._keep_wal(path)

    def _keep_wal(self, path: Path) -> None:
        self._inodes[f"{path}-wal"] = os.stat(f"{path}-wal").st_ino
        self._inodes[f"{path}-shm"] = os.stat(f"{path}-shm").st_ino
        if self.locks.work:
            self._index_locks = FileLocks(Path(f"{path}-shm"))
        for file, span in (self.locks, locks.DATABASE_IN_USE), (self._index_locks, locks.INDEX_IN_USE):
            if not file.take(span, "shared", LOCK_PATIENCE):
                raise sqlite3.OperationalError("database is locked")

    def _connect(self, uri: str, *pragmas: str) -> sqlite3.Connection:
        db = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
        self._opened.callback(db.close)
        for pragma in pragmas:
            _when_free(db, f"PRAGMA {pragma}")
        return db

    def _close_in_order(self) -> None:
        self._opened.close()
        self._index_locks.close()
        self.locks.close()


class _File:
    """Opens its connections when they are needed, and refuses once the file is not the one that it first opened."""

    def __init__(self, path: Path | None, read_only: bool) -> None:
        self._path, self._read_only = path, read_only
        self._inode = path and path.stat().st_ino
        self.known_lost: str | None = None
        self._opening = threading.Lock()
        self.write_lock = threading.Lock()
        self.read_lock = threading.Lock() if path else self.write_lock
        self.connections: _Connections | None = None

    def lost(self) -> str | None:
        """The file of the store that has been removed or replaced, if one has."""
        if connections := self.connections:
            self.known_lost = self.known_lost or connections.missing_file()
        elif self._path and not (self._path.exists() and self._path.stat().st_ino == self._inode):
            self.known_lost = self.known_lost or str(self._path)
        return self.known_lost

    def open(self) -> _Connections:
        """The caller holds one of the two locks."""
        if lost := self.lost():
            raise StoreError(
                f"Cannot use the store {self._path}: {Path(lost).name} was removed or replaced while this process had"
                " it open. Restart the process."
            )
        with self._opening:
            self.connections = self.connections or _Connections(self._path, self._read_only)
            return self.connections

    @contextmanager
    def closed(self, patience: float = -1) -> Iterator[None]:
        with ExitStack() as held:
            for lock in dict.fromkeys([self.write_lock, self.read_lock]):
                if not lock.acquire(timeout=patience):
                    break
                held.callback(lock.release)
            else:
                if connections := self.connections:
                    with suppress(OSError):
                        self.lost()  # Once the file is closed, a new one may get its inode.
                    self.connections = None
                    connections.close()
            yield

    def close(self) -> None:
        with self.closed(patience=1):  # At exit, a thread may still be using it.
            pass


class Database:
    def __init__(self, path: Path | None, *, read_only: bool = False) -> None:
        """With `read_only`, a file in an older format is left in that format."""
        self.location = str(path or ":memory:")
        self._wal = path and Path(f"{path}-wal")
        self._file = _File(path, read_only)
        weakref.finalize(self, self._file.close)
        # Bytes since the last checkpoint. Short-lived processes never write enough, so they count what others left.
        self._unchecked = _size(self._wal)
        self._file.open()
        with self.reading() as db:
            version = schema.check(db, self.location)
        if version < len(schema.MIGRATIONS) and not (read_only and version):
            with self.writing(durable=True) as db:
                schema.migrate(db, self.location)

    @property
    def is_lost(self) -> bool:
        return self._file.lost() is not None

    @property
    def keeps_its_locks(self) -> bool:
        """Whether this process may open and close the file by other means."""
        with self._file.read_lock, self._explained("read"):
            return self._file.open().locks.work

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self._reader() as db:
            return db.execute(sql, values).fetchall()

    def change(self, sql: str, *values: Any, durable: bool = False) -> int:
        with self.writing(durable=durable) as db:
            return db.execute(sql, values).rowcount

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self.reading() as db:
            return work(db)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """One consistent view."""
        with self._reader() as db, db:
            db.execute("BEGIN")
            yield db

    @contextmanager
    def writing(self, *, durable: bool = False, size: int = 0) -> Iterator[sqlite3.Connection]:
        with self._file.write_lock, self._explained("write"):
            connections = self._file.open()
            if self._unchecked + size > _CHECKPOINT_BYTES:
                self._checkpoint(connections)
            self._unchecked += size + _COMMIT_BYTES
            db = connections.writer
            if durable:
                _when_free(db, "PRAGMA synchronous = FULL")
            try:
                with _transaction(connections):
                    yield db
            finally:
                if durable:
                    _when_free(db, "PRAGMA synchronous = NORMAL")
            if durable:
                self._file.open()  # The file may have gone while we waited for the lock or the disk.

    def begin_now(self, size: int, *, check_files: bool) -> sqlite3.Connection | None:
        """Begin a write if nothing is in the way. Commit it, or not, and then call `end_now`.

        Every other read and write checks that the files are still in place. That would slow the many small commits.
        """
        file = self._file
        if self._unchecked + size > _CHECKPOINT_BYTES or not file.write_lock.acquire(blocking=False):
            return None
        try:
            connections, lost = file.connections, file.lost() if check_files else file.known_lost
            if connections and not lost and connections.locks.take(locks.WRITING, "exclusive"):
                connections.writer.execute("BEGIN IMMEDIATE")
                self._unchecked += size + _COMMIT_BYTES
                return connections.writer
        except (OSError, sqlite3.Error):
            pass  # `writing` will try again and say what is wrong.
        self._unlock_writer()
        return None

    def end_now(self, db: sqlite3.Connection) -> None:
        try:
            if db.in_transaction:
                db.rollback()
        finally:
            self._unlock_writer()

    def disconnected(self) -> AbstractContextManager[None]:
        """Of a file only: a database in memory would be lost."""
        return self._file.closed()

    def close(self) -> None:
        self._file.close()

    def checkpoint(self) -> None:
        """After a write whose size was not known beforehand."""
        with self._file.write_lock, self._explained("write"):
            self._checkpoint(self._file.open())

    def with_empty_wal(self, work: Callable[[], object] = lambda: None) -> None:
        """Move all of the WAL into the file, do `work` while nobody else reads or writes, and then cut the WAL."""
        deadline = time.monotonic() + LOCK_PATIENCE
        while not self._try_with_empty_wal(work):
            if time.monotonic() > deadline:
                raise StoreError(f"Cannot erase from the store {self.location}: another program keeps reading it.")
            time.sleep(2 * _READERS_PATIENCE)  # Writers have their turn meanwhile.

    def rewrite(self) -> None:
        """Make the whole file anew. Other writers wait until that is done."""
        with self._file.write_lock, self._explained("rewrite"):
            connections = self._file.open()
            with connections.locks.holding(locks.WRITING, "exclusive", LOCK_PATIENCE):
                _when_free(connections.writer, "VACUUM")

    def _try_with_empty_wal(self, work: Callable[[], object]) -> bool:
        with self._file.write_lock, self._explained("erase from"):
            connections = self._file.open()
            db = connections.writer
            with self._alone(connections) as is_alone:
                if not is_alone:
                    return False
                with _sqlite_transaction(db):
                    if not _fold_wal(connections):
                        return False
                    work()
                # A commit that restarts the WAL cuts it to this limit. It also makes others drop their cached pages.
                db.execute("PRAGMA shrink_memory")
                db.execute("PRAGMA journal_size_limit = 0")
                try:
                    _when_free(db, f"PRAGMA application_id = {schema.APPLICATION_ID}")
                finally:
                    db.execute(f"PRAGMA journal_size_limit = {_KEPT_WAL_BYTES}")
                self._unchecked = 0
                one_commit: int = 2 * db.execute("PRAGMA page_size").fetchone()[0]
                return _size(self._wal) < one_commit

    def _checkpoint(self, connections: _Connections) -> None:
        if self._wal:
            with self._alone(connections) as is_alone:
                if is_alone:
                    with _sqlite_transaction(connections.writer):
                        _fold_wal(connections)
        self._unchecked = 0

    @contextmanager
    def _alone(self, connections: _Connections) -> Iterator[bool]:
        """Keeps out the writers of every process, and says whether their readers are kept out too."""
        # The read lock comes first, or a long read here would hold up the writers of every process.
        with self._file.read_lock, connections.locks.holding(locks.WRITING, "exclusive", LOCK_PATIENCE):
            try:
                yield connections.locks.take(locks.READING, "exclusive", _READERS_PATIENCE)
            finally:
                connections.locks.release(locks.READING)

    @contextmanager
    def _reader(self) -> Iterator[sqlite3.Connection]:
        with self._file.read_lock, self._explained("read"):
            connections = self._file.open()
            with connections.locks.holding(locks.READING, "shared", LOCK_PATIENCE):
                yield connections.reader

    def _unlock_writer(self) -> None:
        try:
            if connections := self._file.connections:
                connections.locks.release(locks.WRITING)
        finally:
            self._file.write_lock.release()

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise StoreError(f"Cannot {verb} the store {self.location}: {cause}.") from error


@contextmanager
def _transaction(connections: _Connections) -> Iterator[None]:
    with connections.locks.holding(locks.WRITING, "exclusive", LOCK_PATIENCE), _sqlite_transaction(connections.writer):
        yield


@contextmanager
def _sqlite_transaction(db: sqlite3.Connection) -> Iterator[None]:
    _when_free(db, "BEGIN IMMEDIATE")
    with db:
        yield


def _fold_wal(connections: _Connections) -> bool:
    """Whether all of the WAL is now in the file."""
    ((is_busy, frames, folded),) = connections.reader.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    return not is_busy and frames == folded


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
