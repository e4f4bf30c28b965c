"""Reads and changes text files for `Files` and `Memory`. A change is atomic, and leaves the rest of the file as it is.

A parameter named `exact` is a file's text with its byte-order mark (BOM) and its original line endings.
"""

import fcntl
import os
import re
import stat
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from goppi.tools.context import ToolError
from goppi.toolsets.folder import DATABASE_SUFFIXES, composed

_BOM = "\ufeff"
_NEWLINE = re.compile(r"\r\n|\r|\n")


@contextmanager
def as_tool_errors(path: str) -> Iterator[None]:
    """Turn file errors into a one-line `ToolError` that shows the path as the model gave it, not the real path."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ToolError(f"{path} is not UTF-8 text.") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Allow one change at a time across threads and processes, so that no change overwrites another."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def open_file(path: Path, max_bytes: float = float("inf")) -> BinaryIO:
    """Open a regular file. Anything else is refused, since reading a pipe could block for ever."""
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise OSError(0, "This is a folder" if stat.S_ISDIR(found.st_mode) else "This is not a plain file")
    if found.st_size > max_bytes:
        raise OSError(0, f"Its {found.st_size:,} bytes are over the limit of {max_bytes:,}")
    # If this process uses the database, closing the file would drop its locks.
    if path.name.lower().removesuffix("-shm").endswith(DATABASE_SUFFIXES):
        raise OSError(0, "This is a database, not text")
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


def read_exact(path: Path, max_bytes: int) -> str:
    """Read the text with its BOM and line endings, so that `replace`, `insert` and `rewrite` can keep them."""
    with open_file(path, max_bytes) as file:
        return file.read().decode()


def lines_of(exact: str) -> list[str]:
    lines = _NEWLINE.split(composed(exact.removeprefix(_BOM)))
    return lines if lines[-1] else lines[:-1]


def replace(exact: str, old: str, new: str, *, everywhere: bool = False) -> str:
    if not old:
        raise ToolError("Nothing was changed: the text to replace is empty.")
    # The model was shown LF line endings and composed letters, even if the file has others.
    spellings = dict.fromkeys([old, composed(old), unicodedata.normalize("NFD", old)])
    newline = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)"
    pattern = re.compile("|".join(newline.join(map(re.escape, _NEWLINE.split(text))) for text in spellings))
    if not (first := pattern.search(exact)):
        raise ToolError("Nothing was changed: the text to replace is not in the file. Copy it without line numbers.")
    if not everywhere and (second := pattern.search(exact, first.start() + 1)):
        one, other = (len(_NEWLINE.findall(exact, 0, match.start())) + 1 for match in (first, second))
        raise ToolError(f"Nothing was changed: the text is at line {one} and again at line {other}. Give more of it.")
    changes_only_endings = old != new and _NEWLINE.split(old) == _NEWLINE.split(new)
    if not changes_only_endings:
        new = _with_endings_of(exact, new)
    if (changed := pattern.sub(lambda _: new, exact)) == exact:
        raise ToolError("Nothing was changed: the new text is the same as what the file has.")
    return changed


def insert(exact: str, after_line: int, text: str) -> str:
    count = len(lines_of(exact))
    if not 0 <= after_line <= count:
        raise ToolError(f"Nothing was changed: the line to insert after must be from 0 to {count}.")
    starts = [int(exact.startswith(_BOM)), *(ending.end() for ending in _NEWLINE.finditer(exact))]
    text = text if text.endswith("\n") else text + "\n"
    if after_line == len(starts):  # The last line has no line ending.
        return exact + _with_endings_of(exact, "\n" + text)
    return exact[: starts[after_line]] + _with_endings_of(exact, text) + exact[starts[after_line] :]


def rewrite(exact: str, text: str) -> str:
    return _with_endings_of(exact, _BOM + text.removeprefix(_BOM) if exact.startswith(_BOM) else text)


def _with_endings_of(exact: str, text: str) -> str:
    ending = _NEWLINE.search(exact)
    return _NEWLINE.sub(ending[0], text) if ending else text


def save(path: Path, exact: str) -> None:
    """Write atomically: a reader sees the old file or the new one, even after a crash. Call it inside `locked`."""
    data = exact.encode()
    before = path.stat() if path.exists() else None
    # A rename succeeds even if the old file is read-only, so check that here.
    if before and not (before.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError(0, "The file is read-only")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".goppi-{os.urandom(8).hex()}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if before else 0o666), "wb") as file:
            file.write(data)
            file.flush()
            if before:
                with suppress(PermissionError):
                    os.fchown(file.fileno(), before.st_uid, before.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
