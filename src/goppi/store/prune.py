"""Which runs a prune deletes. A tree is deleted whole or not at all, because its runs refer to each other."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from goppi.core.errors import Conflict
from goppi.store.tables import Connection, pages, positions

type IsAlive = Callable[[str | None], bool]  # It takes a holder's token.

_UNUSED_BLOB = "DELETE FROM blobs WHERE digest = ? AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE digest = blobs.digest)"


class _Member(NamedTuple):
    """A run in a tree. It appears once for each run that continues or forks it."""

    root: str
    id: str
    number: int
    holder: str | None
    updated_at: float
    parent: str | None
    heir: str | None


def choose(db: Connection, is_alive: IsAlive, run_ids: Sequence[str], before: float | None) -> dict[str, int]:
    """The id and number of each run to delete. Raises `Conflict` if a run in `run_ids` has to stay."""
    members = [member for run_id in run_ids for member in _trees(db, "id = ?", run_id)]
    if before is not None:
        members += _trees(db, "updated_at < ? AND status != 'waiting' AND parent IS NULL", before)
    parent_of = {member.id: member.parent for member in members}
    # A named run may be inside another chosen tree. Then it goes or stays with that tree.
    members = [member for member in members if parent_of[member.root] not in parent_of]
    root_of = {member.id: member.root for member in members}
    named_roots = [root_of[run_id] for run_id in run_ids]
    for root in named_roots:
        if (parent := parent_of[root]) is not None:
            raise Conflict(f"Run {root} was not deleted: it is a part of run {parent}; prune that.")
    must_go = set(named_roots)
    kept = _kept_trees(members, is_alive, set(run_ids), before)
    for root, why in kept.items():
        if root in must_go:
            raise Conflict(f"Run {root} was not deleted: {why}.")
    return {member.id: member.number for member in members if member.root not in kept}


def choose_again(
    db: Connection, is_alive: IsAlive, chosen: dict[str, int], named: set[str], before: float | None
) -> dict[str, int]:
    """Check the trees whose roots are in `chosen` again, and return the runs that are still safe to delete."""
    is_this_root = "id = ? AND number = ? AND parent IS NULL"
    members = [member for run_id, number in chosen.items() for member in _trees(db, is_this_root, run_id, number)]
    kept = _kept_trees(members, is_alive, named, before)
    return {member.id: member.number for member in members if member.root not in kept}


def delete(db: Connection, numbers: Sequence[int]) -> None:
    """Delete all rows of these runs except their search terms, which each database keeps in its own way."""
    for table in ("entries", "outbox"):
        db.executemany(f"DELETE FROM {table} WHERE position >= ? AND position < ?", map(positions, numbers))
    for page in pages(numbers):
        db.execute(f"DELETE FROM inbox WHERE run {page}")
        digests = db.execute(f"SELECT DISTINCT digest FROM blob_uses WHERE run {page}").fetchall()
        db.execute(f"DELETE FROM blob_uses WHERE run {page}")
        db.executemany(_UNUSED_BLOB, digests)
    # Deleting charges locks the sums, and other runs cannot end until the commit. So this comes last.
    for page in pages(numbers):
        db.execute(f"DELETE FROM charges WHERE run {page}")
        db.execute(f"DELETE FROM runs WHERE number {page}")


def _trees(db: Connection, condition: str, *values: Any) -> list[_Member]:
    """The runs that meet the condition, and all runs below them."""
    query = f"""WITH RECURSIVE tree AS (
        SELECT id AS root, id, number, holder, updated_at, parent FROM runs WHERE {condition}
        UNION ALL SELECT root, r.id, r.number, r.holder, r.updated_at, r.parent
        FROM tree JOIN runs r ON r.parent = tree.id
    ) SELECT tree.*, heir.id FROM tree LEFT JOIN runs heir ON heir.base = tree.id ORDER BY tree.number"""
    return list(map(_Member._make, db.execute(query, values).fetchall()))


def _kept_trees(members: list[_Member], is_alive: IsAlive, named: set[str], before: float | None) -> dict[str, str]:
    """The root of each tree that has to stay, with the reason."""
    root_of = {member.id: member.root for member in members}
    bases: dict[str, list[str]] = {}  # For each root, the roots of the chosen trees that its tree builds on.
    reasons: list[tuple[str, str]] = []
    for member in members:
        is_recent = member.root not in named and before is not None and member.updated_at >= before
        if is_alive(member.holder) or is_recent:
            reasons.append((member.root, "it is running; cancel it first"))
        if member.heir in root_of:
            bases.setdefault(root_of[member.heir], []).append(member.root)
        elif member.heir:
            reasons.append((member.root, f"run {member.heir} builds on it; prune both"))
    kept: dict[str, str] = {}
    for root, why in reasons:  # The list grows in this loop, because whatever a kept tree builds on is kept too.
        if root not in kept:
            kept[root] = why
            reasons += [(base, f"run {root} builds on it; prune both") for base in bases.get(root, ())]
    return kept
