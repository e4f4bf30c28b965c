"""Whether the holder of a run is alive, known at once and without leases.

A process keeps a lock on a file of its own, which the system lets go however the process ends. That
holds across containers and reboots, where a process id does not. SQLite supplies the portable lock.
"""

import os
import sqlite3
import threading
import time
import weakref
from contextlib import closing, suppress
from pathlib import Path

from goppi.store.holders import Holders, new_name

in_sqlite = threading.Lock()  # Held while this module uses SQLite, so that a fork can wait for that to end.


class Presence(Holders):
    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._when_absent = "ended" if folder else "unreachable"
        self._db: sqlite3.Connection | None = None

    def disown(self) -> None:
        """A forked child would otherwise take its parent's lock for its own, and for ever."""
        super().disown()
        if self._db:
            self._db.close()
        self._db = None

    def _announce(self) -> None:
        self._sweep()
        with in_sqlite:
            self._name = self._name or self._lock_own_file()

    def _is_present(self, name: str) -> bool:
        return self._folder is not None and _is_locked(self._folder / name)

    def _sweep(self) -> None:
        """Remove what killed processes left behind."""
        for file in self._folder.glob("*-*") if self._folder else ():
            # A new file is not locked yet.
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > 60 and not _is_locked(file):
                    file.unlink()

    def _lock_own_file(self) -> str:
        name = new_name()
        if self._folder:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            db = sqlite3.connect(self._folder / name, isolation_level=None, check_same_thread=False)
            db.execute("PRAGMA journal_mode = OFF")
            db.execute("BEGIN EXCLUSIVE")
            self._db = db
            weakref.finalize(self, _withdraw, db, self._folder / name, os.getpid())
        return name


def _is_locked(file: Path) -> bool:
    try:
        with in_sqlite, closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=0)) as db:
            db.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY or file.exists()  # Unreadable is not dead.
    return False


def _withdraw(db: sqlite3.Connection, file: Path, pid: int) -> None:
    if pid == os.getpid():  # Not in a forked child.
        db.close()
        file.unlink(missing_ok=True)
