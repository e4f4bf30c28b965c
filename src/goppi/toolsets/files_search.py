"""Finding files by name and lines by pattern, in bounded time and with bounded output."""

import fnmatch
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from goppi.tools.context import ToolError
from goppi.toolsets.folder import Folder, as_typed, composed

SECONDS = 10.0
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
        self._deadline = time.monotonic() + SECONDS
        self._cut_short = False

    def files(self) -> str:
        found = [self._folder.name_of(path) for path in islice(self._paths(self._deadline), MOST_FILES + 1)]
        return self._report(found, MOST_FILES, "files")

    def lines(self, pattern: str, ignore_case: bool) -> str:
        paths = list(self._paths(self._deadline - SECONDS / 2))
        real = [os.path.realpath(path) if os.path.islink(path) else path for path in paths]
        job = {"pattern": composed(pattern), "ignore_case": ignore_case, "paths": real}
        command = [sys.executable, "-I", "-S", "-W", "ignore", str(Path(__file__).with_name("files_grep.py"))]
        try:
            output = subprocess.run(
                command,
                input=json.dumps(job | {"most": MOST_MATCHES + 1, "seconds": SECONDS}).encode(),
                capture_output=True,
                timeout=max(self._deadline - time.monotonic(), SECONDS / 2),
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
