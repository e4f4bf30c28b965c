"""The store on SQLite, for any number of processes on one host."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from goppi.core.entries import Started
from goppi.core.errors import Conflict, NotFound, StoreError
from goppi.store import erasing, presence, pruning, schema, search_parts
from goppi.store.base import Append
from goppi.store.connection import Database
from goppi.store.search import Document
from goppi.store.sql import RELEASE, SqlStore, refusal
from goppi.store.tables import IS_CANCEL, LENGTH, MAX_ENTRIES, SEQ_BITS, charge_row

_GATE = f"""SELECT number, holder, {LENGTH}, EXISTS (SELECT 1 FROM inbox WHERE run = number AND {IS_CANCEL}),
    status, reason, due_at FROM runs WHERE id = ?"""
_CREATE = """INSERT INTO runs (
    id, agent, model, status, turns, cost, started_at, updated_at, prompt, kind, parent, is_root, owner, base, holder,
    unindexed, due_at
) VALUES (?, ?, ?, 'running', 0, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)"""
_MARK = "UPDATE runs SET unindexed = iif(?, NULL, unindexed) WHERE number = ? AND unindexed = ?"
_PRUNE_STEP = 20  # Runs.
_PRUNE_SECONDS = 0.03  # A prune commits once a transaction has taken this long.
_PRUNE_PAUSE = 0.01  # Longer than a waiting writer sleeps between two tries.

_open: "weakref.WeakValueDictionary[Path, SqliteStore]" = weakref.WeakValueDictionary()
_on_files: "weakref.WeakSet[SqliteStore]" = weakref.WeakSet()  # Also those that are not shared, or no longer.
_opening = threading.Lock()
_forking = ExitStack()


def open_sqlite(path: Path, *, create: bool, read_only: bool = False) -> "SqliteStore":
    """All of a process's agents share one store for each file."""
    try:
        with _opening:
            if (store := _open.get(path)) and store._database.is_lost:
                # SQLite would share what it knows of the old files with any new connection in this process.
                _open.pop(path)._database.close()
                store = None
            if create:
                schema.create_private(path)
            elif not path.exists():
                raise NotFound(f"There is no store at {path}; give --store or set GOPPI_STORE.")
            if not path.is_file() or path.stat().st_size == 1:  # SQLite takes one byte for an empty database.
                raise sqlite3.DatabaseError("file is not a database")
            if store is None and (read_only or not os.access(path, os.W_OK)):
                return SqliteStore(path, read_only=True)
            return store or _open.setdefault(path, SqliteStore(path))
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StoreError(
            f"Cannot open the store {path} ({cause}); choose another with store= or GOPPI_STORE."
        ) from None


def _before_fork() -> None:
    """A child that inherits a connection believes that it has the parent's locks, and its commits get lost."""
    _forking.enter_context(_opening)
    for store in list(_on_files):
        _forking.enter_context(store._database.disconnected())
    _forking.enter_context(presence.in_sqlite)


def _after_fork() -> None:
    _forking.pop_all().close()


def _after_fork_in_child() -> None:
    _after_fork()
    for store in list(_on_files):
        store.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


class SqliteStore(SqlStore):
    def __init__(self, path: Path | None, *, read_only: bool = False) -> None:
        self._database = Database(path, read_only=read_only)
        self._presence = presence.Presence(path and Path(f"{path}-holders"))
        super().__init__(self._database, self._presence)
        if path:
            _on_files.add(self)

    def new_token(self) -> str:
        with self._beside_the_store():
            self._presence.renew()
            return self._presence.new_token()

    def append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        with self._beside_the_store():
            self._presence.renew()
        with self._database.writing(durable=any(a.durable for a in batch), size=sum(map(_size, batch))) as db:
            return _append_all(db, batch)

    def append_now(self, batch: Sequence[Append]) -> list[bool | Exception] | None:
        size, begins_or_ends = 0, False
        for append in batch:
            if append.durable:
                return None
            size += _size(append)
            begins_or_ends = begins_or_ends or append.releases or not append.seq
        if not (db := self._database.begin_now(size, check_files=begins_or_ends)):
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
        """In short transactions, so that other writers go on. If it is cut short, the next prune erases for it."""
        doomed = self._database.read(lambda db: self._doomed(db, run_ids, before))
        deleted = self._delete(doomed, set(run_ids), before)
        try:
            self._erase()
        except StoreError as error:
            raise StoreError(f"{error} The runs are deleted, but their bytes stay until the next prune.") from error
        if spared := [run_id for run_id in run_ids if run_id not in deleted]:
            raise Conflict(f"Run {spared[0]} was not deleted: someone else used or deleted it meanwhile.")
        return [run_id for run_id in doomed if run_id in deleted]

    def _delete(self, doomed: dict[str, int], named: set[str], before: float | None) -> set[str]:
        """The newest go first, since a run may go only after those that build on it, or with them."""
        remaining = sorted(doomed, key=doomed.__getitem__)
        step: dict[str, int] = {}  # What one step could not delete stays here for the next.
        deleted: set[str] = set()
        while remaining:
            with self._database.writing() as db:
                deadline = time.monotonic() + _PRUNE_SECONDS
                while remaining and time.monotonic() < deadline:
                    step |= {run_id: doomed[run_id] for run_id in remaining[-_PRUNE_STEP:]}
                    del remaining[-_PRUNE_STEP:]
                    gone = pruning.choose_again(db, self._holders.is_alive, step, named, before)
                    search_parts.delete(db, gone.values())
                    pruning.delete(db, list(gone.values()))
                    deleted.update(gone)
                    step = {run_id: number for run_id, number in step.items() if run_id not in gone}
                db.execute("INSERT INTO unerased VALUES (randomblob(8))")
            self._let_others_write()
        return deleted

    def _erase(self) -> None:
        unerased = [prune for (prune,) in self._database.query("SELECT prune FROM unerased")]
        if unerased in ([], [schema.FROM_FORMAT_1]):
            return
        while True:
            with self._database.writing() as db:
                if not search_parts.merge_one(db):
                    break
            self._let_others_write()
        if self in _on_files:
            erasing.erase_deleted(self._database, is_from_format_1=schema.FROM_FORMAT_1 in unerased)
        with self._database.writing() as db:
            db.executemany("DELETE FROM unerased WHERE prune = ?", [(prune,) for prune in unerased])

    def _let_others_write(self) -> None:
        self._database.checkpoint()
        time.sleep(_PRUNE_PAUSE)

    @contextmanager
    def _beside_the_store(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self._database.query("SELECT 1")  # If the whole store is gone, this says so.
            raise StoreError(f"Cannot write beside the store {self.location} ({error}); choose another.") from None

    def _release(self, run_id: str, token: str) -> None:
        self._database.change(RELEASE, run_id, token)

    def _may_come_back(self) -> bool:
        return not self._database.is_lost

    def _matches(self, terms: list[str], below: int) -> list[int]:
        return self._database.read(partial(search_parts.matches, terms, below))

    def _save_documents(self, documents: list[Document]) -> None:
        with self._database.writing(size=4 * sum(len(document.terms) for document in documents)) as db:
            current = [d for d in documents if db.execute(_MARK, (d.is_final, d.number, d.token)).rowcount]
            search_parts.save(db, [(document.number, document.terms) for document in current])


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
        number = _create(db, append, *append.creates)
        cancelled = False
        indexed = ("running", None, 0)
    elif not row or row[1:3] != (append.token, append.seq):
        raise refusal(append, "lost")
    elif append.seq + len(append.entries) >= MAX_ENTRIES:
        raise refusal(append, "full")
    else:
        number = row[0]
        cancelled = row[3]
        indexed = row[4:]
    db.executemany("INSERT INTO entries VALUES (?, ?)", enumerate(append.entries, (number << SEQ_BITS) + append.seq))
    for digest, data in append.blobs.items():
        db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (digest, data))
        db.execute("INSERT OR IGNORE INTO blob_uses VALUES (?, ?)", (number, digest))
    for key in append.taken:
        db.execute("UPDATE inbox SET data = NULL WHERE run = ? AND key = ?", (number, key))
    if cancelled and append.taken:
        cancelled = db.execute(_GATE, (append.run_id,)).fetchone()[3]
    if totals := append.totals:
        # Apart, since SQLite rewrites the indexes on every column that is set, whether or not it changes.
        if (changed := (totals.status, totals.reason, totals.due_at)) != indexed:
            db.execute("UPDATE runs SET status = ?, reason = ?, due_at = ? WHERE number = ?", (*changed, number))
        query = "UPDATE runs SET turns = ?, cost = ?, updated_at = ? WHERE number = ?"
        db.execute(query, (totals.turns, totals.cost, append.at, number))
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
