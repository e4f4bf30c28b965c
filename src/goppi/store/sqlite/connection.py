"""Transactions on one SQLite file that other threads and processes use too.

SQLite before 3.51.3 can lose commits when a checkpoint starts just as another connection restarts the WAL. So automatic
checkpoints are off, and goppi runs its own while it has the write lock.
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
from goppi.store.sqlite import locks, schema
from goppi.store.sqlite.locks import FileLocks

LOCK_TIMEOUT: float = 60  # In seconds.
_READERS_TIMEOUT = 0.05  # A checkpoint waits this long for readers to finish. Writers wait meanwhile.
_CHECKPOINT_BYTES = 8 * 2**20
_KEPT_WAL_BYTES = 4 * _CHECKPOINT_BYTES
_COMMIT_BYTES = 12 * 1024  # A commit adds about this much to the WAL, besides its data.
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
        """The path of an open file that has been removed or replaced, if there is one."""
        for path, inode in self._inodes.items():
            try:
                if os.stat(path).st_ino != inode:
                    return path
            except FileNotFoundError, NotADirectoryError:
                return path
        return None

    def close(self) -> None:
        if self.missing_file() == str(self._path):
            # SQLite leaves the WAL of a moved file behind, and would apply it to the next file of that name.
            with suppress(OSError, sqlite3.Error), self.locks.locked(locks.WRITING, "exclusive", 1):
                self.writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        # The last connection to close moves the WAL into the file and deletes it. Nobody may open the store meanwhile.
        if self.locks.take(locks.OPENING, "exclusive", _READERS_TIMEOUT):
            self.locks.release(locks.DATABASE_IN_USE)
            self._index_locks.release(locks.INDEX_IN_USE)  # Newer versions of SQLite check this lock too.
        self._close_in_order()

    def _open_file(self, path: Path, read_only: bool) -> None:
        if os.access(path, os.W_OK):  # A process that cannot write has no commits to lose, so it needs no locks.
            self.locks = FileLocks(path)
        with self.locks.locked(locks.OPENING, "exclusive", LOCK_TIMEOUT):
            file = path.stat()
            self._inodes[str(path)] = file.st_ino
            if self.locks.are_supported and not file.st_size:
                # The store is new. A process that still has a deleted store open must not share this index with it.
                Path(f"{path}-shm").unlink(missing_ok=True)
            schema.check_file(path)
            uri = f"{path.as_uri()}?mode=rw"  # SQLite must not create the file, because it would not be private.
            self.writer = self._connect(uri, *(["query_only = ON"] if read_only else _WRITER_PRAGMAS))
            # A connection opens the WAL only at its first read, so this one reads `schema_version`.
            self.reader = self._connect(uri, f"busy_timeout = {LOCK_TIMEOUT * 1000:.0f}", "schema_version")
            if self.reader.execute("PRAGMA journal_mode").fetchall() == [("wal",)]:
                self._keep_wal(path)

    def _keep_wal(self, path: Path) -> None:
        """Stop other processes from deleting the WAL or resetting its index."""
        self._inodes[f"{path}-wal"] = os.stat(f"{path}-wal").st_ino
        self._inodes[f"{path}-shm"] = os.stat(f"{path}-shm").st_ino
        if self.locks.are_supported:
            self._index_locks = FileLocks(Path(f"{path}-shm"))
        for file, where in (self.locks, locks.DATABASE_IN_USE), (self._index_locks, locks.INDEX_IN_USE):
            if not file.take(where, "shared", LOCK_TIMEOUT):
                raise sqlite3.OperationalError("database is locked")

    def _connect(self, uri: str, *pragmas: str) -> sqlite3.Connection:
        db = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
        self._opened.callback(db.close)
        for pragma in pragmas:
            _execute_when_free(db, f"PRAGMA {pragma}")
        return db

    def _close_in_order(self) -> None:
        self._opened.close()
        self._index_locks.close()
        self.locks.close()


class _File:
    """Opens the connections when they are needed. It refuses once the file has been removed or replaced."""

    def __init__(self, path: Path | None, read_only: bool) -> None:
        self._path = path
        self._read_only = read_only
        self._inode = path and path.stat().st_ino
        self.known_lost: str | None = None
        self._opening = threading.Lock()
        self.write_lock = threading.Lock()
        self.read_lock = threading.Lock() if path else self.write_lock
        self.connections: _Connections | None = None

    def lost(self) -> str | None:
        """The path of a file of the store that has been removed or replaced, if there is one."""
        if connections := self.connections:
            self.known_lost = self.known_lost or connections.missing_file()
        elif self._path and not (self._path.exists() and self._path.stat().st_ino == self._inode):
            self.known_lost = self.known_lost or str(self._path)
        return self.known_lost

    def open(self) -> _Connections:
        """The caller must have `write_lock` or `read_lock`."""
        if lost := self.lost():
            raise StoreError(
                f"Cannot use the store {self._path}: {Path(lost).name} was removed or replaced while this process had"
                " it open. Restart the process."
            )
        with self._opening:
            self.connections = self.connections or _Connections(self._path, self._read_only)
            return self.connections

    @contextmanager
    def closed(self, timeout: float = -1) -> Iterator[None]:
        """Keep the connections closed inside the block. They stay open if a thread uses them beyond `timeout`."""
        with ExitStack() as acquired:
            for lock in dict.fromkeys([self.write_lock, self.read_lock]):  # In memory, the two are the same lock.
                if not lock.acquire(timeout=timeout):
                    break
                acquired.callback(lock.release)
            else:
                if connections := self.connections:
                    with suppress(OSError):
                        self.lost()  # Check now, because a new file may get the inode once this one is closed.
                    self.connections = None
                    connections.close()
            yield

    def close(self) -> None:
        with self.closed(timeout=1):  # At exit, a thread may still be using a connection.
            pass


class SqliteDatabase:
    def __init__(self, path: Path | None, *, read_only: bool = False) -> None:
        """With `read_only`, a file in an older format is left in that format."""
        self.location = str(path or ":memory:")
        self.is_a_file = path is not None
        self._wal = path and Path(f"{path}-wal")
        self._file = _File(path, read_only)
        weakref.finalize(self, self._file.close)
        # This estimates the bytes since the last checkpoint. It starts with what other processes wrote, because
        # short-lived processes would never reach a checkpoint alone.
        self._wal_bytes = _size(self._wal)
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
    def has_file_locks(self) -> bool:
        """If so, this process can open and close the file outside SQLite and still keep its locks."""
        with self._file.read_lock, self._explain_errors("read"):
            return self._file.open().locks.are_supported

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self._reader() as db:
            return db.execute(sql, values).fetchall()

    def change(self, sql: str, *values: Any, durable: bool = False) -> int:
        with self.writing(durable=durable) as db:
            return db.execute(sql, values).rowcount

    def read[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self.reading() as db:
            return work(db)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A transaction that sees one consistent view of the store."""
        with self._reader() as db, db:
            db.execute("BEGIN")
            yield db

    @contextmanager
    def writing(self, *, durable: bool = False, size: int = 0) -> Iterator[sqlite3.Connection]:
        """A write transaction. `size` is about how many bytes it writes, which decides when a checkpoint is made."""
        with self._file.write_lock, self._explain_errors("write"):
            connections = self._file.open()
            if self._wal_bytes + size > _CHECKPOINT_BYTES:
                self._checkpoint(connections)
            self._wal_bytes += size + _COMMIT_BYTES
            db = connections.writer
            if durable:
                _execute_when_free(db, "PRAGMA synchronous = FULL")
            try:
                with connections.locks.locked(locks.WRITING, "exclusive", LOCK_TIMEOUT), _transaction(db):
                    yield db
            finally:
                if durable:
                    _execute_when_free(db, "PRAGMA synchronous = NORMAL")
            if durable:
                self._file.open()  # This raises if the file was removed during the wait for the lock or the disk.

    def begin_now(self, size: int, *, check_files: bool) -> sqlite3.Connection | None:
        """Begin a write transaction if that needs no waiting. Afterwards call `end_now`, with or without a commit.

        Every other read and write checks that the files are still in place. Here that is optional, because it would
        slow down the many small commits of a run.
        """
        file = self._file
        if self._wal_bytes + size > _CHECKPOINT_BYTES or not file.write_lock.acquire(blocking=False):
            return None
        try:
            connections = file.connections
            lost = file.lost() if check_files else file.known_lost
            if connections and not lost and connections.locks.try_take(locks.WRITING, "exclusive"):
                connections.writer.execute("BEGIN IMMEDIATE")
                self._wal_bytes += size + _COMMIT_BYTES
                return connections.writer
        except OSError, sqlite3.Error:
            pass  # `writing` will try again and report the error.
        self._unlock_writer()
        return None

    def end_now(self, db: sqlite3.Connection) -> None:
        try:
            if db.in_transaction:
                db.rollback()
        finally:
            self._unlock_writer()

    def disconnected(self) -> AbstractContextManager[None]:
        """Keep the connections closed inside the block. A database in memory would be lost, so it must be a file."""
        return self._file.closed()

    def close(self) -> None:
        self._file.close()

    def checkpoint(self) -> None:
        """Call this after a write whose size was not known beforehand."""
        with self._file.write_lock, self._explain_errors("write"):
            self._checkpoint(self._file.open())

    def with_empty_wal(self, work: Callable[[], object] = lambda: None) -> None:
        """Move all of the WAL into the file, do `work` while nobody else reads or writes, and truncate the WAL."""
        deadline = time.monotonic() + LOCK_TIMEOUT
        while not self._try_with_empty_wal(work):
            if time.monotonic() > deadline:
                raise StoreError(f"Cannot erase from the store {self.location}: another program keeps reading it.")
            time.sleep(2 * _READERS_TIMEOUT)  # Other writers can go on meanwhile.

    def rewrite(self) -> None:
        """Rewrite the whole file. Other writers wait until that is done."""
        with self._file.write_lock, self._explain_errors("rewrite"):
            connections = self._file.open()
            with connections.locks.locked(locks.WRITING, "exclusive", LOCK_TIMEOUT):
                _execute_when_free(connections.writer, "VACUUM")

    def _try_with_empty_wal(self, work: Callable[[], object]) -> bool:
        with self._file.write_lock, self._explain_errors("erase from"):
            connections = self._file.open()
            db = connections.writer
            with self._alone(connections) as is_alone:
                if not is_alone:
                    return False
                with _transaction(db):
                    if not _move_wal_to_file(connections):
                        return False
                    work()
                # The commit below restarts the WAL, which truncates it to the limit. It also makes other connections
                # drop their cached pages.
                db.execute("PRAGMA shrink_memory")
                db.execute("PRAGMA journal_size_limit = 0")
                try:
                    _execute_when_free(db, f"PRAGMA application_id = {schema.APPLICATION_ID}")
                finally:
                    db.execute(f"PRAGMA journal_size_limit = {_KEPT_WAL_BYTES}")
                self._wal_bytes = 0
                one_commit: int = 2 * db.execute("PRAGMA page_size").fetchone()[0]
                return _size(self._wal) < one_commit

    def _checkpoint(self, connections: _Connections) -> None:
        if self._wal:
            with self._alone(connections) as is_alone:
                if is_alone:
                    with _transaction(connections.writer):
                        _move_wal_to_file(connections)
        self._wal_bytes = 0

    @contextmanager
    def _alone(self, connections: _Connections) -> Iterator[bool]:
        """Keep out the writers of every process. The value says whether their readers are kept out too."""
        # The read lock comes first. Otherwise a long read in this process would delay the writers of every process.
        with self._file.read_lock, connections.locks.locked(locks.WRITING, "exclusive", LOCK_TIMEOUT):
            try:
                yield connections.locks.take(locks.READING, "exclusive", _READERS_TIMEOUT)
            finally:
                connections.locks.release(locks.READING)

    @contextmanager
    def _reader(self) -> Iterator[sqlite3.Connection]:
        with self._file.read_lock, self._explain_errors("read"):
            connections = self._file.open()
            with connections.locks.locked(locks.READING, "shared", LOCK_TIMEOUT):
                yield connections.reader

    def _unlock_writer(self) -> None:
        try:
            if connections := self._file.connections:
                connections.locks.release(locks.WRITING)
        finally:
            self._file.write_lock.release()

    @contextmanager
    def _explain_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise StoreError(f"Cannot {verb} the store {self.location}: {cause}.") from error


@contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    _execute_when_free(db, "BEGIN IMMEDIATE")
    with db:
        yield


def _move_wal_to_file(connections: _Connections) -> bool:
    """Run a checkpoint, and give whether all of the WAL is in the file afterwards."""
    ((is_busy, frames, moved),) = connections.reader.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    return not is_busy and frames == moved


def _execute_when_free(db: sqlite3.Connection, statement: str) -> None:
    """Retry while the file is busy. SQLite's own wait sleeps up to 100 ms at a time, so a writer could starve."""
    deadline = time.monotonic() + LOCK_TIMEOUT
    for pause in locks.pauses():
        try:
            db.execute(statement).fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(pause)


def _size(file: Path | None) -> int:
    try:
        return file.stat().st_size if file else 0
    except FileNotFoundError:
        return 0
