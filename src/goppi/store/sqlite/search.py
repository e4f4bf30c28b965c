"""The full-text index on SQLite, in parts that each cover a range of runs.

FTS5 keeps the terms of a deleted row until its whole table is merged. Each part is a table of a limited size, so a
prune merges only the parts that had its runs.
"""

import sqlite3
from collections.abc import Iterable

from goppi.store.search import Document
from goppi.store.tables import PAGE

PART_BYTES = 8 * 2**20  # A part takes no newer runs once it has this many bytes of terms.


def matches(terms: list[str], below: int, db: sqlite3.Connection) -> list[int]:
    """One page of the numbers of the runs that have all the terms. They descend, starting under `below`."""
    found: list[int] = []
    wanted = " ".join(f'"{term}"' for term in terms)
    for (part,) in db.execute("SELECT part FROM search_parts WHERE part < ? ORDER BY part DESC", (below,)).fetchall():
        query = f"SELECT rowid FROM search_{part} WHERE search_{part} MATCH ? AND rowid < ? ORDER BY rowid DESC LIMIT ?"
        found += [number for (number,) in db.execute(query, (wanted, below, PAGE - len(found))).fetchall()]
        if len(found) == PAGE:
            break
    return found


def save(db: sqlite3.Connection, documents: list[Document]) -> None:
    """The documents must be in ascending order of their numbers."""
    unmark = "UPDATE runs SET unindexed = iif(?, NULL, unindexed) WHERE number = ? AND unindexed = ?"
    by_part: dict[int, list[tuple[int, str]]] = {}
    for document in documents:
        number = document.number
        if not db.execute(unmark, (document.is_final, number, document.token)).rowcount:
            continue  # The run has been claimed again or pruned since it was read.
        query = "SELECT part, last, size FROM search_parts WHERE part <= ? ORDER BY part DESC LIMIT 1"
        part, last, size = db.execute(query, (number,)).fetchone() or (0, 0, 0)
        if not part or (number > last and size >= PART_BYTES):
            part = number
            _create(db, part)
        added = len(document.terms) if number > last else 0  # A run that is indexed again was counted the first time.
        query = "UPDATE search_parts SET last = max(last, ?), size = size + ? WHERE part = ?"
        db.execute(query, (number, added, part))
        by_part.setdefault(part, []).append((number, document.terms))
    for part, rows in by_part.items():
        db.executemany(f"REPLACE INTO search_{part} (rowid, terms) VALUES (?, ?)", rows)


def delete(db: sqlite3.Connection, numbers: Iterable[int]) -> None:
    """The terms of these runs stay in the file until `merge_one` has nothing left to do."""
    for number in sorted(numbers):
        (part,) = db.execute("SELECT max(part) FROM search_parts WHERE part <= ?", (number,)).fetchone()
        if part and db.execute(f"DELETE FROM search_{part} WHERE rowid = ?", (number,)).rowcount:
            db.execute("UPDATE search_parts SET has_deleted = 1 WHERE part = ?", (part,))


def merge_one(db: sqlite3.Connection) -> bool:
    """Remove the deleted terms from one part. Gives False if no part has any."""
    (part,) = db.execute("SELECT min(part) FROM search_parts WHERE has_deleted").fetchone()
    if part is None:
        return False
    (last,) = db.execute(f"SELECT max(id) FROM search_{part}_content").fetchone()
    if last is None:
        db.execute(f"DROP TABLE search_{part}")
        db.execute("DELETE FROM search_parts WHERE part = ?", (part,))
    else:
        db.execute(f"INSERT INTO search_{part} (search_{part}) VALUES ('optimize')")
        # `last` may go down, because new runs reuse the highest numbers after a prune.
        db.execute("UPDATE search_parts SET has_deleted = 0, last = ? WHERE part = ?", (last, part))
    return True


def _create(db: sqlite3.Connection, part: int) -> None:
    # The rowid is the run's number. goppi has already made the terms, so the tokenizer only splits them at spaces.
    db.execute(f"CREATE VIRTUAL TABLE search_{part} USING fts5(terms, tokenize = ascii, detail = none, columnsize = 0)")
    # Pages are small, because a search decodes a whole page to find one run among those that have a common term.
    db.execute(f"INSERT INTO search_{part} (search_{part}, rank) VALUES ('pgsz', 250)")
    db.execute("INSERT INTO search_parts VALUES (?, 0, 0, 0)", (part,))
