"""Which runs a prune deletes. A tree goes whole or not at all, since its parts point at each other."""

from collections.abc import Callable, Sequence
from typing import Any

from goppi.core.errors import Conflict
from goppi.store.tables import Connection, pages, span

_TREES = """WITH RECURSIVE tree AS (
    SELECT id AS root, id, number, holder, updated_at, parent FROM runs WHERE {}
    UNION ALL SELECT root, r.id, r.number, r.holder, r.updated_at, r.parent FROM tree JOIN runs r ON r.parent = tree.id
) SELECT tree.*, heir.id FROM tree LEFT JOIN runs heir ON heir.base = tree.id ORDER BY tree.number"""
_OLD = _TREES.format("updated_at < ? AND status != 'waiting' AND parent IS NULL")
_NAMED = _TREES.format("id = ?")
_CHOSEN = _TREES.format("id = ? AND number = ? AND parent IS NULL")
_UNUSED_BLOB = "DELETE FROM blobs WHERE digest = ? AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE digest = blobs.digest)"


def choose(
    db: Connection, is_alive: Callable[[Any], bool], run_ids: Sequence[str], before: float | None
) -> dict[str, int]:
    """By id, the numbers of the runs to delete. Raises `Conflict` if one that is named has to stay."""
    rows = [row for run_id in run_ids for row in db.execute(_NAMED, (run_id,)).fetchall()]
    rows += [] if before is None else db.execute(_OLD, (before,)).fetchall()
    parents = {row[1]: row[5] for row in rows}
    # A named run may lie within another doomed tree, and then shares its fate.
    rows = [row for row in rows if parents[row[0]] not in parents]
    root_of = {row[1]: row[0] for row in rows}
    for run_id in run_ids:
        if (parent := parents[root := root_of[run_id]]) is not None:
            raise Conflict(f"Run {root} was not deleted: it is a part of run {parent}; prune that.")
    must_go, staying = {root_of[run_id] for run_id in run_ids}, _staying(rows, is_alive, set(run_ids), before)
    for root, why in staying.items():
        if root in must_go:
            raise Conflict(f"Run {root} was not deleted: {why}.")
    return {row[1]: row[2] for row in rows if row[0] not in staying}


def choose_again(
    db: Connection, is_alive: Callable[[Any], bool], chosen: dict[str, int], named: set[str], before: float | None
) -> dict[str, int]:
    """The trees whose roots are among the chosen runs, if they can still go, and without any other tree."""
    rows = [row for run in chosen.items() for row in db.execute(_CHOSEN, run).fetchall()]
    staying = _staying(rows, is_alive, named, before)
    return {row[1]: row[2] for row in rows if row[0] not in staying}


def _staying(rows: list[Any], is_alive: Callable[[Any], bool], named: set[str], before: float | None) -> dict[str, str]:
    """By its root, why each tree that has to stay does."""
    root_of = {row[1]: row[0] for row in rows}
    bases: dict[str, list[str]] = {}  # By root, the doomed trees that it builds on.
    kept: list[tuple[str, str]] = []
    for root, _, _, holder, updated_at, _, heir in rows:
        if is_alive(holder) or (root not in named and updated_at >= before):
            kept.append((root, "it is running; cancel it first"))
        if heir in root_of:
            bases.setdefault(root_of[heir], []).append(root)
        elif heir:
            kept.append((root, f"run {heir} builds on it; prune both"))
    staying: dict[str, str] = {}
    for root, why in kept:  # Grows: what a kept run builds on is kept too.
        if root not in staying:
            staying[root] = why
            kept += [(base, f"run {root} builds on it; prune both") for base in bases.get(root, ())]
    return staying


def delete(db: Connection, numbers: Sequence[int]) -> None:
    """All but their search terms, which each database keeps in its own way."""
    for table in ("entries", "outbox"):
        db.executemany(f"DELETE FROM {table} WHERE position >= ? AND position < ?", map(span, numbers))
    for page in pages(numbers):
        db.execute(f"DELETE FROM inbox WHERE run {page}")
        digests = db.execute(f"SELECT DISTINCT digest FROM blob_uses WHERE run {page}").fetchall()
        db.execute(f"DELETE FROM blob_uses WHERE run {page}")
        db.executemany(_UNUSED_BLOB, digests)
    for page in pages(numbers):  # Last, since runs that end meanwhile have to wait for the sums.
        db.execute(f"DELETE FROM charges WHERE run {page}")
        db.execute(f"DELETE FROM runs WHERE number {page}")
