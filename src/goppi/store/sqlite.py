"""The store on SQLite, for any number of processes on one host."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec

from goppi.core.entries import Entry, Started, Usage, decode_entry
from goppi.core.errors import Conflict, NotFound, StoreError
from goppi.core.terms import terms
from goppi.core.values import encode, well_formed
from goppi.store import presence, pruning, schema
from goppi.store.base import CANCEL, Append, Spend, Stored, Summary
from goppi.store.connection import Database

_SEQ_BITS = 24
_MAX_ENTRIES = 1 << _SEQ_BITS
_PAGE = 200
_RELEASE_AGAIN_SECONDS = 0.5
_IS_CANCEL = f"data IS NOT NULL AND key LIKE '{CANCEL}%'"
_LISTED = f"SELECT number, holder, {', '.join(Summary.__struct_fields__)} FROM runs"
_GATE = f"""SELECT number, holder,
    (SELECT max(position) FROM entries WHERE position < (number + 1) << {_SEQ_BITS}) - (number << {_SEQ_BITS}) + 1,
    EXISTS (SELECT 1 FROM inbox WHERE run = number AND {_IS_CANCEL})
    FROM runs WHERE id = ?"""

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
        store._presence.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


class SqliteStore:
    def __init__(self, path: Path | None) -> None:
        self._database = Database(path)
        self._presence = presence.Presence(path and Path(f"{path}-holders"))
        self.location = self._database.location
        self.drop_token = self._presence.drop_token

    def new_token(self) -> str:
        try:
            return self._presence.new_token()
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"Cannot write beside the store {self.location} ({error}); choose another.") from None

    def claim(self, run_id: str, token: str) -> None:
        with self._database.writing() as db:
            number, holder = self._find(db, run_id)
            if self._presence.is_alive(holder):
                raise Conflict(f"Run {run_id} is being advanced by process {holder.partition('-')[0]}.")
            if not self._presence.is_alive(token):  # Nobody would release it, and other processes would wait.
                raise Conflict(f"The claim on run {run_id} was given up.")
            db.execute("UPDATE runs SET holder = ? WHERE number = ?", (token, number))

    def release(self, run_id: str, token: str) -> None:
        try:
            self._release(run_id, token)
        except StoreError:  # Such as a full disk. Other processes would wait for as long as this one lives.
            threading.Thread(target=self._keep_releasing, args=(run_id, token), daemon=True).start()

    def _keep_releasing(self, run_id: str, token: str) -> None:
        while os.path.exists(self.location):
            time.sleep(_RELEASE_AGAIN_SECONDS)
            with suppress(StoreError):
                self._release(run_id, token)
                return

    def _release(self, run_id: str, token: str) -> None:
        with self._database.writing() as db:
            db.execute("UPDATE runs SET holder = NULL WHERE id = ? AND holder = ?", (run_id, token))

    def append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        results: list[bool | Exception] = []
        with self._database.writing(durable=any(a.durable for a in batch), size=sum(map(_size, batch))) as db:
            for append in batch:
                try:
                    results.append(_append(db, append))
                except Conflict as refusal:  # Raised before anything is written.
                    results.append(refusal)
        return results

    def append_now(self, append: Append) -> bool | None:
        if append.durable or not (db := self._database.begin_now(_size(append))):
            return None
        try:
            cancel_waits = _append(db, append)
            db.execute("COMMIT")  # Unlike `commit()`, this is compiled only once.
            return cancel_waits
        except sqlite3.Error:
            return None  # `append` will try again and say what is wrong.
        finally:
            self._database.end_now(db)

    def post(self, run_id: str, key: str, message: Entry) -> None:
        with self._database.writing(durable=True) as db:
            row = self._find(db, run_id)[0], key, encode(message)
            if not db.execute("INSERT OR IGNORE INTO inbox VALUES (?, ?, ?)", row).rowcount:
                raise Conflict(f"That call of run {run_id} has been decided already.")

    def inbox(self, run_id: str) -> dict[str, Entry]:
        with self._database.reading() as db:
            return self._inbox(db, self._find(db, run_id)[0])

    def cancelled_runs(self) -> list[str]:
        with self._database.reading() as db:
            query = f"SELECT id FROM runs WHERE number IN (SELECT run FROM inbox WHERE {_IS_CANCEL})"
            return [run_id for (run_id,) in db.execute(query)]

    def load(self, run_id: str) -> Stored:
        with self._database.reading() as db:
            number, holder = self._find(db, run_id)
            chain = [self._entries(db, number, _MAX_ENTRIES)]
            while isinstance(first := chain[-1][0], Started) and first.base:
                chain.append(self._entries(db, self._find(db, first.base.run_id)[0], first.base.length))
            inbox = self._inbox(db, number)
        held = self._presence.is_alive(holder)
        if holder and not held:  # Dead, unless it let go just after we read.
            with self._database.reading() as db:
                moved_on = self._find(db, run_id)[1] != holder
            if moved_on:
                return self.load(run_id)
        return Stored([entry for entries in chain[:0:-1] for entry in entries], chain[0], inbox, held)

    def blob(self, digest: str) -> bytes:
        with self._database.reading() as db:
            row = db.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
        if not row:
            raise NotFound(f"There is no stored content {digest} in {self.location}; its run has been deleted.")
        return bytes(row[0])

    def runs(
        self,
        *,
        agent: str | None = None,
        status: str | None = None,
        owner: str | None = None,
        children: bool = False,
        before: str | None = None,
        text: str | None = None,
    ) -> Iterator[Summary]:
        if text:
            for run in self.runs(agent=agent, status=status, owner=owner, children=children, before=before):
                if set(terms(text).split()) <= set(terms(encode(self.load(run.id).entries).decode()).split()):
                    yield run
            return
        query = f"""{_LISTED} WHERE number < :below AND agent = coalesce(:agent, agent)
            AND (:owner IS NULL OR owner = :owner) AND (:children OR parent IS NULL)
            AND status IN (coalesce(:status, status), 'running') ORDER BY number DESC LIMIT {_PAGE}"""
        filters = well_formed({"agent": agent, "status": status, "owner": owner, "children": children})
        with self._database.reading() as db:
            below = self._find(db, before)[0] if before else 1 << 62
        while True:
            with self._database.reading() as db:
                rows = db.execute(query, filters | {"below": below}).fetchall()
            yield from (run for row in rows if (run := self._summary(row)) and status in (None, run.status))
            if len(rows) < _PAGE:
                return
            below = rows[-1][0]

    def index(self) -> None:
        pass

    def spending(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        agent: str | None = None,
        owner: str | None = None,
    ) -> list[Spend]:
        from goppi.core.charges import charges

        sums: dict[tuple[int, str, str, str], tuple[Usage, float, float]] = {}
        for run in self.runs(agent=agent, owner=owner, children=True):
            for c in charges(self.load(run.id).state()):
                if (since is None or c.day >= since // 86400) and (until is None or c.day * 86400 < until):
                    usage, cost, saved = sums.get(key := (c.day, run.agent, c.model, c.item), (Usage(), 0, 0))
                    sums[key] = usage + c.usage, cost + c.cost, saved + c.saved
        return [Spend(*key, *sums[key]) for key in sorted(sums)]

    def costliest(self, limit: int, since: float | None = None, agent: str | None = None) -> list[Summary]:
        runs = [run for run in self.runs(agent=agent) if run.updated_at >= (since or 0)]
        return sorted(runs, key=lambda run: -run.cost)[:limit]

    def _summary(self, row: tuple[Any, ...] | None) -> Summary | None:
        while row:
            number, holder, run = row[0], row[1], Summary(*row[2:])
            if run.status != "running" or self._presence.is_alive(holder):
                return run
            with self._database.reading() as db:  # Dead, unless it let go after we read.
                earlier, row = row, db.execute(f"{_LISTED} WHERE number = ? AND id = ?", (number, run.id)).fetchone()
            if row == earlier:
                return msgspec.structs.replace(run, status="stopped", reason="interrupted")
        return None

    def resolve(self, prefix: str) -> str:
        if not _could_be_id(prefix):
            raise self._missing(prefix)
        with self._database.reading() as db:
            query = "SELECT id FROM runs WHERE id >= ? ORDER BY id LIMIT 2"
            found: list[str] = [row[0] for row in db.execute(query, (prefix,)) if row[0].startswith(prefix)]
        if not found:
            raise self._missing(prefix)
        if len(found) > 1 and found[0] != prefix:
            raise NotFound(f"Several runs begin with {prefix}; give more of the id.")
        return found[0]

    def prune(self, *, run_ids: Sequence[str] = (), before: float | None = None) -> list[str]:
        with self._database.writing(durable=True) as db:
            for run_id in run_ids:
                self._find(db, run_id)
            doomed = pruning.choose(
                lambda sql, *values: db.execute(sql, values), self._presence.is_alive, run_ids, before
            )
            numbers = [(number,) for number in doomed.values()]
            spans = [_span(number, _MAX_ENTRIES) for (number,) in numbers]
            db.executemany("DELETE FROM entries WHERE position >= ? AND position < ?", spans)
            db.executemany("DELETE FROM inbox WHERE run = ?", numbers)
            db.executemany("DELETE FROM blob_uses WHERE run = ?", numbers)
            db.executemany("DELETE FROM runs WHERE number = ?", numbers)
            db.execute("DELETE FROM blobs WHERE digest NOT IN (SELECT digest FROM blob_uses)")
            if doomed:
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

    def _find(self, db: sqlite3.Connection, run_id: str) -> tuple[int, Any]:
        query = "SELECT number, holder FROM runs WHERE id = ?"
        if _could_be_id(run_id) and (row := db.execute(query, (run_id,)).fetchone()):
            return row[0], row[1]
        raise self._missing(run_id)

    def _missing(self, run_id: object) -> NotFound:
        shown = run_id if _could_be_id(run_id) else repr(run_id)
        return NotFound(f"There is no run {shown:.200} in {self.location}.")

    def _entries(self, db: sqlite3.Connection, number: int, length: int) -> list[Entry]:
        query = "SELECT data FROM entries WHERE position >= ? AND position < ? ORDER BY position"
        return [self._decode(data) for (data,) in db.execute(query, _span(number, length))]

    def _inbox(self, db: sqlite3.Connection, number: int) -> dict[str, Entry]:
        rows = db.execute("SELECT key, data FROM inbox WHERE run = ? AND data IS NOT NULL ORDER BY rowid", (number,))
        return {key: self._decode(data) for key, data in rows}

    def _decode(self, data: bytes) -> Entry:
        try:
            entry: Entry = decode_entry(data)
        except msgspec.DecodeError as error:
            raise StoreError(f"An entry in {self.location} is damaged, or from a newer goppi: {error}.") from None
        return entry


def _could_be_id(value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and value != ""


def _span(number: int, length: int) -> tuple[int, int]:
    return number << _SEQ_BITS, (number << _SEQ_BITS) + length


def _size(append: Append) -> int:
    return sum(map(len, append.entries)) + sum(map(len, append.blobs.values()))


def _append(db: sqlite3.Connection, append: Append) -> bool:
    row = db.execute(_GATE, (append.run_id,)).fetchone()
    if append.creates:
        if row:
            raise Conflict(f"Run {append.run_id} has just been started by someone else.")
        number, cancelled = _create(db, append, *append.creates), False
    elif not row or row[1:3] != (append.token, append.seq):
        raise Conflict(f"Run {append.run_id} is no longer held by this process.")
    elif append.seq + len(append.entries) >= _MAX_ENTRIES:
        raise Conflict(f"Run {append.run_id} has the most entries that a journal can hold.")
    else:
        number, cancelled = row[0], row[3]
    position = (number << _SEQ_BITS) + append.seq
    db.executemany("INSERT INTO entries VALUES (?, ?)", enumerate(append.entries, position))
    for digest, data in append.blobs.items():
        db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (digest, data))
        db.execute("INSERT OR IGNORE INTO blob_uses VALUES (?, ?)", (number, digest))
    for key in append.taken:
        db.execute("UPDATE inbox SET data = NULL WHERE run = ? AND key = ?", (number, key))
    if cancelled and append.taken:
        cancelled = db.execute(_GATE, (append.run_id,)).fetchone()[3]
    if append.totals:
        db.execute(
            "UPDATE runs SET status = ?, reason = ?, turns = ?, cost = ?, updated_at = ? WHERE number = ?",
            (*append.totals, append.at, number),
        )
    if append.releases:
        db.execute("UPDATE runs SET holder = NULL WHERE number = ?", (number,))
    return bool(cancelled)


def _create(db: sqlite3.Connection, append: Append, started: Started, prompt: str) -> int:
    base = started.base.run_id if started.base else None
    if base and not db.execute("SELECT 1 FROM runs WHERE id = ?", (base,)).fetchone():
        raise Conflict(f"Run {base} has just been deleted.")
    place = started.kind, started.parent, started.owner
    number = db.execute(
        "INSERT INTO runs VALUES (NULL, ?, ?, ?, 'running', NULL, 0, 0, ?, ?, ?, ?, ?, ?, ?, ?)",
        (append.run_id, started.agent, started.model, started.at, started.at, prompt, *place, base, append.token),
    ).lastrowid
    assert number
    return number
