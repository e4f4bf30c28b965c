"""Keeps the full-text index up to date.

A writer only marks its run, by putting its token in the column `unindexed`. Before a search, the reader indexes the
marked runs. So a turn pays nothing for the index.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from goppi.core.entries import CallFinished, Entry, Replied, Resumed, Started
from goppi.core.errors import StoreError
from goppi.store.tables import LENGTH, Connection, Database, Journals, pages
from goppi.text.search_terms import indexed_terms

_BATCH_BYTES = 2**21
# These keys of content blocks have no text that a person would search for.
_NOT_TEXT = frozenset({"type", "id", "tool_use_id", "signature", "data", "encrypted_content", "encrypted_index"})


@dataclass(frozen=True, slots=True, kw_only=True)
class Document:
    """The terms of one run, ready to be saved."""

    number: int
    token: str  # The document is saved only if the run is still marked with this token.
    is_final: bool  # The run had no holder, so its mark can be removed.
    terms: str


class _MarkedRun(NamedTuple):
    number: int
    token: str
    length: int
    has_holder: bool


class Indexer:
    def __init__(self, database: Database, journals: Journals) -> None:
        self._database = database
        self._journals = journals
        self._lock = threading.Lock()
        # A run with a holder keeps its mark. This set avoids indexing it again while its journal is unchanged.
        self._indexed: set[_MarkedRun] = set()

    def catch_up(self, save: Callable[[list[Document]], None]) -> None:
        with self._lock:
            with_holders: set[_MarkedRun] = set()
            for page in self._marked_runs():
                with_holders.update(run for run in page if run.has_holder)
                runs = [run for run in page if run not in self._indexed]
                while runs:
                    texts = self._database.read(partial(self._read_batch, runs))
                    save(list(map(_document, runs, texts, strict=True)))
                    runs = runs[len(texts) :]
            self._indexed = with_holders

    def _marked_runs(self) -> Iterator[list[_MarkedRun]]:
        """Gives one page at a time, oldest first."""
        marked = "FROM runs WHERE unindexed IS NOT NULL"
        numbers = sorted(number for (number,) in self._database.query(f"SELECT number {marked}"))
        for page in pages(numbers):
            query = f"SELECT number, unindexed, {LENGTH}, holder IS NOT NULL {marked} AND number {page} ORDER BY number"
            yield list(map(_MarkedRun._make, self._database.query(query)))

    def _read_batch(self, runs: list[_MarkedRun], db: Connection) -> list[str]:
        """The text of each run, from the first one on, until a batch is full."""
        texts = []
        size = 0
        for run in runs:
            try:
                entries = self._journals.entries(db, run.number)
            except StoreError:  # One damaged run must not break every search.
                entries = []
            texts.append("\n".join(text for entry in entries for text in _texts(db, entry)))
            size += len(texts[-1])
            if size > _BATCH_BYTES:
                break
        return texts


def _document(run: _MarkedRun, text: str) -> Document:
    is_final = bool(text) and not run.has_holder  # A run without text could not be read, so it keeps its mark.
    return Document(number=run.number, token=run.token, is_final=is_final, terms=" ".join(indexed_terms(text)))


def _texts(db: Connection, entry: Entry) -> Iterator[str]:
    if isinstance(entry, Started):
        yield from _strings([entry.run_id, entry.context, entry.prompt])
    elif isinstance(entry, Resumed):
        yield from _strings([entry.context, entry.prompt])
    elif isinstance(entry, Replied):
        yield from _strings(entry.content)
    elif isinstance(entry, CallFinished):
        yield from _strings(entry.content)
        if entry.stored:  # The entry has only an excerpt of a large result.
            rows = db.execute("SELECT data FROM blobs WHERE digest = ?", (entry.stored,)).fetchall()
            yield from (whole.decode() for (whole,) in rows)


def _strings(content: object) -> Iterator[str]:
    """This uses a stack and not recursion, because a model can nest its arguments to any depth."""
    stack = [(content, _NOT_TEXT)]
    while stack:
        value, skipped = stack.pop()
        if isinstance(value, dict):
            is_text = value.get("type") == "text"  # The source of a text document has its text in `data`.
            stack += [
                (item, frozenset() if key == "input" else skipped)  # A call's arguments are indexed whole.
                for key, item in value.items()
                if key not in skipped or (is_text and key == "data")
            ]
        elif isinstance(value, list):
            stack += [(item, skipped) for item in value]
        elif value is not None:
            yield str(value)
