"""What runs have cost, by day, agent, model and item.

A run's `charges` are replaced each time that it is let go, and triggers keep their sums in `spending`. Only a run
that has moved since then is read from its journal.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import ceil, floor
from typing import Any

from goppi.core.entries import Usage
from goppi.core.errors import NotFound
from goppi.core.values import DAY
from goppi.store.base import Spend, Stored
from goppi.store.charges import charges
from goppi.store.listing import equalities
from goppi.store.tables import CHARGE, NANO, Connection, Database, charge_row

_END_OF_TIME = 10**14  # Seconds.


def days_between(since: float | None, until: float | None) -> range:
    start, end = (min(max(0, at), _END_OF_TIME) for at in (since or 0, _END_OF_TIME if until is None else until))
    return range(floor(start / DAY), ceil(end / DAY))


def spending(
    database: Database, load: Callable[[str], Stored], days: range, agent: str | None, owner: str | None
) -> list[Spend]:
    summed, moving, outdated = database.read(lambda db: _read(db, days, agent, owner))
    sums: dict[tuple[int, str, str, str], list[int]] = {}

    def add(sign: int, name: str, row: Sequence[Any]) -> None:
        day, model, item, *amounts = row
        if day in days:
            old = sums.get(key := (day, name, model, item), [0] * len(amounts))
            sums[key] = [total + sign * amount for total, amount in zip(old, amounts, strict=True)]

    for sign, rows in (1, summed), (-1, outdated):
        for name, *row in rows:
            add(sign, name, row)
    for run_id, name in moving:  # One at a time, since a long read holds up the other users of a connection.
        with suppress(NotFound):
            for charge in charges(load(run_id).state()):
                add(1, name, charge_row(charge))
    return [
        Spend(*key, Usage(*tokens), cost / NANO, saved / NANO)
        for key, (*tokens, cost, saved) in sorted(sums.items())
        if cost or any(tokens)
    ]


def _read(db: Connection, days: range, agent: str | None, owner: str | None) -> tuple[list[Any], ...]:
    """The sums, the runs that have moved on, and what the sums have of those."""
    tests, values = equalities(scope="" if owner is None else f"={owner}", agent=agent)
    query = f"SELECT agent, {', '.join(CHARGE)} FROM spending WHERE {tests} AND day >= ? AND day < ?"
    summed = db.execute(query, (*values, days.start, days.stop)).fetchall()
    tests, values = equalities(agent=agent, owner=owner)
    moving = f"""FROM runs WHERE {tests} AND status = 'running' AND is_root IN (0, 1)
        AND kind = 'agent' AND (turns > 0 OR cost > 0) AND updated_at >= {days.start * DAY}"""
    query = f"SELECT agent, {', '.join(CHARGE)} FROM (SELECT number, agent {moving}) AS r JOIN charges ON run = number"
    return summed, db.execute(f"SELECT id, agent {moving}", values).fetchall(), db.execute(query, values).fetchall()
