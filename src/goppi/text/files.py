"""How commands read and write files.

A file that contains the texts of a run is private: like the store, only its owner can read it.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from goppi.core.errors import SetupError

MAX_BYTES = 256 * 2**20
_PRIVATE = 0o600


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SetupError(f"{path} is over the limit of {MAX_BYTES // 2**20} MB.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8.") from None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None


def check_writable(path: Path) -> None:
    """Call this before any money is spent. `write` replaces a file, so its folder must be writable too."""
    folder = next(folder for folder in path.resolve().parents if folder.exists())
    places = [path] if path.exists() else []
    if not _is_stream(path):
        places.append(folder)
    if path.is_dir() or not folder.is_dir() or not all(os.access(place, os.W_OK) for place in places):
        raise SetupError(f"Cannot write {path}: give the path of a file, in a folder that may be written.")


def write(path: Path, text: str, *, private: bool = False) -> None:
    """Write all of the text or none of it. A file that is not private keeps the mode that it had."""
    with _as_setup_error(path):
        if _is_stream(path):
            path.write_bytes(text.encode())
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{os.urandom(8).hex()}.tmp")
        exists = target.exists()
        mode = _PRIVATE if private or exists else 0o666
        try:
            with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            if exists and not private:
                with suppress(PermissionError):  # Some file systems have no modes.
                    shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def append_private(path: Path, text: str) -> None:
    """Append all of the text or none of it, with the line ends that the file already has.

    The file is changed in place, so that two commands can append at the same time.
    """
    with _as_setup_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b", opener=partial(os.open, mode=_PRIVATE)) as file:
            file.seek(0)
            newline = "\r\n" if file.readline().endswith(b"\r\n") else "\n"
            size = file.seek(0, os.SEEK_END)
        if not _is_stream(path):
            with suppress(PermissionError):  # The file belongs to another user, who has shared it.
                path.chmod(_PRIVATE)
        try:
            with path.open("ab") as file:
                file.write(text.replace("\n", newline).encode())
        except OSError:
            os.truncate(path, size)
            raise


def _is_stream(path: Path) -> bool:
    """Whether the path is something like /dev/stdout."""
    return path.exists() and not path.is_file()


@contextmanager
def _as_setup_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
