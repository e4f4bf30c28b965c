"""File locks that the process's own code cannot drop, and their use to show that a process is alive.

SQLite uses POSIX locks. A process loses all of those on a file when it closes any descriptor of that file. So if a tool
only reads or zips the working folder, other processes may then delete the WAL, or write at the same time as this one.
The locks here belong to one open file description, and last until it is closed. They protect the same things as
SQLite's locks.

Windows does not need them, because its locks belong to a handle. On a system without such locks, they do nothing.
"""

import errno
import os
import sqlite3
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal

from goppi.store.holders import Holders, new_name

type Mode = Literal["shared", "exclusive", "free"]
# The `fcntl` command F_OFD_SETLK on each system. Not every build of Python has a name for it. 0 means none.
_SET_LOCK = {"linux": 37, "darwin": 90}.get(sys.platform, 0)

if sys.platform == "win32":

    def _flock(first: int, length: int, mode: Mode) -> bytes:
        return b""

    def _fcntl(descriptor: int, command: int, request: bytes, /) -> bytes:
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
else:
    import fcntl

    _fcntl = fcntl.fcntl

    def _flock(first: int, length: int, mode: Mode) -> bytes:
        """The system's `struct flock`."""
        kind = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "free": fcntl.F_UNLCK}[mode]
        if sys.platform == "darwin":
            return struct.pack("qqihh", first, length, 0, kind, os.SEEK_SET)
        return struct.pack("hhqqi0q", kind, os.SEEK_SET, first, length, 0)


type Range = dict[Mode, bytes]  # A range of bytes in a file, as the request that puts it in each mode.


def _range(first: int, length: int) -> Range:
    modes: list[Mode] = ["shared", "exclusive", "free"]
    return {mode: _flock(first, length, mode) for mode in modes}


WHOLE_FILE = _range(0, 0)
# These are SQLite's own ranges, which are a fixed part of its file format.
DATABASE_IN_USE = _range(0x40000002, 510)  # While a process shares this, nobody deletes the WAL.
INDEX_IN_USE = _range(128, 1)  # This one is in the -shm file. While a process shares it, nobody resets that file.
# These are goppi's ranges, which come after SQLite's in the database file.
OPENING = _range(0x40000200, 1)  # A process locks this while it opens or closes its connections.
WRITING = _range(0x40000202, 1)
READING = _range(0x40000204, 1)  # Readers share this. A checkpoint excludes them, because it overwrites pages.


def pauses() -> Iterator[float]:
    """The seconds to sleep between tries for a lock. They stay short, or busier processes would always get it first."""
    pause = 0.0005
    while True:
        yield pause
        pause = min(pause * 2, 0.005)


class FileLocks:
    """The locks of one open file. All threads share them, so a caller also needs a thread lock."""

    def __init__(self, path: Path | None, *, create: bool = False) -> None:
        self._descriptor: int | None = None
        if path is None or not _SET_LOCK:
            return
        descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
        try:
            _fcntl(descriptor, _SET_LOCK, WHOLE_FILE["free"])
        except OSError:  # This system or file system has no such locks.
            os.close(descriptor)
        else:
            self._descriptor = descriptor

    @property
    def are_supported(self) -> bool:
        return self._descriptor is not None

    def try_take(self, where: Range, mode: Mode) -> bool:
        """Take the lock if it is free now."""
        if self._descriptor is not None:
            try:
                _fcntl(self._descriptor, _SET_LOCK, where[mode])
            except BlockingIOError, PermissionError:
                return False
        return True

    def take(self, where: Range, mode: Mode, timeout: float) -> bool:
        """Take the lock if it becomes free within `timeout` seconds."""
        if self.try_take(where, mode):
            return True
        deadline = time.monotonic() + timeout
        for pause in pauses():
            time.sleep(pause)
            if self.try_take(where, mode):
                return True
            if time.monotonic() >= deadline:
                break
        return False

    def release(self, where: Range) -> None:
        if self._descriptor is not None:
            _fcntl(self._descriptor, _SET_LOCK, where["free"])

    @contextmanager
    def locked(self, where: Range, mode: Mode, timeout: float) -> Iterator[None]:
        if not self.take(where, mode, timeout):
            raise TimeoutError(errno.ETIMEDOUT, "database is locked")
        try:
            yield
        finally:
            self.release(where)

    def close(self) -> None:
        """In a forked child, this leaves the parent's locks as they are."""
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)


type _ProcessLock = FileLocks | sqlite3.Connection
_NEW_FILE_SECONDS = 60
# `FileHolders` has this lock while it uses SQLite, so that a fork can wait for that to end.
using_sqlite = threading.Lock()


class FileHolders(Holders):
    """Knows at once, and without leases, whether the holder of a run is alive.

    Each process keeps a lock on a file of its own, and the system releases the lock however the process ends. Unlike a
    process id, this works across containers and reboots. The lock is a `FileLocks` if the system has those, and
    otherwise SQLite's. Other processes test it by reading the file through SQLite, which detects both kinds.
    """

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._state_when_absent = "ended" if folder else "unreachable"
        self._lock: _ProcessLock | None = None

    def reset_after_fork(self) -> None:
        """The child closes its copy of the lock. Otherwise the parent would look alive until the child exits."""
        super().reset_after_fork()
        if self._lock:
            self._lock.close()
        self._lock = None

    def restore_own_file(self) -> None:
        """Make this process's file again if someone has deleted it, as a cleaner of old files may do."""
        if self._folder and self._name and not os.access(f"{self._folder}/{self._name}", os.F_OK):
            with using_sqlite:
                if not (self._folder / self._name).exists():
                    self._lock_own_file(self._name)

    def _register(self) -> None:
        self._remove_files_of_killed_processes()
        with using_sqlite:
            if not self._name:
                name = new_name()
                self._lock_own_file(name)
                self._name = name

    def _is_present(self, name: str) -> bool:
        return self._folder is not None and _is_locked(self._folder / name)

    def _remove_files_of_killed_processes(self) -> None:
        for file in self._folder.glob("*-*") if self._folder else ():
            with suppress(OSError):
                # A new file stays, because its process may be about to lock it.
                if time.time() - file.stat().st_mtime > _NEW_FILE_SECONDS and not _is_locked(file):
                    file.unlink()

    def _lock_own_file(self, name: str) -> None:
        if self._folder:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._lock = _lock(self._folder / name)
            weakref.finalize(self, _unlock_and_remove, self._lock, self._folder / name, os.getpid())


def _lock(file: Path) -> _ProcessLock:
    locks = FileLocks(file, create=True)
    if locks.are_supported:
        if not locks.take(WHOLE_FILE, "exclusive", timeout=5):
            locks.close()
            raise sqlite3.OperationalError("database is locked")
        return locks
    db = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA journal_mode = OFF")
    db.execute("BEGIN EXCLUSIVE")
    return db


def _is_locked(file: Path) -> bool:
    try:
        with using_sqlite, closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=0)) as db:
            db.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        # A file that exists but cannot be read does not show that its process has ended.
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY or file.exists()
    return False


def _unlock_and_remove(lock: _ProcessLock, file: Path, pid: int) -> None:
    if pid == os.getpid():  # A forked child must leave its parent's file in place.
        lock.close()
        file.unlink(missing_ok=True)
