"""The API's memory tool on plain files, with a folder of its own for each scope."""

import hashlib
import inspect
import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import UUID

from goppi.core.errors import SetupError
from goppi.tools.context import Context, ToolError
from goppi.tools.tool import Tool, is_async
from goppi.toolsets import edits
from goppi.toolsets.memory_lessons import ROOT, RULE, Lessons

_SCOPES = ".goppi-scopes"  # A name out of reach of runs without a scope, and of `Files` and `Shell`.
_INDEXES_KEPT = 16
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


class Memory:
    """Lessons that outlast a run, as text files under `folder`.

    Args:
        scope: Names the memory that a run uses. By default it is the run's owner, if it has one.
        max_files: For each scope.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        scope: Callable[[Context], str | int | UUID] | None = None,
        *,
        max_files: int = 20_000,
        max_file_bytes: int = 32_000,
    ) -> None:
        self._root, self._scope = Path(folder).expanduser().resolve(), scope
        if self._root.exists() and not self._root.is_dir():
            raise SetupError(f"Memory: {os.fspath(folder)!r} is not a folder")
        if scope is not None and (not callable(scope) or is_async(scope)):
            raise SetupError("Memory: scope= takes a plain function of Context, such as lambda ctx: ctx.deps.team")
        if min(max_files, max_file_bytes) < 1:
            raise SetupError("Memory: max_files and max_file_bytes must be above zero")
        self._lessons = lru_cache(_INDEXES_KEPT)(lambda root: Lessons(root, max_files, max_file_bytes))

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
        """Where a scope's files are, to read, seed or erase them. None is for runs without a scope."""
        if scope is None:
            return self._root
        # The hash keeps names apart, also where the file system ignores case. The rest is for people.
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
        with edits.explained(fields.get("path") or fields.get("old_path", ROOT)):
            return action(**fields)

    def _search(self, query: str, ctx: Context) -> str:
        """Search the run's memory.

        Args:
            query: A few words that the lesson would contain.
        """
        return self._lessons_for(ctx).search(query)
