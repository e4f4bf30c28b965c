"""Whether the holder of a run is alive, known at once and without leases.

A process keeps a lock on a file of its own, which the system lets go however the process ends. That
holds across containers and reboots, where a process id does not. It is a lock that the process's own code cannot drop,
or else SQLite's. Others test it by reading the file through SQLite, which meets either kind.
"""

import os
import sqlite3
import threading
import time
import weakref
from contextlib import closing, suppress
from pathlib import Path

from goppi.store.holders import Holders, new_name
from goppi.store.locks import WHOLE_FILE, FileLocks

in_sqlite = threading.Lock()  # Held while this module uses SQLite, so that a fork can wait for that to end.


class Presence(Holders):
    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._when_absent = "ended" if folder else "unreachable"
        self._lock: FileLocks | sqlite3.Connection | None = None

    def disown(self) -> None:
        """A forked child would otherwise take its parent's lock for its own, and for ever."""
        super().disown()
        if self._lock:
            self._lock.close()
        self._lock = None

    def renew(self) -> None:
        """Make this process's file again if someone has deleted it, as a cleaner of old files may."""
        if self._folder and self._name and not os.access(f"{self._folder}/{self._name}", os.F_OK):
            with in_sqlite:
                if not (self._folder / self._name).exists():
                    self._lock_own_file(self._name)

    def _announce(self) -> None:
        self._sweep()
        with in_sqlite:
            self._name = self._name or self._lock_own_file(new_name())

    def _is_present(self, name: str) -> bool:
        return self._folder is not None and _is_locked(self._folder / name)

    def _sweep(self) -> None:
        """Remove what killed processes left behind."""
        for file in self._folder.glob("*-*") if self._folder else ():
            # A new file is not locked yet.
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > 60 and not _is_locked(file):
                    file.unlink()

    def _lock_own_file(self, name: str) -> str:
        if self._folder:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._lock = _lock(self._folder / name)
            weakref.finalize(self, _withdraw, self._lock, self._folder / name, os.getpid())
        return name


def _lock(file: Path) -> FileLocks | sqlite3.Connection:
    if (locks := FileLocks(file, create=True)).work:
        if not locks.take(WHOLE_FILE, "exclusive", patience=5):
            locks.close()
            raise sqlite3.OperationalError("database is locked")
        return locks
    db = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA journal_mode = OFF")
    db.execute("BEGIN EXCLUSIVE")
    return db


def _is_locked(file: Path) -> bool:
    try:
        with in_sqlite, closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=0)) as db:
            db.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY or file.exists()  # Unreadable is not dead.
    return False


def _withdraw(lock: FileLocks | sqlite3.Connection, file: Path, pid: int) -> None:
    if pid == os.getpid():  # Not in a forked child.
        lock.close()
        file.unlink(missing_ok=True)
