"""What the store does in PostgreSQL's own way."""

import os
import threading
import weakref
from collections.abc import Sequence
from itertools import count
from typing import Any

from goppi.core.errors import NotFound, SetupError
from goppi.core.values import Json, encode
from goppi.store import pruning
from goppi.store.base import Append
from goppi.store.postgres import schema
from goppi.store.postgres.connection import Server, Session, escape, in_transaction
from goppi.store.search import Document
from goppi.store.sql import RELEASE, SqlStore, refusal
from goppi.store.tables import CHARGE, PAGE, charge_row, pages

_MOST_NAME_BYTES = 1000  # Of an owner and an agent, which are in the keys of indexes.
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

_open: "weakref.WeakValueDictionary[str, PostgresStore]" = weakref.WeakValueDictionary()


def open_postgres(url: str, location: str, *, create: bool) -> "PostgresStore":
    """All of a process's agents share one store for each URL. An open one's `location` leads to it too."""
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
        store.disown()


_opening = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)


class PostgresStore(SqlStore):
    def __init__(self, url: str, location: str, *, create: bool = True) -> None:
        self.url = url  # With the password.
        self.server = Server(url, location)
        super().__init__(self.server, self.server)

        def prepare(db: Session) -> None:
            if not (version := schema.check(db, location)) and not create:
                raise NotFound(f"There is no store in {location}; give --store or set GOPPI_STORE.")
            if version < len(schema.MIGRATIONS):
                in_transaction(db, lambda db: schema.migrate(db, location))

        self.server.attempt("open", prepare, patient=False)

    def append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        # One append that the server cannot store would fail the others in its statement.
        errors = [_unstorable(append) for append in batch]
        results = iter(self._append([append for append, error in zip(batch, errors, strict=True) if not error]))
        return [error or next(results) for error in errors]

    def _append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        data, tries = bytearray(), count()
        described = encode([_describe(append, data) for append in batch])

        def send(db: Session) -> Any:
            query = "SELECT append(convert_from(?, 'UTF8')::jsonb, ?, ?)"
            return db.execute(query, (described, data, next(tries) > 0)).fetchall()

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
            # Two prunes take turns, or each could keep a blob for the sake of a run that the other is deleting.
            db.execute("SELECT pg_advisory_xact_lock(1735422057, 4)")
            locked: set[int] = set()
            # Chosen again once they are locked, since one may have been claimed or built on meanwhile.
            while unlocked := set((doomed := self._doomed(db, run_ids, before)).values()) - locked:
                for page in pages(sorted(unlocked)):
                    db.execute(f"SELECT FROM runs WHERE number {page} ORDER BY number FOR UPDATE")
                locked |= unlocked
            db.allow_pauses(False)
            if doomed:
                for page in pages(list(doomed.values())):
                    db.execute(f"DELETE FROM search WHERE rowid {page}")
                pruning.delete(db, list(doomed.values()))
            return list(doomed)

        return self.server.write(work)

    def _release(self, run_id: str, token: str) -> None:
        self.server.attempt("write", lambda db: db.execute(RELEASE, (run_id, token)), patient=False)

    def _matches(self, terms: list[str], below: int) -> list[int]:
        # The index gives no order. So common terms are looked for among the newest runs, and only rare ones in the
        # index. The planner, left to choose, reads the whole table for a term that it takes for common.
        newest = f"(SELECT * FROM search WHERE rowid < {below:d} ORDER BY rowid DESC LIMIT {5 * PAGE}) AS newest"
        for table, order in (newest, "rowid"), ("search", "rowid + 0"):
            query = f"SELECT rowid FROM {table} WHERE terms @> string_to_array(?, ' ') AND rowid + 0 < {below:d}"
            if len(rows := self.server.query(f"{query} ORDER BY {order} DESC LIMIT {PAGE}", " ".join(terms))) == PAGE:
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
    """As the function `append` takes it. The entries and blobs are added to `data`."""

    def place(part: bytes) -> tuple[int, int]:
        data.extend(part)
        return len(data) - len(part) + 1, len(part)

    described: Json = {"id": append.run_id, "token": append.token, "seq": append.seq, "at": append.at}
    described |= {"entries": list(map(place, append.entries)), "totals": append.totals, "taken": append.taken or None}
    if append.blobs:
        described["blobs"] = {digest: place(blob) for digest, blob in append.blobs.items()}
    if append.creates:
        started, prompt = append.creates
        described["creates"] = _escaped(
            {"agent": started.agent, "model": started.model, "started_at": started.at, "prompt": prompt}
            | {"kind": started.kind, "parent": started.parent, "owner": started.owner}
            | {"base": started.base and started.base.run_id}
        )
    if append.releases:
        described["charges"] = [_escaped(dict(zip(CHARGE, charge_row(c), strict=True))) for c in append.charges]
        described["announces"] = append.announces
    return described


def _escaped(row: Json) -> Json:
    return {column: escape(value) if isinstance(value, str) else value for column, value in row.items()}
