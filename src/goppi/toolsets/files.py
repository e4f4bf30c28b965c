"""Tools to read, search and, if allowed, change the files of one folder."""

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
_searches = threading.BoundedSemaphore(16)  # Each grep is a process with three pipes, and descriptors are few.
SEARCH_SECONDS = 10.0
MOST_FILES = 500
MOST_MATCHES = 200
# Not entered unless the search starts in one, or its pattern names it.
_SKIPPED = re.compile(r"node_modules|__pycache__|\.?venv|\.tox|\.(mypy|pytest|ruff)_cache")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_REMARKS = {
    "doubtful": "Not plain UTF-8 text, so matches may have been missed in",
    "skipped": "Not searched, being unreadable or not UTF-8 text",
}
_MOST_NAMED = 20
# Nobody expects words in these, and their names would crowd out those of the files that matter.
_WORDLESS = re.compile(r"\.(png|jpe?g|gif|webp|ico|woff2?|[ot]tf|mp[34]|wav|pyc|class|so|o|DS_Store)$", re.IGNORECASE)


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


class Glob:
    """`*`, `?`, `[a-z]`, `{a,b}` and `**`. Without a slash, it matches a name at any depth."""

    def __init__(self, pattern: str) -> None:
        if len(pattern) > 1024 or len(choices := list(islice(_expand(as_typed(pattern)), 65))) > 64:
            raise ToolError("A glob has at most 1,024 characters and 64 alternatives.")
        if any(choice.startswith("/") or ".." in choice.split("/") for choice in choices):
            raise ToolError("A glob is relative to `path`: it cannot start with / or hold `..`.")
        self._choices = [Path(choice if "/" in choice else f"**/{choice}").parts for choice in choices]

    def names(self, folder: str) -> bool:
        return any(folder in choice for choice in self._choices)

    def matches(self, names: list[str]) -> bool:
        return any(len(choice) in _reached(choice, names) for choice in self._choices)

    def may_match_below(self, names: list[str]) -> bool:
        return any(_reached(choice, names) - {len(choice)} for choice in self._choices)


def _expand(pattern: str) -> Iterator[str]:
    if not (braces := _BRACES.search(pattern)):
        yield pattern
        return
    for choice in braces[1].split(","):
        yield from _expand(pattern[: braces.start()] + choice + pattern[braces.end() :])


def _reached(parts: tuple[str, ...], names: list[str]) -> set[int]:
    """How many parts of the pattern these names can have used up. All ways at once, so it never backtracks."""
    reached = {0}
    for name in names:
        before, reached = reached, set()
        for at, part in enumerate(parts):
            if at in before and part == "**":
                before.add(at + 1)
                reached |= {at, at + 1}
            elif at in before and fnmatch.fnmatchcase(name, part):
                reached.add(at + 1)
    return reached


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


class Search:
    """One search under `start`, with one deadline."""

    def __init__(self, folder: Folder, start: Path, glob: str) -> None:
        self._folder, self._start, self._glob = folder, start, Glob(glob)
        self._deadline = time.monotonic() + SEARCH_SECONDS
        self._cut_short = False

    def files(self) -> str:
        found = [self._folder.name_of(path) for path in islice(self._paths(self._deadline), MOST_FILES + 1)]
        return self._report(found, MOST_FILES, "files")

    def lines(self, pattern: str, ignore_case: bool) -> str:
        paths = list(self._paths(self._deadline - SEARCH_SECONDS / 2))
        real = [os.path.realpath(path) if os.path.islink(path) else path for path in paths]
        job = {"pattern": composed(pattern), "ignore_case": ignore_case, "paths": real}
        command = [sys.executable, "-I", "-S", "-W", "ignore", str(Path(__file__).with_name("grep.py"))]
        try:
            output = subprocess.run(
                command,
                input=json.dumps(job | {"most": MOST_MATCHES + 1, "seconds": SEARCH_SECONDS}).encode(),
                capture_output=True,
                timeout=max(self._deadline - time.monotonic(), SEARCH_SECONDS / 2),
                check=True,
            ).stdout
        except subprocess.TimeoutExpired as stopped:
            output, self._cut_short = stopped.stdout or b"", True
        except subprocess.CalledProcessError as failed:
            reason = failed.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ToolError(reason or "The search was ended from outside.") from None
        found: list[str] = []
        remarked: dict[str, list[str]] = {remark: [] for remark in _REMARKS}
        for index, number, text in map(json.loads, output.split(b"\n")[:-1]):
            name = self._folder.name_of(paths[index])
            if number:
                found.append(f"{name}:{number}:{text}")
            elif len(paths) == 1 or not _WORDLESS.search(name):
                remarked[text].append(name)
        notes = [f"[{_REMARKS[remark]}: {_listed(names)}]" for remark, names in remarked.items() if names]
        return "\n".join([self._report(found, MOST_MATCHES, "matches"), *notes])

    def _paths(self, deadline: float) -> Iterator[str]:
        def names(entry: os.DirEntry[str]) -> list[str]:
            return as_typed(entry.path[len(str(self._start)) :]).lstrip("/").split("/")

        def in_time() -> bool:
            self._cut_short = time.monotonic() > deadline
            return not self._cut_short

        def enters(entry: os.DirEntry[str]) -> bool:
            wanted = not _SKIPPED.fullmatch(entry.name) or self._glob.names(entry.name)
            return in_time() and wanted and self._glob.may_match_below(names(entry))

        if self._start.is_file():
            yield str(self._start)
            return
        self._start.stat()  # A mistyped folder is an error, not an empty result.
        for entry in self._folder.walk(self._start, enters):
            if not in_time():
                return
            if self._glob.matches(names(entry)):
                yield entry.path

    def _report(self, found: list[str], most: int, what: str) -> str:
        if len(found) > most:
            found[most:] = [f"[Only the first {most} {what} are shown. Narrow the path or the pattern.]"]
        elif self._cut_short:
            found.append(f"[Out of time, so there may be more {what}. Narrow the path or simplify the pattern.]")
        return "\n".join(found) or f"No {what}."
