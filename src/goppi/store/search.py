"""Full-text search. Writers only mark a run as `unindexed`, with their token, and readers catch the index up."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from goppi.core.entries import CallFinished, Entry, Replied, Resumed, Started
from goppi.core.errors import StoreError
from goppi.store.tables import LENGTH, Connection, Database, Journals, pages
from goppi.text.search_terms import indexed_terms

_MARKED = f"SELECT number, unindexed, {LENGTH}, holder IS NULL FROM runs WHERE unindexed IS NOT NULL AND number"
_BATCH_BYTES = 2**21
# Of content blocks: what is not text to a reader.
_OPAQUE = frozenset({"type", "id", "tool_use_id", "signature", "data", "encrypted_content", "encrypted_index"})


@dataclass(frozen=True, slots=True)
class Document:
    number: int
    token: str  # It is written only while this still marks the run.
    is_final: bool  # Nobody held the run, so the mark can go.
    terms: str


class Indexer:
    def __init__(self, database: Database, journals: Journals) -> None:
        self._database, self._journals = database, journals
        self._lock = threading.Lock()
        self._unfinished: set[tuple[int, str, int]] = set()  # Indexed up to this length, and still marked.

    def catch_up(self, save: Callable[[list[Document]], None]) -> None:
        with self._lock:
            unfinished = set()
            numbers = sorted(
                row[0] for row in self._database.query("SELECT number FROM runs WHERE unindexed IS NOT NULL")
            )
            for page in pages(numbers):
                rows = self._database.query(f"{_MARKED} {page} ORDER BY number")
                unfinished |= {row[:3] for row in rows if not row[3]}
                rows = [row for row in rows if row[3] or row[:3] not in self._unfinished]
                while rows:
                    texts = self._database.read(partial(self._read, rows))
                    save(
                        [
                            Document(number, token, bool(is_final and text), " ".join(indexed_terms(text)))
                            for (number, token, _, is_final), text in zip(rows, texts, strict=False)
                        ]
                    )
                    rows = rows[len(texts) :]
            self._unfinished = unfinished

    def _read(self, rows: list[Any], db: Connection) -> list[str]:
        """The texts of as many of the runs as make a batch."""
        texts, size = [], 0
        for number, *_ in rows:
            try:
                entries = self._journals.entries(db, number)
            except StoreError:  # One damaged run must not end all searching. Without text, it keeps its mark.
                entries = []
            texts.append("\n".join(text for entry in entries for text in _texts(db, entry)))
            if (size := size + len(texts[-1])) > _BATCH_BYTES:
                break
        return texts


def _texts(db: Connection, entry: Entry) -> Iterator[str]:
    if isinstance(entry, Started):
        yield from _strings([entry.run_id, entry.context, entry.prompt], _OPAQUE)
    elif isinstance(entry, Resumed):
        yield from _strings([entry.context, entry.prompt], _OPAQUE)
    elif isinstance(entry, Replied):
        yield from _strings(entry.content, _OPAQUE)
    elif isinstance(entry, CallFinished):
        yield from _strings(entry.content, _OPAQUE)
        if entry.stored and (
            whole := db.execute("SELECT data FROM blobs WHERE digest = ?", (entry.stored,)).fetchone()
        ):
            yield whole[0].decode()


def _strings(value: object, skipped: frozenset[str]) -> Iterator[str]:
    """Without recursion, since a model chooses how deep its arguments go."""
    stack = [(value, skipped)]
    while stack:
        value, skipped = stack.pop()
        if isinstance(value, dict):
            is_text = value.get("type") == "text"  # As the source of a document, it has its text in `data`.
            stack += [
                (item, frozenset() if key == "input" else skipped)
                for key, item in value.items()
                if key not in skipped or (is_text and key == "data")
            ]
        elif isinstance(value, list):
            stack += [(item, skipped) for item in value]
        elif value is not None:
            yield str(value)
