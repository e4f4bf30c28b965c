"""Tools to read, search and, if allowed, change the files of one folder."""

import io
import os
import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from goppi.core.errors import SetupError
from goppi.tools.context import ToolError
from goppi.tools.results import MAX_DOCUMENT_BYTES, MAX_IMAGE_BYTES, Document, Image
from goppi.tools.tool import Tool
from goppi.toolsets import edits
from goppi.toolsets.files_search import MOST_FILES, Search
from goppi.toolsets.folder import HIDDEN, VERSION_CONTROL, Folder, Hidden, checked_root, composed

MAX_READ_CHARACTERS = 1_000_000
MAX_EDIT_BYTES = 10 * 2**20
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_searches = threading.BoundedSemaphore(16)  # Each grep is a process with three pipes, and descriptors are few.


class Files:
    """Tools on the files under `folder`.

    Args:
        write: Add `edit_file` and `write_file`.
        hidden: Patterns for the names of files and folders to keep from the model.
    """

    def __init__(self, folder: str | os.PathLike[str], write: bool = False, *, hidden: Iterable[str] = HIDDEN) -> None:
        root, is_secret = checked_root(folder, "Files"), Hidden(hidden)
        self._folder = Folder(
            root, lambda path: os.path.basename(path).lower() in VERSION_CONTROL or is_secret(path), links=True
        )
        self._write = write

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        for reader in (self.read_file, self.list_files, self.glob_files, self.grep_files):
            yield Tool(reader, effect="read")
        if self._write:
            yield Tool(self.edit_file, effect="write")
            yield Tool(self.write_file, effect="write", idempotent=True)

    def read_file(self, path: str, start_line: int = 1, end_line: int = -1) -> str | Image | Document:
        """Read a text file (with line numbers), an image or a PDF. Call it before you describe or change a file.

        Args:
            path: Relative to the folder.
            start_line: The first line to read, counted from 1.
            end_line: The last line to read, or -1 for the end.
        """
        with edits.explained(path):
            real = self._folder.resolve(path)
            if real.suffix.lower() in (*_IMAGES, ".pdf"):
                return _media(real)
            if start_line < 1 or (end_line < start_line and end_line != -1):
                raise ToolError("start_line is at least 1, and end_line is at least start_line, or -1.")
            with io.TextIOWrapper(edits.open_file(real), "utf-8-sig") as file:
                return _numbered(file, start_line, end_line)

    def list_files(self, path: str = ".") -> str:
        """List what is directly in a folder, with sizes in bytes. Call it to see what is there.

        Args:
            path: Relative to the folder.
        """
        with edits.explained(path):
            rows = [
                composed(entry.name) + ("/" if entry.is_dir() else f"\t{entry.stat().st_size}")
                for entry in islice(self._folder.entries(self._folder.resolve(path)), MOST_FILES + 1)
            ]
        if len(rows) > MOST_FILES:
            rows[-1] = f"[Only the first {MOST_FILES} are shown. Find others with glob_files.]"
        return "\n".join(rows) or "The folder is empty."

    def glob_files(self, pattern: str, path: str = ".") -> str:
        """Find files by name. Call it when you know part of a name but not where the file is.

        Args:
            pattern: A glob, such as `src/**/*.{ts,tsx}`. Without a slash, it matches names at any depth.
            path: The folder to search in.
        """
        with edits.explained(path):
            return Search(self._folder, self._folder.resolve(path), pattern).files()

    def grep_files(self, pattern: str, path: str = ".", glob: str = "*", ignore_case: bool = False) -> str:
        """Find lines in text files, as path:line:text. Call it to learn where something is, before you read files.

        Args:
            pattern: A Python regular expression, matched against each line.
            path: The folder or file to search in.
            glob: Search only files that match this, such as `*.py`.
            ignore_case: Match upper and lower case alike.
        """
        with edits.explained(path), _searches:
            return Search(self._folder, self._folder.resolve(path), glob or "*").lines(pattern, ignore_case)

    def edit_file(self, path: str, old_text: str, new_text: str, replace_all: bool = False) -> str:
        """Replace text in a file. Call it to change part of a file that you have read.

        Args:
            path: Relative to the folder.
            old_text: The exact text to replace, without line numbers. It must occur once.
            new_text: What to put in its place.
            replace_all: Replace every occurrence instead.
        """
        with edits.explained(path), edits.locked(self._folder.root):
            real = self._folder.resolve(path)
            before = edits.read_exact(real, MAX_EDIT_BYTES)
            _save(real, edits.replace(before, old_text, new_text, everywhere=replace_all))
        return f"Edited {path}."

    def write_file(self, path: str, content: str) -> str:
        """Create a text file, or replace all of one. Call it for a new file; change others with edit_file.

        Args:
            path: Relative to the folder. Missing folders are made.
            content: The whole text.
        """
        with edits.explained(path), edits.locked(self._folder.root):
            real = self._folder.resolve(path)
            if not real.exists():
                _save(real, content)
                return f"Created {path}."
            before = edits.read_exact(real, MAX_EDIT_BYTES)
            if (after := edits.rewrite(before, content)) == before:
                return f"Nothing was changed: {path} has this text already. To change its line endings, use edit_file."
            _save(real, after)
        return f"Replaced {path}."


def _save(path: Path, exact: str) -> None:
    if len(exact.encode()) > MAX_EDIT_BYTES:
        raise ToolError(f"Nothing was changed: the file would be over the limit of {MAX_EDIT_BYTES:,} bytes.")
    edits.save(path, exact)


def _media(path: Path) -> Image | Document:
    is_image = path.suffix.lower() in _IMAGES
    with edits.open_file(path, MAX_IMAGE_BYTES if is_image else MAX_DOCUMENT_BYTES) as file:
        try:
            return Image(file.read()) if is_image else Document(file.read())
        except SetupError as error:
            raise ToolError(f"{error}.") from None


def _numbered(file: TextIO, start: int, end: int) -> str:
    """Reads no further than `end`, and holds only what it returns, so a part of a huge log is cheap."""
    rows: list[str] = []
    number, room, count = 1, MAX_READ_CHARACTERS, 0
    while (end == -1 or number <= end) and (piece := file.readline(MAX_READ_CHARACTERS)):
        if "\0" in piece:
            raise OSError(0, f"This is not UTF-8 text: line {number} has a NUL byte")
        if number >= start:
            row = f"{number}\t{composed(piece.removesuffix(chr(10)))}"
            if (room := room - len(row) - 1) < 0:
                cut = [row, f"[Line {number} is cut here. Search the rest of it with grep_files.]"]
                rows += [f"[The file goes on: read it with start_line={number}.]"] if rows else cut
                break
            rows.append(row)
        count = number
        number += piece.endswith("\n")
    if not rows and count:
        raise ToolError(f"start_line is past the end: the last line is {count}.")
    return "\n".join(rows) or "The file is empty."
