"""Copying a SQLite store to PostgreSQL.

Each page of runs is one transaction, which is checked against the source before it commits. So a copy that is cut
short leaves only whole runs, and the next copy adds what is missing. Here, `old` is the connection to the source, and
`new` is the connection to the destination.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from goppi.core.errors import Conflict, StoreError
from goppi.store.postgres.connection import LOCK_COPIES, Session
from goppi.store.postgres.store import PostgresStore
from goppi.store.sqlite.schema import DUE_AT_IN_FORMAT_1
from goppi.store.sqlite.store import SqliteStore
from goppi.store.tables import LENGTH, PAGE, SEQ_BITS, Connection, among, positions

# What a copy did with one run. A run is "ahead" if it has more entries in the destination.
RunCopy = Literal["copied", "updated", "unchanged", "ahead"]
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
    old_number: int
    old_length: int
    new_number: int
    new_length: int  # The number of its entries that the destination had before this copy.


def copy_store(source: SqliteStore, destination: PostgresStore, on_page: Callable[[int], object]) -> Counter[RunCopy]:
    """`on_page` gets the number of runs so far. The source is read in one consistent view, and is never changed."""
    if running := next(source.runs(status="running", children=True), None):
        raise Conflict(f"Run {running.id} is running; stop the processes that use {source.location}, and copy again.")

    def pages(old: Connection) -> Counter[RunCopy]:
        done: Counter[RunCopy] = Counter()
        above = 0
        query = f"SELECT number, id, {LENGTH} FROM runs WHERE number > ? ORDER BY number LIMIT {PAGE}"
        while rows := old.execute(query, (above,)).fetchall():
            done.update(destination.server.write(partial(_copy_page, rows, old)))
            above = rows[-1][0]
            on_page(done.total())
        return done

    done = source.database.read(pages)
    # Without statistics, the first queries would get bad plans.
    destination.server.change("ANALYZE runs, entries, inbox, charges")
    return done


def _copy_page(rows: list[Any], old: Connection, new: Session) -> list[RunCopy]:
    new.allow_pauses(True)
    new.execute(LOCK_COPIES)  # Two copies must not add the same run.
    ids = [run_id for _, run_id, _ in rows]
    new.execute("SELECT FROM runs WHERE id = ANY (?) ORDER BY number FOR NO KEY UPDATE", (ids,))
    query = f"SELECT id, number, {LENGTH}, holder FROM runs WHERE id = ANY (?)"
    found = new.execute(query, (ids,)).fetchall()
    there = {run_id: (number, length) for run_id, number, length, _ in found}
    claimed = {run_id for run_id, _, _, holder in found if holder}
    known = [_run(row, *there[run_id]) for row, run_id in zip(rows, ids, strict=True) if run_id in there]
    behind = [run for run in known if run.new_length < run.old_length]
    level = [run for run in known if run.new_length == run.old_length]
    # If another run has the same id there, copying would attach this run's children and heirs to that run.
    common_parts = [run._replace(old_length=min(run.old_length, run.new_length)) for run in known]
    if other := next(_differing(old, new, common_parts), None):
        raise Conflict(f"Run {other} has another journal in the destination; prune one of the two, and copy again.")
    if resumed := next((run.id for run in behind if run.id in claimed), None):
        raise Conflict(f"Run {resumed} has been resumed in both stores; prune one of the two, and copy again.")
    fresh = _create(old, new, [row for row, run_id in zip(rows, ids, strict=True) if run_id not in there])
    _update(old, new, behind)
    _copy_inboxes(old, new, fresh + behind + level)
    _fill(old, new, fresh + behind)
    done: dict[str, RunCopy] = dict.fromkeys(ids, "ahead")
    done |= {run.id: "unchanged" for run in level}
    done |= {run.id: "updated" if run.new_length else "copied" for run in fresh + behind}
    return list(done.values())


def _run(row: Any, new_number: int, new_length: int) -> _Run:
    old_number, run_id, old_length = row
    return _Run(id=run_id, old_number=old_number, old_length=old_length, new_number=new_number, new_length=new_length)


def _create(old: Connection, new: Session, rows: list[Any]) -> list[_Run]:
    query = "SELECT nextval(pg_get_serial_sequence('runs', 'number')) FROM generate_series(1, ?::integer) ORDER BY 1"
    numbers = [number for (number,) in new.execute(query, (len(rows),))]
    runs = [_run(row, number, 0) for row, number in zip(rows, numbers, strict=True)]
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
    """Copy the missing entries, endings, blobs and charges of these runs, and verify the entries and blobs."""
    for table in ("entries", "outbox"):
        query = f"SELECT * FROM {table} WHERE position >= ? AND position < ?"
        rows = (
            (position + ((run.new_number - run.old_number) << SEQ_BITS), *rest)
            for run in runs
            for position, *rest in old.execute(query, positions(run.old_number, run.new_length)).fetchall()
        )
        _load(new, table, rows)
    uses = list(_renumbered(old, "SELECT run, digest FROM blob_uses WHERE run", runs))
    damaged = [digest for digest in sorted({digest for _, digest in uses}) if not _copy_blob(old, new, digest)]
    damaged += _differing(old, new, runs)
    if damaged:
        raise StoreError(f"The copy of {damaged[0]} differs from the source, and was undone.")
    new.executemany("INSERT INTO blob_uses VALUES (?, ?) ON CONFLICT DO NOTHING", uses)
    new.allow_pauses(False)  # Changing the charges locks the sums, and other runs cannot end until the commit.
    new.execute(f"DELETE FROM charges WHERE run {among(run.new_number for run in runs)}")
    _load(new, "charges", _renumbered(old, "SELECT * FROM charges WHERE run", runs))


def _copy_blob(old: Connection, new: Session, digest: str) -> bool:
    """Gives whether the destination has the same bytes afterwards."""
    (data,) = old.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
    query = "SELECT sha256(data) FROM blobs WHERE digest = ?"
    if not (stored := new.execute(query, (digest,)).fetchone()):
        stored = new.execute("INSERT INTO blobs VALUES (?, ?) RETURNING sha256(data)", (digest, data)).fetchone()
    return bool(stored[0] == hashlib.sha256(data).digest())


def _differing(old: Connection, new: Session, runs: list[_Run]) -> Iterator[str]:
    """The ids of the runs whose first `old_length` entries are not the same in both stores."""
    digests = new.execute(_DIGESTS, ([run.new_number for run in runs], [run.old_length for run in runs])).fetchall()
    query = "SELECT data FROM entries WHERE position >= ? AND position < ? ORDER BY position"
    for run, (theirs,) in zip(runs, digests, strict=True):
        ours = hashlib.sha256()
        for (data,) in old.execute(query, positions(run.old_number, 0, run.old_length)):
            ours.update(hashlib.sha256(data).digest())
        if ours.digest() != theirs:
            yield run.id


def _renumbered(old: Connection, query: str, runs: list[_Run], order: str = "") -> Iterator[tuple[Any, ...]]:
    """The source's rows for these runs, with the destination's numbers.

    The query must select the run's number first, and must end with `WHERE` and the name of that column.
    """
    numbers = {run.old_number: run.new_number for run in runs}
    rows = old.execute(f"{query} {among(numbers)} {order}").fetchall()
    return ((numbers[number], *rest) for number, *rest in rows)


def _load(new: Session, table: str, rows: Iterable[tuple[Any, ...]]) -> None:
    with new.raw.cursor().copy(f"COPY {table} FROM STDIN".encode()) as stream:
        for row in rows:
            stream.write_row(row)
