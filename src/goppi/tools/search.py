"""Ranked search over short texts in English and Korean, such as tool descriptions and memories."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Iterable

from goppi.text.search_terms import HUMPS, terms

# Names have their own table. In a shared one, BM25 would rank an exact name lower because its text is long.
_RANKED = """
    SELECT rowid FROM (
        SELECT rowid, 4 * rank AS score FROM names WHERE names MATCH :query
        UNION ALL SELECT rowid, rank FROM texts WHERE texts MATCH :query
    ) GROUP BY rowid ORDER BY sum(score), rowid LIMIT :limit
"""
_MAX_QUERY_CHARACTERS = 2000  # The work grows with the number of terms times the documents that have them.
# BM25 discounts a word only if many documents have it. In a small set, even these words may be rare.
_STOP_WORDS = re.compile(
    r"an?|and|are|at|by|can|do|for|from|how|i|in|is|it|me|my|of|on|or|s|that|the|this|to|what|with"
)


class TextIndex:
    """An in-memory index of (name, text) documents. Any thread may search it."""

    def __init__(self, documents: Iterable[tuple[str, str]]) -> None:
        self._names: list[str] = []
        self._by_name: dict[str, str] = {}
        self._lock = threading.Lock()
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        with self._db:
            for table in ("names", "texts"):
                self._db.execute(f"CREATE VIRTUAL TABLE {table} USING fts5(terms, content='', tokenize=porter)")
            for row, (name, text) in enumerate(documents):
                self._db.execute("INSERT INTO names (rowid, terms) VALUES (?, ?)", (row, terms(name)))
                self._db.execute("INSERT INTO texts (rowid, terms) VALUES (?, ?)", (row, terms(text)))
                self._names.append(name)
                self._by_name[name] = name
                self._by_name.setdefault(name.casefold(), name)

    def search(self, query: str, limit: int) -> list[str]:
        """Return names: first those that appear in the query, then the best matches. Ties keep their order."""
        query = query[:_MAX_QUERY_CHARACTERS].strip()
        words = list(dict.fromkeys(terms(query).split()))
        words = [word for word in words if not _STOP_WORDS.fullmatch(word)] or words
        rows = []
        if words and limit > 0:
            any_word = " OR ".join(f'"{word}"' for word in words)
            with self._lock:
                rows = self._db.execute(_RANKED, {"query": any_word, "limit": limit}).fetchall()
        return list(dict.fromkeys(self._named_in(query) + [self._names[row] for (row,) in rows]))[: max(limit, 0)]

    def _named_in(self, query: str) -> list[str]:
        # Within a sentence, a plain word such as `search` is not meant as a name.
        identifiers = [word for word in re.findall(r"[\w-]+", query, re.ASCII) if "_" in word or HUMPS.search(word)]
        found = (self._by_name.get(word) or self._by_name.get(word.casefold()) for word in [query, *identifiers])
        return [name for name in found if name]
