"""Writing the files that an eval leaves."""

import os
from pathlib import Path

from goppi.core.errors import SetupError


def check_writable(path: Path) -> None:
    """Before any money is spent."""
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise SetupError(f"Cannot write {path}: give the path of a file, in a folder that may be written.")


def write(path: Path, text: str) -> None:
    """All of it, or nothing."""
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_bytes(text.encode())
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
        try:
            draft.write_bytes(text.encode())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None


def append(path: Path, text: str) -> None:
    """With the line ends that the file has."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            file.write(text.replace("\n", "\r\n" if file.readline().endswith(b"\r\n") else "\n").encode())
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
