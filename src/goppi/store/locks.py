"""Locks on a SQLite file that the process's own code cannot drop.

SQLite uses POSIX locks, and a process loses all of those on a file when it closes any descriptor of that file. So a
tool that only reads or zips the working folder lets other processes delete the WAL, or write beside us. The locks
here belong to one open file description, and last until that one is closed. They repeat what SQLite's locks protect.

Windows needs none, since its locks belong to a handle. Where the system has no such locks, these do nothing.
"""

import errno
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias

Mode: TypeAlias = Literal["shared", "exclusive", "free"]
Range: TypeAlias = tuple[int, int]  # The first byte, and the number of bytes.

WHOLE_FILE = (0, 0)
# SQLite's own ranges, which are a fixed part of its file format.
DATABASE_IN_USE = (0x40000002, 510)  # While someone shares this, nobody deletes the WAL.
INDEX_IN_USE = (128, 1)  # In the -shm file. While someone shares this, nobody resets that file.
# goppi's ranges, which follow SQLite's in the database file.
OPENING = (0x40000200, 1)  # Held while a process opens or closes its connections.
WRITING = (0x40000202, 1)
READING = (0x40000204, 1)  # Readers share it. A checkpoint excludes them, since it overwrites what they may be reading.

if sys.platform == "win32":

    def _set_lock(descriptor: int, span: Range, mode: Mode) -> None:
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
else:
    import fcntl

    _KINDS = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "free": fcntl.F_UNLCK}

    def _set_lock(descriptor: int, span: Range, mode: Mode) -> None:
        command, request = _request(span, mode)
        fcntl.fcntl(descriptor, command, request)

    @cache
    def _request(span: Range, mode: Mode) -> tuple[int, bytes]:
        """The number of F_OFD_SETLK, which not every build of Python names, and the system's `struct flock`."""
        if sys.platform == "linux":
            return 37, struct.pack("hhqqi0q", _KINDS[mode], os.SEEK_SET, *span, 0)
        if sys.platform == "darwin":
            return 90, struct.pack("qqihh", *span, 0, _KINDS[mode], os.SEEK_SET)
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


class FileLocks:
    """The locks of one open file. All threads share them, so a caller also needs a lock among threads."""

    def __init__(self, path: Path | None, *, create: bool = False) -> None:
        self._descriptor: int | None = None
        if path is None:
            return
        descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
        try:
            _set_lock(descriptor, WHOLE_FILE, "free")
        except OSError:  # This system or file system has no such locks.
            os.close(descriptor)
        else:
            self._descriptor = descriptor

    @property
    def work(self) -> bool:
        return self._descriptor is not None

    def take(self, span: Range, mode: Mode, patience: float = 0) -> bool:
        """Whether the lock was free within `patience` seconds."""
        if self._descriptor is None:
            return True
        waited, pause = 0.0, 0.0005
        while True:
            try:
                _set_lock(self._descriptor, span, mode)
                return True
            except (BlockingIOError, PermissionError):
                if waited >= patience:
                    return False
            began = time.monotonic()
            time.sleep(pause)
            waited += time.monotonic() - began
            pause = min(pause * 2, 0.005)

    def release(self, span: Range) -> None:
        if self._descriptor is not None:
            _set_lock(self._descriptor, span, "free")

    @contextmanager
    def holding(self, span: Range, mode: Mode, patience: float) -> Iterator[None]:
        if not self.take(span, mode, patience):
            raise TimeoutError(errno.ETIMEDOUT, "database is locked")
        try:
            yield
        finally:
            self.release(span)

    def close(self) -> None:
        """In a forked child, this leaves the parent's locks as they are."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
