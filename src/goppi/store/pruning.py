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


def choose(
    db: Connection, is_alive: Callable[[Any], bool], run_ids: Sequence[str], before: float | None
) -> dict[str, int]:
    """By id, the numbers of the runs to delete. Raises `Conflict` if one that is named has to stay."""
    named = set(run_ids)
    rows = [row for run_id in run_ids for row in db.execute(_NAMED, (run_id,)).fetchall()]
    rows += [] if before is None else db.execute(_OLD, (before,)).fetchall()
    parents = {row[1]: row[5] for row in rows}
    # A named run may lie within another doomed tree, and then shares its fate.
    root_of = {row[1]: row[0] for row in rows if parents[row[0]] not in parents}
    for run_id in run_ids:
        if (parent := parents[root := root_of[run_id]]) is not None:
            raise Conflict(f"Run {root} was not deleted: it is a part of run {parent}; prune that.")
    bases: dict[str, list[str]] = {}  # By root, the doomed trees that it builds on.
    kept: list[tuple[str, str]] = []
    for _, run_id, _, holder, updated_at, _, heir in rows:
        root = root_of[run_id]
        if is_alive(holder) or (root not in named and updated_at >= before):
            kept.append((root, "it is running; cancel it first"))
        if heir in root_of:
            bases.setdefault(root_of[heir], []).append(root)
        elif heir:
            kept.append((root, f"run {heir} builds on it; prune both"))
    must_go, staying = {root_of[run_id] for run_id in named}, set()
    for root, why in kept:  # Grows: what a kept run builds on is kept too.
        if root in must_go:
            raise Conflict(f"Run {root} was not deleted: {why}.")
        if root not in staying:
            staying.add(root)
            kept += [(base, f"run {root} builds on it; prune both") for base in bases.get(root, ())]
    return {row[1]: row[2] for row in rows if root_of[row[1]] not in staying}


def delete(db: Connection, numbers: Sequence[int]) -> None:
    for table in ("entries", "outbox"):
        db.executemany(f"DELETE FROM {table} WHERE position >= ? AND position < ?", map(span, numbers))
    for page in pages(numbers):
        db.execute(f"DELETE FROM inbox WHERE run {page}")
        db.execute(f"DELETE FROM blob_uses WHERE run {page}")
        db.execute(f"DELETE FROM search WHERE rowid {page}")
    db.execute("DELETE FROM blobs WHERE digest IN (SELECT digest FROM blobs EXCEPT SELECT digest FROM blob_uses)")
    for page in pages(numbers):  # Last, since runs that end meanwhile have to wait for the sums.
        db.execute(f"DELETE FROM charges WHERE run {page}")
        db.execute(f"DELETE FROM runs WHERE number {page}")
