"""Opening a PostgreSQL store, and the parts of the store that differ from SQLite: appends, prunes and searches."""

import os
import threading
import weakref
from collections.abc import Sequence
from itertools import count
from typing import Any

from goppi.core.errors import NotFound, SetupError
from goppi.core.values import Json, encode
from goppi.store import prune
from goppi.store.base import Append
from goppi.store.postgres import schema
from goppi.store.postgres.connection import LOCK_PRUNES, Server, Session, escape, in_transaction
from goppi.store.search import Document
from goppi.store.sql import RELEASE, SqlStore, refusal
from goppi.store.tables import CHARGE_COLUMNS, PAGE, charge_row, pages

_MOST_NAME_BYTES = 1000  # An owner and an agent's name are in the keys of indexes, whose size is limited.
_SAVE = """WITH documents AS (
    SELECT * FROM json_to_recordset(convert_from(?, 'UTF8')::json)
        AS d (number bigint, token text, is_final boolean, terms text)
), current AS (
    SELECT d.* FROM runs JOIN documents d USING (number) WHERE unindexed = token
    ORDER BY number FOR NO KEY UPDATE OF runs
), unmarked AS (
    UPDATE runs SET unindexed = NULL WHERE number IN (SELECT number FROM current WHERE is_final)
) INSERT INTO search SELECT number, string_to_array(terms, ' ') FROM current
    ON CONFLICT (rowid) DO UPDATE SET terms = excluded.terms"""

_open: weakref.WeakValueDictionary[str, PostgresStore] = weakref.WeakValueDictionary()


def open_postgres(url: str, location: str, *, create: bool) -> PostgresStore:
    """All agents of a process share one store for each URL. An open store can also be found by its `location`."""
    if (store := _open.get(url)) is None:
        store = PostgresStore(url, location, create=create)
        with _opening:
            store = _open.setdefault(url, store)
            _open.setdefault(location, store)
    return store


def _after_fork_in_child() -> None:
    global _opening
    _opening = threading.Lock()
    for store in set(_open.values()):
        store.reset_after_fork()


_opening = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)


class PostgresStore(SqlStore):
    def __init__(self, url: str, location: str, *, create: bool = True) -> None:
        self.url = url  # Unlike `location`, this includes the password.
        self.server = Server(url, location)
        super().__init__(self.server, self.server)

        def prepare(db: Session) -> None:
            if not (version := schema.check(db, location)) and not create:
                raise NotFound(f"There is no store in {location}; give --store or set GOPPI_STORE.")
            if version < len(schema.MIGRATIONS):
                in_transaction(db, lambda db: schema.migrate(db, location))

        self.server.attempt("open", prepare, waits=False)

    def append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        # An append that the server cannot store is refused here, or it would make the whole batch fail.
        errors = [_unstorable(append) for append in batch]
        results = iter(self._append([append for append, error in zip(batch, errors, strict=True) if not error]))
        return [error or next(results) for error in errors]

    def _append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        data = bytearray()
        tries = count()
        described = encode([_describe(append, data) for append in batch])

        def send(db: Session) -> Any:
            query = "SELECT append(convert_from(?, 'UTF8')::jsonb, ?, ?)"
            is_retry = next(tries) > 0
            return db.execute(query, (described, data, is_retry)).fetchall()

        words = self.server.attempt("write", send, urgent=True)
        return [
            word == "cancel" if word in ("ok", "cancel") else refusal(append, word)
            for append, (word,) in zip(batch, words, strict=True)
        ]

    def append_now(self, batch: Sequence[Append]) -> list[bool | Exception] | None:
        return None

    def prune(self, *, run_ids: Sequence[str] = (), before: float | None = None) -> list[str]:
        def work(db: Session) -> list[str]:
            db.allow_pauses(True)
            # Prunes run one at a time. Otherwise each could keep a blob for a run that the other is deleting.
            db.execute(LOCK_PRUNES)
            locked: set[int] = set()
            # The runs are chosen again after they are locked, because one may have been claimed or continued meanwhile.
            while True:
                chosen = self._runs_to_prune(db, run_ids, before)
                unlocked = set(chosen.values()) - locked
                if not unlocked:
                    break
                for page in pages(sorted(unlocked)):
                    db.execute(f"SELECT FROM runs WHERE number {page} ORDER BY number FOR UPDATE")
                locked |= unlocked
            db.allow_pauses(False)
            if chosen:
                for page in pages(list(chosen.values())):
                    db.execute(f"DELETE FROM search WHERE rowid {page}")
                prune.delete(db, list(chosen.values()))
            return list(chosen)

        return self.server.write(work)

    def _release(self, run_id: str, token: str) -> None:
        self.server.attempt("write", lambda db: db.execute(RELEASE, (run_id, token)), waits=False)

    def _matches(self, terms: list[str], below: int) -> list[int]:
        # The index does not give runs in order. So this first scans the newest runs, which is enough for common terms,
        # and uses the index only for rare ones. `+ 0` forces the index, because the planner would scan the whole table
        # for a term that it believes to be common.
        newest = f"(SELECT * FROM search WHERE rowid < {below:d} ORDER BY rowid DESC LIMIT {5 * PAGE}) AS newest"
        for table, order in (newest, "rowid"), ("search", "rowid + 0"):
            query = f"SELECT rowid FROM {table} WHERE terms @> string_to_array(?, ' ') AND rowid + 0 < {below:d}"
            rows = self.server.query(f"{query} ORDER BY {order} DESC LIMIT {PAGE}", " ".join(terms))
            if len(rows) == PAGE:
                break
        return [number for (number,) in rows]

    def _save_documents(self, documents: list[Document]) -> None:
        self.server.change(_SAVE, encode(documents))


def _unstorable(append: Append) -> SetupError | None:
    if append.creates and len(encode([append.creates[0].agent, append.creates[0].owner])) > _MOST_NAME_BYTES:
        return SetupError(
            f"On PostgreSQL, a run's owner and its agent's name can have {_MOST_NAME_BYTES} bytes in all."
        )
    return None


def _describe(append: Append, data: bytearray) -> Json:
    """The append in the form that `append.sql` takes. The bytes of its entries and blobs are added to `data`."""

    def place(part: bytes) -> tuple[int, int]:
        data.extend(part)
        return len(data) - len(part) + 1, len(part)

    described: Json = {
        "id": append.run_id,
        "token": append.token,
        "seq": append.seq,
        "at": append.at,
        "entries": list(map(place, append.entries)),
        "totals": append.totals,
        "taken": append.taken or None,
    }
    if append.blobs:
        described["blobs"] = {digest: place(blob) for digest, blob in append.blobs.items()}
    if append.creates:
        started, prompt = append.creates
        row = {
            "agent": started.agent,
            "model": started.model,
            "started_at": started.at,
            "prompt": prompt,
            "kind": started.kind,
            "parent": started.parent,
            "owner": started.owner,
            "base": started.base and started.base.run_id,
        }
        described["creates"] = _escaped(row)
    if append.releases:
        rows = map(charge_row, append.charges)
        described["charges"] = [_escaped(dict(zip(CHARGE_COLUMNS, values, strict=True))) for values in rows]
        described["announces"] = append.announces
    return described


def _escaped(row: Json) -> Json:
    return {column: escape(value) if isinstance(value, str) else value for column, value in row.items()}
