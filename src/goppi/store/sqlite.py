"""The store on SQLite, for any number of processes on one host."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from goppi.core.entries import Started
from goppi.core.errors import Conflict, NotFound, StoreError
from goppi.store import presence, pruning, schema
from goppi.store.base import Append
from goppi.store.connection import Database
from goppi.store.search import Document
from goppi.store.sql import RELEASE, SqlStore, refusal
from goppi.store.tables import IS_CANCEL, LENGTH, MAX_ENTRIES, PAGE, SEQ_BITS, charge_row

_GATE = f"""SELECT number, holder, {LENGTH}, status, EXISTS (SELECT 1 FROM inbox WHERE run = number AND {IS_CANCEL})
    FROM runs WHERE id = ?"""
_CREATE = """INSERT INTO runs (
    id, agent, model, status, turns, cost, started_at, updated_at, prompt, kind, parent, is_root, owner, base, holder,
    unindexed
) VALUES (?, ?, ?, 'running', 0, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
_MARK = "UPDATE runs SET unindexed = iif(?, NULL, unindexed) WHERE number = ? AND unindexed = ?"

_open: "weakref.WeakValueDictionary[tuple[Path, int], SqliteStore]" = weakref.WeakValueDictionary()
_opening = threading.Lock()
_forking = ExitStack()


def open_sqlite(path: Path, *, create: bool) -> "SqliteStore":
    """All of a process's agents share one store for each file."""
    try:
        with _opening:
            if create:
                schema.create_private(path)
            elif not path.exists():
                raise NotFound(f"There is no store at {path}; give --store or set GOPPI_STORE.")
            file = path.stat()
            # An empty file is a new one, even if it has the inode of a deleted store.
            if (store := _open.get(key := (path, file.st_ino))) is None or not file.st_size:
                schema.check_file(path)
                store = _open[key] = SqliteStore(path)
            return store
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StoreError(
            f"Cannot open the store {path} ({cause}); choose another with store= or GOPPI_STORE."
        ) from None


def _before_fork() -> None:
    """A child that inherits a connection believes that it has the parent's locks, and its commits get lost."""
    _forking.enter_context(_opening)
    for store in list(_open.values()):
        _forking.enter_context(store._database.disconnected())
    _forking.enter_context(presence.in_sqlite)


def _after_fork() -> None:
    _forking.pop_all().close()


def _after_fork_in_child() -> None:
    _after_fork()
    for store in list(_open.values()):
        store.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


class SqliteStore(SqlStore):
    def __init__(self, path: Path | None) -> None:
        self._database = Database(path)
        super().__init__(self._database, presence.Presence(path and Path(f"{path}-holders")))

    def new_token(self) -> str:
        try:
            return self._holders.new_token()
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"Cannot write beside the store {self.location} ({error}); choose another.") from None

    def append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        with self._database.writing(durable=any(a.durable for a in batch), size=sum(map(_size, batch))) as db:
            return _append_all(db, batch)

    def append_now(self, batch: Sequence[Append]) -> list[bool | Exception] | None:
        size = 0
        for append in batch:
            if append.durable:
                return None
            size += _size(append)
        if not (db := self._database.begin_now(size)):
            return None
        try:
            results = _append_all(db, batch)
            db.execute("COMMIT")  # Unlike `commit()`, this is compiled only once.
            return results
        except sqlite3.Error:
            return None  # `append` will try again and say what is wrong.
        finally:
            self._database.end_now(db)

    def prune(self, *, run_ids: Sequence[str] = (), before: float | None = None) -> list[str]:
        with self._database.writing(durable=True) as db:
            if doomed := self._doomed(db, run_ids, before):
                pruning.delete(db, list(doomed.values()))
                db.execute("INSERT INTO search (search) VALUES ('optimize')")  # Until then it keeps deleted terms.
                db.execute("INSERT INTO unerased VALUES (randomblob(8))")
            unerased = db.execute("SELECT prune FROM unerased").fetchall()
        if unerased:
            try:
                self._database.erase_freed()
            except StoreError as error:
                raise StoreError(f"{error} The runs are deleted, but their bytes stay until the next prune.") from error
            with self._database.writing() as db:
                db.executemany("DELETE FROM unerased WHERE prune = ?", unerased)
        return list(doomed)

    def _release(self, run_id: str, token: str) -> None:
        self._database.change(RELEASE, run_id, token)

    def _may_come_back(self) -> bool:
        return os.path.exists(self.location)

    def _matches(self, terms: list[str], below: int) -> list[int]:
        query = f"SELECT rowid FROM search WHERE search MATCH ? AND rowid < ? ORDER BY rowid DESC LIMIT {PAGE}"
        return [number for (number,) in self._database.query(query, " ".join(f'"{term}"' for term in terms), below)]

    def _save_documents(self, documents: list[Document]) -> None:
        with self._database.writing(size=4 * sum(len(document.terms) for document in documents)) as db:
            current = [d for d in documents if db.execute(_MARK, (d.is_final, d.number, d.token)).rowcount]
            db.executemany("REPLACE INTO search (rowid, terms) VALUES (?, ?)", [(d.number, d.terms) for d in current])


def _size(append: Append) -> int:
    return sum(map(len, append.entries)) + sum(map(len, append.blobs.values()))


def _append_all(db: sqlite3.Connection, batch: Sequence[Append]) -> list[bool | Exception]:
    results: list[bool | Exception] = []
    for append in batch:
        try:
            results.append(_append(db, append))
        except Conflict as refusal:  # Raised before anything is written.
            results.append(refusal)
    return results


def _append(db: sqlite3.Connection, append: Append) -> bool:
    row = db.execute(_GATE, (append.run_id,)).fetchone()
    if append.creates:
        if row:
            raise refusal(append, "exists")
        number, status, cancelled = _create(db, append, *append.creates), "running", False
    elif not row or row[1:3] != (append.token, append.seq):
        raise refusal(append, "lost")
    elif append.seq + len(append.entries) >= MAX_ENTRIES:
        raise refusal(append, "full")
    else:
        number, _, _, status, cancelled = row
    db.executemany("INSERT INTO entries VALUES (?, ?)", enumerate(append.entries, (number << SEQ_BITS) + append.seq))
    for digest, data in append.blobs.items():
        db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (digest, data))
        db.execute("INSERT OR IGNORE INTO blob_uses VALUES (?, ?)", (number, digest))
    for key in append.taken:
        db.execute("UPDATE inbox SET data = NULL WHERE run = ? AND key = ?", (number, key))
    if cancelled and append.taken:
        cancelled = db.execute(_GATE, (append.run_id,)).fetchone()[4]
    if totals := append.totals:
        # Apart, since SQLite rewrites the indexes on every column that is set, whether or not it changes.
        if totals[0] != status or totals[1]:
            db.execute("UPDATE runs SET status = ?, reason = ? WHERE number = ?", (*totals[:2], number))
        query = "UPDATE runs SET turns = ?, cost = ?, updated_at = ? WHERE number = ?"
        db.execute(query, (totals[2], totals[3], append.at, number))
    if append.releases:
        db.execute("UPDATE runs SET holder = NULL, spent = iif(is_root, cost, NULL) WHERE number = ?", (number,))
        db.execute("DELETE FROM charges WHERE run = ?", (number,))
        rows = [(number, *charge_row(charge)) for charge in append.charges]
        db.executemany("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        if append.announces:
            last = (number << SEQ_BITS) + append.seq + len(append.entries) - 1
            db.execute(
                "INSERT INTO outbox SELECT ?, ?, 0 FROM runs WHERE number = ? AND is_root", (last, append.at, number)
            )
    return bool(cancelled)


def _create(db: sqlite3.Connection, append: Append, started: Started, prompt: str) -> int:
    base = started.base.run_id if started.base else None
    if base and not db.execute("SELECT 1 FROM runs WHERE id = ?", (base,)).fetchone():
        raise refusal(append, "no base")
    facts = append.run_id, started.agent, started.model, started.at, started.at, prompt
    place = started.kind, started.parent, started.parent is None, started.owner, base
    number = db.execute(_CREATE, (*facts, *place, append.token, append.token)).lastrowid
    assert number
    return number
