"""Opening a SQLite store, and appending to its journals."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from goppi.core.entries import Started
from goppi.core.errors import Conflict, NotFound, StoreError
from goppi.store.base import Append
from goppi.store.search import Document
from goppi.store.sql import RELEASE, SqlStore, refusal
from goppi.store.sqlite import locks, prune, schema, search
from goppi.store.sqlite.connection import SqliteDatabase
from goppi.store.tables import IS_CANCEL, LENGTH, MAX_ENTRIES, SEQ_BITS, charge_row

_HAS_CANCEL = f"EXISTS (SELECT 1 FROM inbox WHERE run = number AND {IS_CANCEL})"
_BEFORE_APPEND = f"SELECT number, holder, {LENGTH}, {_HAS_CANCEL}, status, reason, due_at FROM runs WHERE id = ?"
_CREATE = """INSERT INTO runs (
    id, agent, model, status, turns, cost, due_at, started_at, updated_at, prompt, kind, parent, is_root, owner, base,
    holder, unindexed
) VALUES (?, ?, ?, 'running', 0, 0, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""

_shared: weakref.WeakValueDictionary[Path, SqliteStore] = weakref.WeakValueDictionary()
_file_stores: weakref.WeakSet[SqliteStore] = weakref.WeakSet()  # This also has the stores that are not shared.
_opening = threading.Lock()
_during_fork = ExitStack()


def open_sqlite(path: Path, *, create: bool, read_only: bool = False) -> SqliteStore:
    """All agents of a process share one store for each file."""
    try:
        with _opening:
            store = _shared.get(path)
            if store and store._database.is_lost:
                # While the old connections are open, SQLite gives new ones what it knows about the old files.
                _shared.pop(path)._database.close()
                store = None
            if create:
                schema.create_private(path)
            elif not path.exists():
                raise NotFound(f"There is no store at {path}; give --store or set GOPPI_STORE.")
            if not path.is_file() or path.stat().st_size == 1:  # SQLite treats a file of one byte as an empty database.
                raise sqlite3.DatabaseError("file is not a database")
            if store is None and (read_only or not os.access(path, os.W_OK)):
                return SqliteStore(path, read_only=True)
            return store or _shared.setdefault(path, SqliteStore(path))
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StoreError(
            f"Cannot open the store {path} ({cause}); choose another with store= or GOPPI_STORE."
        ) from None


def _before_fork() -> None:
    """Close all connections. A child that inherits one believes that it has the parent's locks, and loses commits."""
    _during_fork.enter_context(_opening)
    for store in list(_file_stores):
        _during_fork.enter_context(store._database.disconnected())
    _during_fork.enter_context(locks.using_sqlite)


def _after_fork() -> None:
    _during_fork.pop_all().close()


def _after_fork_in_child() -> None:
    _after_fork()
    for store in list(_file_stores):
        store.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


class SqliteStore(SqlStore):
    def __init__(self, path: Path | None, *, read_only: bool = False) -> None:
        """Without a path, the store is in memory."""
        self._database = SqliteDatabase(path, read_only=read_only)
        self._holder_files = locks.FileHolders(path and Path(f"{path}-holders"))
        super().__init__(self._database, self._holder_files)
        if path:
            _file_stores.add(self)

    def new_token(self) -> str:
        with self._explain_holder_file_errors():
            self._holder_files.restore_own_file()
            return self._holder_files.new_token()

    def append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        with self._explain_holder_file_errors():
            self._holder_files.restore_own_file()
        durable = any(append.durable for append in batch)
        with self._database.writing(durable=durable, size=sum(map(_size, batch))) as db:
            return _append_all(db, batch)

    def append_now(self, batch: Sequence[Append]) -> list[bool | Exception] | None:
        size = 0
        begins_or_ends_a_run = False
        for append in batch:
            if append.durable:
                return None
            size += _size(append)
            if append.releases or not append.seq:
                begins_or_ends_a_run = True
        db = self._database.begin_now(size, check_files=begins_or_ends_a_run)
        if not db:
            return None
        try:
            results = _append_all(db, batch)
            db.execute("COMMIT")  # Unlike `commit()`, this is compiled only once.
            return results
        except sqlite3.Error:
            return None  # `append` will try again and report the error.
        finally:
            self._database.end_now(db)

    def prune(self, *, run_ids: Sequence[str] = (), before: float | None = None) -> list[str]:
        chosen = self._database.read(lambda db: self._runs_to_prune(db, run_ids, before))
        deleted = prune.delete_in_steps(self._database, self._holders.is_alive, chosen, set(run_ids), before)
        try:
            prune.erase(self._database)
        except StoreError as error:
            raise StoreError(f"{error} The runs are deleted, but their bytes stay until the next prune.") from error
        for run_id in run_ids:
            if run_id not in deleted:
                raise Conflict(f"Run {run_id} was not deleted: someone else used or deleted it meanwhile.")
        return [run_id for run_id in chosen if run_id in deleted]

    @contextmanager
    def _explain_holder_file_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self._database.query("SELECT 1")  # If the whole store is gone, this raises a better error.
            raise StoreError(f"Cannot write beside the store {self.location} ({error}); choose another.") from None

    def _release(self, run_id: str, token: str) -> None:
        self._database.change(RELEASE, run_id, token)

    def _can_recover(self) -> bool:
        return not self._database.is_lost

    def _matches(self, terms: list[str], below: int) -> list[int]:
        return self._database.read(partial(search.matches, terms, below))

    def _save_documents(self, documents: list[Document]) -> None:
        with self._database.writing(size=4 * sum(len(document.terms) for document in documents)) as db:
            search.save(db, documents)


def _size(append: Append) -> int:
    return sum(map(len, append.entries)) + sum(map(len, append.blobs.values()))


def _append_all(db: sqlite3.Connection, batch: Sequence[Append]) -> list[bool | Exception]:
    results: list[bool | Exception] = []
    for append in batch:
        try:
            results.append(_append(db, append))
        except Conflict as refused:  # `_append` raises this before it writes anything.
            results.append(refused)
    return results


def _append(db: sqlite3.Connection, append: Append) -> bool:
    """Gives whether a cancel is in the run's inbox. `postgres/append.sql` does the same on PostgreSQL."""
    row = db.execute(_BEFORE_APPEND, (append.run_id,)).fetchone()
    if append.creates:
        if row:
            raise refusal(append, "exists")
        number = _create(db, append, *append.creates)
        has_cancel = False
        old_indexed = ["running", None, 0]
    elif row:
        number, holder, length, has_cancel, *old_indexed = row
        if holder != append.token or length != append.seq:
            raise refusal(append, "lost")
        if length + len(append.entries) >= MAX_ENTRIES:
            raise refusal(append, "full")
    else:
        raise refusal(append, "lost")

    position = (number << SEQ_BITS) + append.seq
    db.executemany("INSERT INTO entries VALUES (?, ?)", enumerate(append.entries, position))
    for digest, data in append.blobs.items():
        db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (digest, data))
        db.execute("INSERT OR IGNORE INTO blob_uses VALUES (?, ?)", (number, digest))
    for key in append.taken:
        db.execute("UPDATE inbox SET data = NULL WHERE run = ? AND key = ?", (number, key))
    if has_cancel and append.taken:
        (has_cancel,) = db.execute(f"SELECT {_HAS_CANCEL} FROM runs WHERE number = ?", (number,)).fetchone()
    if totals := append.totals:
        # SQLite rewrites the indexes of every column that an UPDATE sets, even if the value stays the same. So the
        # columns with an index are set only when they change.
        indexed = [totals.status, totals.reason, totals.due_at]
        if indexed != old_indexed:
            db.execute("UPDATE runs SET status = ?, reason = ?, due_at = ? WHERE number = ?", (*indexed, number))
        query = "UPDATE runs SET turns = ?, cost = ?, updated_at = ? WHERE number = ?"
        db.execute(query, (totals.turns, totals.cost, append.at, number))
    if append.releases:
        _release_with_charges(db, append, number)
    return bool(has_cancel)


def _create(db: sqlite3.Connection, append: Append, started: Started, prompt: str) -> int:
    """Add the run's row, and give its number."""
    base = started.base.run_id if started.base else None
    if base and not db.execute("SELECT 1 FROM runs WHERE id = ?", (base,)).fetchone():
        raise refusal(append, "no base")
    facts = append.run_id, started.agent, started.model, started.at, started.at, prompt, started.kind
    relations = started.parent, started.parent is None, started.owner, base
    number = db.execute(_CREATE, (*facts, *relations, append.token, append.token)).lastrowid
    assert number
    return number


def _release_with_charges(db: sqlite3.Connection, append: Append, number: int) -> None:
    db.execute("UPDATE runs SET holder = NULL, spent = iif(is_root, cost, NULL) WHERE number = ?", (number,))
    db.execute("DELETE FROM charges WHERE run = ?", (number,))
    rows = [(number, *charge_row(charge)) for charge in append.charges]
    db.executemany("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    if append.announces:
        last_position = (number << SEQ_BITS) + append.seq + len(append.entries) - 1
        query = "INSERT INTO outbox SELECT ?, ?, 0 FROM runs WHERE number = ? AND is_root"
        db.execute(query, (last_position, append.at, number))
