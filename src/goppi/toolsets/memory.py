"""`Memory`: the API's memory tool on plain files, with a separate folder for each scope."""

import hashlib
import inspect
import os
import re
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import UUID

from goppi.core.errors import SetupError
from goppi.tools.context import Context, ToolError
from goppi.tools.search import TextIndex
from goppi.tools.tool import Tool, is_async
from goppi.toolsets import edits
from goppi.toolsets.folder import Folder

_SCOPES = ".goppi-scopes"  # Runs without a scope cannot reach this name, and neither can `Files` or `Shell`.
_MAX_CACHED_SCOPES = 16
_SCHEMA = {
    "properties": {
        "command": {"enum": ["view", "create", "str_replace", "insert", "delete", "rename"]},
        **{
            name: {"type": "string"}
            for name in ("path", "file_text", "old_str", "new_str", "insert_text", "old_path", "new_path")
        },
        "insert_line": {"type": "integer"},
        "view_range": {"type": ["array", "null"], "items": {"type": "integer"}, "minItems": 2, "maxItems": 2},
    },
    "required": ["command"],
    "additionalProperties": False,
}
ROOT = "/memories"
_MAX_SUMMARY_LENGTH = 200
RULE = f"Keep one lesson in each file, with a first line that sums it up in at most {_MAX_SUMMARY_LENGTH} characters."
_MAX_PATH_LENGTH = 200
_LISTING_BYTES = 12_000  # This keeps a listing small enough to reach the model whole.
_MAX_SUBFOLDERS = 30
_MAX_FOUND = 10


class Memory:
    """Lessons that outlast a run, as text files under `folder`.

    Args:
        scope: Names the memory that a run uses. By default it is the run's owner, if it has one.
        max_files: The limit for each scope.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        scope: Callable[[Context], str | int | UUID] | None = None,
        *,
        max_files: int = 20_000,
        max_file_bytes: int = 32_000,
    ) -> None:
        self._root = Path(folder).expanduser().resolve()
        self._scope = scope
        if self._root.exists() and not self._root.is_dir():
            raise SetupError(f"Memory: {os.fspath(folder)!r} is not a folder")
        if scope is not None and (not callable(scope) or is_async(scope)):
            raise SetupError("Memory: scope= takes a plain function of Context, such as lambda ctx: ctx.deps.team")
        if min(max_files, max_file_bytes) < 1:
            raise SetupError("Memory: max_files and max_file_bytes must be above zero")
        self._lessons = lru_cache(_MAX_CACHED_SCOPES)(lambda root: Lessons(root, max_files, max_file_bytes))

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        yield Tool(
            self._command,
            name="memory",
            effect="write",
            input_schema=_SCHEMA,
            reads=lambda input: input.get("command") == "view",
            extra={"type": "memory_20250818"},
        )
        # The API writes the memory tool's description, so the rule goes here.
        description = f"Search {ROOT} by keywords. Call it before a task, and before you save a lesson. {RULE}"
        yield Tool(self._search, name="search_memory", description=description, effect="read")

    def folder_of(self, scope: str | int | UUID | None) -> Path:
        """The folder of a scope, for you to read, seed or erase. Pass None for runs without a scope."""
        if scope is None:
            return self._root
        # The hash keeps scopes apart, even if the file system ignores case. The hint is for people to read.
        hint = "-".join(re.findall(r"[a-z0-9]+", str(scope).lower()))[:40]
        unique = hashlib.sha256(str(scope).encode(errors="surrogatepass")).hexdigest()[:32]
        return self._root / _SCOPES / f"{hint}-{unique}".lstrip("-")

    def _lessons_for(self, ctx: Context) -> Lessons:
        scope: object = ctx.owner
        if self._scope:
            scope = self._scope(ctx)
            # A missing user id must not put everyone in one memory.
            if not isinstance(scope, str | int | UUID) or isinstance(scope, bool) or scope == "":
                raise ToolError(f"Memory is unavailable: its scope= function gave {scope!r:.40}, not a name.")
        return self._lessons(self.folder_of(None if scope is None else str(scope)))

    def _command(self, ctx: Context, command: str, **fields: Any) -> str:
        action: Callable[..., str] = getattr(self._lessons_for(ctx), command)
        try:
            inspect.signature(action).bind(**fields)
        except TypeError as error:
            raise ToolError(f"{command}: {error}.") from None
        with edits.as_tool_errors(fields.get("path") or fields.get("old_path", ROOT)):
            return action(**fields)

    def _search(self, query: str, ctx: Context) -> str:
        """Search the run's memory.

        Args:
            query: A few words that the lesson would contain.
        """
        return self._lessons_for(ctx).search(query)


class Lessons:
    """One scope's memory. Each file has one lesson, with a summary on its first line.

    The public methods are `search` and the commands of the memory tool.
    """

    def __init__(self, root: Path, max_files: int, max_file_bytes: int) -> None:
        # Hide names that start with a dot: temporary files, editors' files and other scopes.
        self._folder = Folder(root, lambda path: os.path.basename(path).startswith("."), links=False)
        self._max_files = max_files
        self._max_file_bytes = max_file_bytes
        self._index_lock = threading.Lock()
        self._indexed: tuple[list[tuple[str, int, int, int]], TextIndex] | None = None

    def view(self, path: str, view_range: list[int] | None = None) -> str:
        real = self._resolve(path)
        first, last = view_range or (1, -1)
        if first < 1 or (last < first and last != -1):
            raise ToolError("view_range is [first, last], counted from 1; last may be -1 for the end.")
        wanted = slice(first - 1, None if last == -1 else last)
        if real == self._folder.root or real.is_dir():
            return self._listing(real, wanted)
        lines = edits.lines_of(self._read(real))
        rows = [f"{number}\t{line}" for number, line in enumerate(lines[wanted], first)]
        return "\n".join(rows) or f"{path} has {len(lines)} lines."

    def create(self, path: str, file_text: str) -> str:
        with self._locked():
            real = self._resolve_new(path)
            if sum(1 for _ in self._files(self._folder.root)) >= self._max_files:
                raise ToolError(f"Not saved: memory is full at {self._max_files:,} files. Merge or delete some.")
            self._save(real, file_text)
        return f"Created {path}."

    def str_replace(self, path: str, old_str: str, new_str: str = "") -> str:
        return self._edit(path, lambda text: edits.replace(text, old_str, new_str))

    def insert(self, path: str, insert_line: int, insert_text: str) -> str:
        return self._edit(path, lambda text: edits.insert(text, insert_line, insert_text))

    def delete(self, path: str) -> str:
        with self._locked():
            real = self._resolve_inside_root(path)
            if real.is_dir():
                shutil.rmtree(real)
            else:
                real.unlink()
        return f"Deleted {path}."

    def rename(self, old_path: str, new_path: str) -> str:
        with self._locked():
            old = self._resolve_inside_root(old_path)
            new = self._resolve_new(new_path)
            old.stat()  # If it is missing, fail before any folder is created.
            if new.is_relative_to(old):
                raise ToolError(f"{old_path} cannot move into itself.")
            new.parent.mkdir(parents=True, exist_ok=True)
            old.rename(new)
        return f"Renamed {old_path} to {new_path}."

    def search(self, query: str) -> str:
        with self._index_lock:
            # People and other processes change the files too, so only the files can say if the index is current.
            state = [(path, s.st_ino, s.st_ctime_ns, s.st_size) for path, s in self._stats(self._folder.root)]
            if self._indexed is None or self._indexed[0] != state:
                self._indexed = state, TextIndex(self._document(path) for path, *_ in state)
            index = self._indexed[1]
        paths = {self._folder.name_of(path): path for path, *_ in state}
        rows = [self._row(paths[name]) for name in index.search(query, _MAX_FOUND)]
        return "\n".join(rows) or "No memory matches. Try other words, or the other language."

    def _resolve(self, path: str) -> Path:
        if path != ROOT and not path.startswith(f"{ROOT}/"):
            raise ToolError(f"A memory's path starts with {ROOT}/.")
        try:
            return self._folder.resolve(path.removeprefix(ROOT).lstrip("/"))
        except ToolError:
            advice = f"Stay inside {ROOT}, without links or names that start with a dot."
            raise ToolError(f"{path[:_MAX_PATH_LENGTH]!r} is not allowed. {advice}") from None

    def _resolve_inside_root(self, path: str) -> Path:
        if (real := self._resolve(path)) == self._folder.root:
            raise ToolError(f"Name a file or folder inside {ROOT}.")
        return real

    def _resolve_new(self, path: str) -> Path:
        if len(path) > _MAX_PATH_LENGTH:
            raise ToolError(f"Not saved: a path has at most {_MAX_PATH_LENGTH} characters.")
        if (real := self._resolve_inside_root(path)).exists():
            raise ToolError(f"{path} exists already. Change it with str_replace, delete it first, or use another name.")
        return real

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with edits.locked(self._folder.root):
            yield

    def _edit(self, path: str, change: Callable[[str], str]) -> str:
        with self._locked():
            real = self._resolve(path)
            self._save(real, change(self._read(real)))
        return f"Edited {path}."

    def _read(self, path: Path) -> str:
        return edits.read_exact(path, self._max_file_bytes)

    def _save(self, path: Path, text: str) -> None:
        if (size := len(text.encode())) > self._max_file_bytes:
            raise ToolError(f"Not saved: {size:,} bytes are over the limit of {self._max_file_bytes:,}. {RULE}")
        summary = _summary(edits.lines_of(text)[:1])
        # One short word is a title, such as `# Notes`. Some languages put no spaces between words.
        is_meaningful = any(map(str.isalpha, summary)) and (" " in summary or len(summary.encode()) >= 16)
        if not is_meaningful or len(summary) > _MAX_SUMMARY_LENGTH:
            fault = f"has {len(summary)} characters" if is_meaningful else "would not be a summary"
            raise ToolError(f"Not saved: the first line {fault}. {RULE} Put the details below it.")
        edits.save(path, text)

    def _files(self, folder: Path) -> Iterator[os.DirEntry[str]]:
        return self._folder.walk(folder, lambda _: True)

    def _stats(self, folder: Path) -> Iterator[tuple[str, os.stat_result]]:
        for entry in self._files(folder):
            with suppress(FileNotFoundError):  # It was deleted after the listing.
                yield entry.path, entry.stat()

    def _lines(self, path: str) -> list[str]:
        """The file's lines, or its error as the only line. One bad file must not stop the model reading the others."""
        try:
            with edits.as_tool_errors("This file"):
                return edits.lines_of(self._read(Path(path)))
        except ToolError as error:
            return [f"[{error}]"]

    def _document(self, path: str) -> tuple[str, str]:
        lines = self._lines(path)
        return self._folder.name_of(path), "\n".join([_summary(lines), *lines])  # The summary counts twice.

    def _row(self, path: str) -> str:
        return f"{ROOT}/{self._folder.name_of(path)}\t{_summary(self._lines(path))[:_MAX_SUMMARY_LENGTH]}"

    def _listing(self, folder: Path, wanted: slice) -> str:
        paths = [path for path, _ in sorted(self._stats(folder), key=lambda file: -file[1].st_mtime_ns)]
        if not paths:
            return f"No memories here yet. {RULE}"
        rows = []
        room = _LISTING_BYTES
        for path in paths[wanted]:
            rows.append(self._row(path))
            if (room := room - len(rows[-1].encode(errors="replace"))) < 0:
                break
        if len(rows) < len(paths):
            depth = len(folder.parts)
            after = wanted.start + len(rows)
            subfolders = Counter(path.split("/")[depth] for path in paths if path.count("/") > depth)
            for name, count in subfolders.most_common(_MAX_SUBFOLDERS):
                rows.append(f"{ROOT}/{self._folder.name_of(folder / name)}/\t[{count:,} files]")
            more = f", or go on with view_range=[{after + 1}, -1]" if after < len(paths) else ""
            rows.append(f"[Not all are shown. Find others with search_memory{more}.]")
        return "\n".join([f"Memories: {len(paths):,}, newest first, each with its summary.", *rows])


def _summary(lines: list[str]) -> str:
    """The first line that is not blank. A file that a person wrote may start with blank lines."""
    return " ".join(next((line for line in lines if line.strip()), "").strip().lstrip("#").split())
