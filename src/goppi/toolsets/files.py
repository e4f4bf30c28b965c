"""`Files`: tools to read, search and, if allowed, change the files of one folder."""

import fnmatch
import io
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from goppi.core.errors import SetupError
from goppi.tools.content import MAX_DOCUMENT_BYTES, MAX_IMAGE_BYTES, Document, Image
from goppi.tools.context import ToolError
from goppi.tools.tool import Tool
from goppi.toolsets import edits
from goppi.toolsets.folder import HIDDEN, VERSION_CONTROL, Folder, Hidden, as_typed, checked_root, composed

MAX_READ_CHARACTERS = 1_000_000
MAX_EDIT_BYTES = 10 * 2**20
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_searches = threading.BoundedSemaphore(16)  # Each grep is a process with three pipes, and descriptors are limited.
SEARCH_SECONDS = 10.0
MAX_FILES = 500
MAX_MATCHES = 200
# A search skips these folders, unless it starts in one or its pattern names one.
_SKIPPED = re.compile(r"node_modules|__pycache__|\.?venv|\.tox|\.(mypy|pytest|ruff)_cache")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_REMARKS = {
    "doubtful": "Not plain UTF-8 text, so matches may have been missed in",
    "skipped": "Not searched, being unreadable or not UTF-8 text",
}
_MAX_NAMED = 20
# Nobody expects text in these files. Listing them as skipped would leave no room for the files that matter.
_BINARY_SUFFIX = re.compile(
    r"\.(png|jpe?g|gif|webp|ico|woff2?|[ot]tf|mp[34]|wav|pyc|class|so|o|DS_Store)$", re.IGNORECASE
)


class Files:
    """Tools on the files under `folder`.

    Args:
        write: Add `edit_file` and `write_file`.
        hidden: Patterns for the names of files and folders to keep from the model.
    """

    def __init__(self, folder: str | os.PathLike[str], write: bool = False, *, hidden: Iterable[str] = HIDDEN) -> None:
        root = checked_root(folder, "Files")
        is_secret = Hidden(hidden)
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
        with edits.as_tool_errors(path):
            real = self._folder.resolve(path)
            if real.suffix.lower() in (*_IMAGES, ".pdf"):
                return _read_media(real)
            if start_line < 1 or (end_line < start_line and end_line != -1):
                raise ToolError("start_line is at least 1, and end_line is at least start_line, or -1.")
            with io.TextIOWrapper(edits.open_file(real), "utf-8-sig") as file:
                return _read_numbered(file, start_line, end_line)

    def list_files(self, path: str = ".") -> str:
        """List what is directly in a folder, with sizes in bytes. Call it to see what is there.

        Args:
            path: Relative to the folder.
        """
        with edits.as_tool_errors(path):
            rows = [
                composed(entry.name) + ("/" if entry.is_dir() else f"\t{entry.stat().st_size}")
                for entry in islice(self._folder.entries(self._folder.resolve(path)), MAX_FILES + 1)
            ]
        if len(rows) > MAX_FILES:
            rows[-1] = f"[Only the first {MAX_FILES} are shown. Find others with glob_files.]"
        return "\n".join(rows) or "The folder is empty."

    def glob_files(self, pattern: str, path: str = ".") -> str:
        """Find files by name. Call it when you know part of a name but not where the file is.

        Args:
            pattern: A glob, such as `src/**/*.{ts,tsx}`. Without a slash, it matches names at any depth.
            path: The folder to search in.
        """
        with edits.as_tool_errors(path):
            return Search(self._folder, self._folder.resolve(path), pattern).files()

    def grep_files(self, pattern: str, path: str = ".", glob: str = "*", ignore_case: bool = False) -> str:
        """Find lines in text files, as path:line:text. Call it to learn where something is, before you read files.

        Args:
            pattern: A Python regular expression, matched against each line.
            path: The folder or file to search in.
            glob: Search only files that match this, such as `*.py`.
            ignore_case: Match upper and lower case alike.
        """
        with edits.as_tool_errors(path), _searches:
            return Search(self._folder, self._folder.resolve(path), glob or "*").lines(pattern, ignore_case)

    def edit_file(self, path: str, old_text: str, new_text: str, replace_all: bool = False) -> str:
        """Replace text in a file. Call it to change part of a file that you have read.

        Args:
            path: Relative to the folder.
            old_text: The exact text to replace, without line numbers. It must occur once.
            new_text: What to put in its place.
            replace_all: Replace every occurrence instead.
        """
        with edits.as_tool_errors(path), edits.locked(self._folder.root):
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
        with edits.as_tool_errors(path), edits.locked(self._folder.root):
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


def _read_media(path: Path) -> Image | Document:
    is_image = path.suffix.lower() in _IMAGES
    with edits.open_file(path, MAX_IMAGE_BYTES if is_image else MAX_DOCUMENT_BYTES) as file:
        try:
            return Image(file.read()) if is_image else Document(file.read())
        except SetupError as error:
            raise ToolError(f"{error}.") from None


def _read_numbered(file: TextIO, start: int, end: int) -> str:
    """Number the lines from `start` to `end`. It stops there and keeps no others, so part of a huge log is cheap."""
    rows: list[str] = []
    number = 1
    count = 0
    room = MAX_READ_CHARACTERS
    while (end == -1 or number <= end) and (piece := file.readline(MAX_READ_CHARACTERS)):
        if "\0" in piece:
            raise OSError(0, f"This is not UTF-8 text: line {number} has a NUL byte")
        if number >= start:
            row = f"{number}\t{composed(piece.removesuffix(chr(10)))}"
            if (room := room - len(row) - 1) < 0:
                if rows:
                    rows.append(f"[The file goes on: read it with start_line={number}.]")
                else:
                    rows += [row, f"[Line {number} is cut here. Search the rest of it with grep_files.]"]
                break
            rows.append(row)
        count = number
        number += piece.endswith("\n")
    if not rows and count:
        raise ToolError(f"start_line is past the end: the last line is {count}.")
    return "\n".join(rows) or "The file is empty."


class Glob:
    """A pattern with `*`, `?`, `[a-z]`, `{a,b}` and `**`. Without a slash, it matches a name at any depth."""

    def __init__(self, pattern: str) -> None:
        if len(pattern) > 1024 or len(choices := list(islice(_expand(as_typed(pattern)), 65))) > 64:
            raise ToolError("A glob has at most 1,024 characters and 64 alternatives.")
        if any(choice.startswith("/") or ".." in choice.split("/") for choice in choices):
            raise ToolError("A glob is relative to `path`: it cannot start with / or hold `..`.")
        self._choices = [Path(choice if "/" in choice else f"**/{choice}").parts for choice in choices]

    def mentions(self, folder: str) -> bool:
        return any(folder in choice for choice in self._choices)

    def matches(self, names: list[str]) -> bool:
        return any(len(choice) in _reached(choice, names) for choice in self._choices)

    def may_match_inside(self, names: list[str]) -> bool:
        return any(_reached(choice, names) - {len(choice)} for choice in self._choices)


def _expand(pattern: str) -> Iterator[str]:
    if not (braces := _BRACES.search(pattern)):
        yield pattern
        return
    for choice in braces[1].split(","):
        yield from _expand(pattern[: braces.start()] + choice + pattern[braces.end() :])


def _reached(parts: tuple[str, ...], names: list[str]) -> set[int]:
    """Each position in the pattern that these names can lead to. Tracking them all at once avoids backtracking."""
    reached = {0}
    for name in names:
        before = reached
        reached = set()
        for at, part in enumerate(parts):
            if at in before and part == "**":
                before.add(at + 1)
                reached |= {at, at + 1}
            elif at in before and fnmatch.fnmatchcase(name, part):
                reached.add(at + 1)
    return reached


def _join_names(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


class Search:
    """One search under `start`, for files by name or for lines by pattern. Its time and output are limited."""

    def __init__(self, folder: Folder, start: Path, glob: str) -> None:
        self._folder = folder
        self._start = start
        self._glob = Glob(glob)
        self._deadline = time.monotonic() + SEARCH_SECONDS
        self._timed_out = False

    def files(self) -> str:
        found = [self._folder.name_of(path) for path in islice(self._paths(self._deadline), MAX_FILES + 1)]
        return self._report(found, MAX_FILES, "files")

    def lines(self, pattern: str, ignore_case: bool) -> str:
        paths = list(self._paths(self._deadline - SEARCH_SECONDS / 2))
        real = [os.path.realpath(path) if os.path.islink(path) else path for path in paths]
        job = {"pattern": composed(pattern), "ignore_case": ignore_case, "paths": real}
        command = [sys.executable, "-I", "-S", "-W", "ignore", str(Path(__file__).with_name("grep.py"))]
        try:
            output = subprocess.run(
                command,
                input=json.dumps(job | {"max_matches": MAX_MATCHES + 1, "seconds": SEARCH_SECONDS}).encode(),
                capture_output=True,
                timeout=max(self._deadline - time.monotonic(), SEARCH_SECONDS / 2),
                check=True,
            ).stdout
        except subprocess.TimeoutExpired as stopped:
            output = stopped.stdout or b""
            self._timed_out = True
        except subprocess.CalledProcessError as failed:
            reason = failed.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ToolError(reason or "The search process was killed.") from None
        found: list[str] = []
        remarked: dict[str, list[str]] = {remark: [] for remark in _REMARKS}
        for index, number, text in map(json.loads, output.split(b"\n")[:-1]):
            name = self._folder.name_of(paths[index])
            if number:
                found.append(f"{name}:{number}:{text}")
            elif len(paths) == 1 or not _BINARY_SUFFIX.search(name):
                remarked[text].append(name)
        notes = [f"[{_REMARKS[remark]}: {_join_names(names)}]" for remark, names in remarked.items() if names]
        return "\n".join([self._report(found, MAX_MATCHES, "matches"), *notes])

    def _paths(self, deadline: float) -> Iterator[str]:
        def names(entry: os.DirEntry[str]) -> list[str]:
            return as_typed(entry.path[len(str(self._start)) :]).lstrip("/").split("/")

        def in_time() -> bool:
            self._timed_out = time.monotonic() > deadline
            return not self._timed_out

        def should_enter(entry: os.DirEntry[str]) -> bool:
            wanted = not _SKIPPED.fullmatch(entry.name) or self._glob.mentions(entry.name)
            return in_time() and wanted and self._glob.may_match_inside(names(entry))

        if self._start.is_file():
            yield str(self._start)
            return
        self._start.stat()  # A mistyped folder is an error, not an empty result.
        for entry in self._folder.walk(self._start, should_enter):
            if not in_time():
                return
            if self._glob.matches(names(entry)):
                yield entry.path

    def _report(self, found: list[str], limit: int, what: str) -> str:
        if len(found) > limit:
            found[limit:] = [f"[Only the first {limit} {what} are shown. Narrow the path or the pattern.]"]
        elif self._timed_out:
            found.append(f"[Out of time, so there may be more {what}. Narrow the path or simplify the pattern.]")
        return "\n".join(found) or f"No {what}."
