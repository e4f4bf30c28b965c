"""Writing the files that commands leave. One with a run's texts is as private as the store that they come from."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from goppi.core.errors import SetupError

_PRIVATE = 0o600


def check_writable(path: Path) -> None:
    """Before any money is spent. A file is replaced, so its folder must be writable too."""
    folder = next(folder for folder in path.resolve().parents if folder.exists())
    places = [path] if _is_stream(path) else [folder, path] if path.exists() else [folder]
    if path.is_dir() or not folder.is_dir() or not all(os.access(place, os.W_OK) for place in places):
        raise SetupError(f"Cannot write {path}: give the path of a file, in a folder that may be written.")


def write(path: Path, text: str, *, private: bool = False) -> None:
    """All of it, or nothing. Unless it is private, a file keeps the mode that it had."""
    with _explained(path):
        if _is_stream(path):
            path.write_bytes(text.encode())
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft, exists = target.with_name(f".{os.urandom(8).hex()}.tmp"), target.exists()
        try:
            with open(draft, "xb", opener=partial(os.open, mode=_PRIVATE if private or exists else 0o666)) as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            if exists and not private:
                with suppress(PermissionError):  # Some file systems have no modes.
                    shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def append_private(path: Path, text: str) -> None:
    """All of it, or nothing, with the line ends that the file has. In place, so that two at once lose neither."""
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b", opener=partial(os.open, mode=_PRIVATE)) as file:
            file.seek(0)
            newline, size = "\r\n" if file.readline().endswith(b"\r\n") else "\n", file.seek(0, os.SEEK_END)
        if not _is_stream(path):
            with suppress(PermissionError):  # Someone else's, who has shared it.
                path.chmod(_PRIVATE)
        try:
            with path.open("ab") as file:
                file.write(text.replace("\n", newline).encode())
        except OSError:
            os.truncate(path, size)
            raise


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout."""
    return path.exists() and not path.is_file()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
