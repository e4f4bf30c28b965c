"""What runs have cost, by day, agent, model and item.

A run's `charges` are replaced each time that it is let go, and triggers keep their sums in `spending`. Only a run
that has moved since then is read from its journal.
"""

from collections.abc import Sequence
from math import ceil, floor
from typing import Any

from goppi.core.charges import DAY, charges
from goppi.core.entries import Usage
from goppi.core.state import State
from goppi.store.base import Spend
from goppi.store.listing import equalities
from goppi.store.tables import NANO, Connection, Journals, charge_row

_AMOUNTS = ", ".join([*Usage.__struct_fields__, "cost", "saved"])
_END_OF_TIME = 10**14  # Seconds.


def spending(
    db: Connection, journals: Journals, since: float | None, until: float | None, agent: str | None, owner: str | None
) -> list[Spend]:
    days = range(floor((since or 0) / DAY), ceil((_END_OF_TIME if until is None else until) / DAY))
    tests, values = equalities(scope="" if owner is None else f"={owner}", agent=agent)
    query = f"SELECT day, agent, model, item, {_AMOUNTS} FROM spending WHERE {tests} AND day >= ? AND day < ?"
    sums = {row[:4]: row[4:] for row in db.execute(query, (*values, days.start, days.stop))}

    def add(sign: int, name: str, row: Sequence[Any]) -> None:
        day, model, item, *amounts = row
        if day in days:
            old = sums.get(key := (day, name, model, item), [0] * len(amounts))
            sums[key] = [total + sign * amount for total, amount in zip(old, amounts, strict=True)]

    tests, values = equalities(agent=agent, owner=owner)
    query = f"""SELECT number, agent FROM runs WHERE {tests} AND status = 'running' AND is_root IN (0, 1)
        AND kind = 'agent' AND (turns > 0 OR cost > 0) AND updated_at >= ?"""
    for number, name in db.execute(query, (*values, days.start * DAY)).fetchall():
        for row in db.execute(f"SELECT day, model, item, {_AMOUNTS} FROM charges WHERE run = ?", (number,)).fetchall():
            add(-1, name, row)
        inherited, own = journals.with_bases(db, number)
        for charge in charges(State(inherited + own)):
            add(1, name, charge_row(charge))
    return [
        Spend(key[0], key[1], key[2], key[3], Usage(*tokens), cost / NANO, saved / NANO)
        for key, (*tokens, cost, saved) in sorted(sums.items())
        if cost or any(tokens)
    ]
