"""Which runs a prune deletes. A tree goes whole or not at all, since its parts point at each other."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from goppi.core.errors import Conflict

Query = Callable[..., Iterable[Any]]  # SQL with `?` marks and their values, to rows.
_OLD_ROOTS = "SELECT id FROM runs WHERE updated_at < ? AND status != 'waiting' AND parent IS NULL"
_TREE = """WITH RECURSIVE tree AS (
    SELECT id, number, holder, updated_at, parent FROM runs WHERE id = ?
    UNION ALL SELECT r.id, r.number, r.holder, r.updated_at, r.parent FROM runs r JOIN tree ON r.parent = tree.id
) SELECT * FROM tree"""


def choose(
    query: Query, is_alive: Callable[[Any], bool], run_ids: Sequence[str], before: float | None
) -> dict[str, int]:
    """By id, the numbers of the runs to delete. Raises `Conflict` if one that is named has to stay."""
    old = [run_id for (run_id,) in query(_OLD_ROOTS, before)] if before is not None else []
    trees = {root: list(query(_TREE, root)) for root in [*run_ids, *old]}
    root_of = {row[0]: root for root, rows in trees.items() for row in rows}
    bases: dict[str, list[str]] = {}  # By root, the doomed trees that it builds on.
    kept: list[tuple[str, str]] = []
    for root, rows in trees.items():
        if (parent := rows[0][4]) and parent not in root_of:
            kept.append((root, f"it is a part of run {parent}; prune that"))
        for run_id, _, holder, updated_at, _ in rows:
            if is_alive(holder) or (root not in run_ids and updated_at >= before):
                kept.append((root, "it is running; cancel it first"))
            for (heir,) in list(query("SELECT id FROM runs WHERE base = ?", run_id)):
                if heir in root_of:
                    bases.setdefault(root_of[heir], []).append(root)
                else:
                    kept.append((root, f"run {heir} builds on it; prune both"))
    for root, why in kept:  # Grows: what a kept run builds on is kept too.
        if root in run_ids:
            raise Conflict(f"Run {root} was not deleted: {why}.")
        if trees.pop(root, None):
            kept += [(base, f"run {root} builds on it; prune both") for base in bases.get(root, ())]
    return {row[0]: row[1] for rows in trees.values() for row in rows}
