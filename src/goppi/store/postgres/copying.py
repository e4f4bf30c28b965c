"""Copying a SQLite store to PostgreSQL.

Each page of runs is one transaction, which is checked against the source before it commits. So a copy that was cut
short has left only whole runs, and the next one adds what is missing.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from goppi.core.errors import Conflict, StoreError
from goppi.store.postgres.connection import Session
from goppi.store.postgres.store import PostgresStore
from goppi.store.schema import DUE_AT_IN_FORMAT_1
from goppi.store.sqlite import SqliteStore
from goppi.store.tables import LENGTH, PAGE, SEQ_BITS, Connection, among, span

Result = Literal["copied", "updated", "unchanged", "ahead"]  # The last has gone on in the destination.
_FACTS = "id, agent, model, started_at, prompt, kind, parent, is_root, owner, base"
_TOTALS = "status, reason, turns, cost, updated_at, spent"
_DIGESTS = f"""SELECT (
    SELECT sha256(string_agg(sha256(data), '' ORDER BY position)) FROM entries
    WHERE position >= number << {SEQ_BITS} AND position < (number << {SEQ_BITS}) + length
) FROM unnest(?::bigint[], ?::integer[]) WITH ORDINALITY AS wanted (number, length, place) ORDER BY place"""
_MESSAGE = """INSERT INTO inbox (run, key, data, nonce) VALUES (?, ?, ?, ?)
    ON CONFLICT (run, key) DO UPDATE SET data = NULL WHERE excluded.data IS NULL"""


class _Run(NamedTuple):
    id: str
    source: int  # Its number there.
    length: int
    number: int  # In the destination,
    start: int  # which has this many of its entries.


def copy(source: SqliteStore, destination: PostgresStore, on_page: Callable[[int], object]) -> Counter[Result]:
    """`on_page` is given the number of runs so far. The source is read in one view, and never changed."""
    if held := next(source.runs(status="running", children=True), None):
        raise Conflict(f"Run {held.id} is running; stop the processes that use {source.location}, and copy again.")

    def pages(old: Connection) -> Counter[Result]:
        done: Counter[Result] = Counter()
        above = 0
        query = f"SELECT number, id, {LENGTH} FROM runs WHERE number > ? ORDER BY number LIMIT {PAGE}"
        while rows := old.execute(query, (above,)).fetchall():
            done.update(destination.server.write(partial(_copy_page, rows, old)))
            above = rows[-1][0]
            on_page(done.total())
        return done

    done = source.database.read(pages)
    destination.server.change("ANALYZE runs, entries, inbox, charges")  # Or the first queries are planned blindly.
    return done


def _copy_page(rows: list[Any], old: Connection, new: Session) -> list[Result]:
    new.allow_pauses(True)
    new.execute("SELECT pg_advisory_xact_lock(1735422057, 3)")  # Two copies at once take turns.
    ids = [run_id for _, run_id, _ in rows]
    new.execute("SELECT FROM runs WHERE id = ANY (?) ORDER BY number FOR NO KEY UPDATE", (ids,))
    query = f"SELECT id, number, {LENGTH}, holder FROM runs WHERE id = ANY (?)"
    there = {row[0]: row[1:] for row in new.execute(query, (ids,))}
    known = [_Run(run_id, n, length, *there[run_id][:2]) for n, run_id, length in rows if run_id in there]
    behind, level = [run for run in known if run.start < run.length], [run for run in known if run.start == run.length]
    # Going on would join its children and heirs to a stranger.
    if other := next(_differing(old, new, [run._replace(length=min(run.length, run.start)) for run in known]), None):
        raise Conflict(f"Run {other} has another journal in the destination; prune one of the two, and copy again.")
    if held := next((run.id for run in behind if there[run.id][2]), None):
        raise Conflict(f"Run {held} has been resumed in both stores; prune one of the two, and copy again.")
    fresh = _create(old, new, [row for row in rows if row[1] not in there])
    _update(old, new, behind)
    _copy_inboxes(old, new, fresh + behind + level)
    _fill(old, new, fresh + behind)
    results: dict[str, Result] = dict.fromkeys(ids, "ahead")
    results |= {run.id: "unchanged" for run in level}
    results |= {run.id: "updated" if run.start else "copied" for run in fresh + behind}
    return list(results.values())


def _create(old: Connection, new: Session, rows: list[Any]) -> list[_Run]:
    query = "SELECT nextval(pg_get_serial_sequence('runs', 'number')) FROM generate_series(1, ?::integer) ORDER BY 1"
    numbers = [number for (number,) in new.execute(query, (len(rows),))]
    runs = [_Run(run_id, n, length, number, 0) for (n, run_id, length), number in zip(rows, numbers, strict=True)]
    query = f"SELECT number, 'copy', {_FACTS}, {_TOTALS}, {_due_at(old)} FROM runs WHERE number"
    _load(new, f"runs (number, unindexed, {_FACTS}, {_TOTALS}, due_at)", _renumbered(old, query, runs))
    return runs


def _update(old: Connection, new: Session, runs: list[_Run]) -> None:
    query = f"SELECT number, {_TOTALS}, {_due_at(old)} FROM runs WHERE number"
    rows = [(*totals, number) for number, *totals in _renumbered(old, query, runs)]
    update = f"UPDATE runs SET ({_TOTALS}, due_at, unindexed) = (?, ?, ?, ?, ?, ?, ?, 'copy') WHERE number = ?"
    new.executemany(update, rows)


def _due_at(old: Connection) -> str:
    """The SQL for a run's `due_at` in the source, which stays in the format that it has."""
    (version,) = old.execute("PRAGMA user_version").fetchone()
    return DUE_AT_IN_FORMAT_1 if version == 1 else "due_at"


def _copy_inboxes(old: Connection, new: Session, runs: list[_Run]) -> None:
    query = "SELECT run, key, data, nonce FROM inbox WHERE run"
    new.executemany(_MESSAGE, _renumbered(old, query, runs, "ORDER BY arrival"))


def _fill(old: Connection, new: Session, runs: list[_Run]) -> None:
    for table in ("entries", "outbox"):
        query = f"SELECT * FROM {table} WHERE position >= ? AND position < ?"
        rows = (
            (position + ((run.number - run.source) << SEQ_BITS), *rest)
            for run in runs
            for position, *rest in old.execute(query, span(run.source, run.start)).fetchall()
        )
        _load(new, table, rows)
    uses = list(_renumbered(old, "SELECT run, digest FROM blob_uses WHERE run", runs))
    damaged = [digest for digest in sorted({digest for _, digest in uses}) if not _copy_blob(old, new, digest)]
    if damaged := damaged + list(_differing(old, new, runs)):
        raise StoreError(f"The copy of {damaged[0]} differs from the source, and was undone.")
    new.executemany("INSERT INTO blob_uses VALUES (?, ?) ON CONFLICT DO NOTHING", uses)
    new.allow_pauses(False)  # From here on, runs that end have to wait for the sums.
    new.execute(f"DELETE FROM charges WHERE run {among(run.number for run in runs)}")
    _load(new, "charges", _renumbered(old, "SELECT * FROM charges WHERE run", runs))


def _copy_blob(old: Connection, new: Session, digest: str) -> bool:
    (data,) = old.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
    query = "SELECT sha256(data) FROM blobs WHERE digest = ?"
    if not (stored := new.execute(query, (digest,)).fetchone()):
        stored = new.execute("INSERT INTO blobs VALUES (?, ?) RETURNING sha256(data)", (digest, data)).fetchone()
    return bool(stored[0] == hashlib.sha256(data).digest())


def _differing(old: Connection, new: Session, runs: list[_Run]) -> Iterator[str]:
    """The ids of those whose first `length` entries are not the same on both sides."""
    digests = new.execute(_DIGESTS, ([run.number for run in runs], [run.length for run in runs])).fetchall()
    query = "SELECT data FROM entries WHERE position >= ? AND position < ? ORDER BY position"
    for run, (theirs,) in zip(runs, digests, strict=True):
        ours = hashlib.sha256()
        for (data,) in old.execute(query, span(run.source, 0, run.length)):
            ours.update(hashlib.sha256(data).digest())
        if ours.digest() != theirs:
            yield run.id


def _renumbered(old: Connection, query: str, runs: list[_Run], order: str = "") -> Iterator[tuple[Any, ...]]:
    """The source's rows for these runs. The query gives a run's number first, and ends in its column."""
    numbers = {run.source: run.number for run in runs}
    rows = old.execute(f"{query} {among(numbers)} {order}").fetchall()
    return ((numbers[number], *rest) for number, *rest in rows)


def _load(new: Session, table: str, rows: Iterable[tuple[Any, ...]]) -> None:
    with new.raw.cursor().copy(f"COPY {table} FROM STDIN".encode()) as stream:
        for row in rows:
            stream.write_row(row)
