"""Questions about many runs: which are due, the lists of runs, and what they have cost.

Each query follows an index, so its time does not grow with the store.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, floor
from typing import Any, get_args

import msgspec

from goppi.core.entries import Status, Usage
from goppi.core.errors import NotFound
from goppi.core.values import DAY
from goppi.store.base import RunRow, Spend, Stored
from goppi.store.charges import charges
from goppi.store.holders import Holders
from goppi.store.tables import CHARGE_COLUMNS, NANO, PAGE, Connection, Database, among, charge_row

# Which runs are due

# This is the one rule for being due. It tests the runs in `candidates`, and then adds the waiting parent of each
# waiting run that is due. `+ 0` and `|| ''` stop the planner from using an index that would read many other runs.
_DUE = """due AS (
    SELECT number, parent, status FROM runs WHERE number IN (SELECT number FROM candidates) AND (
        due_at + 0 <= ?
        OR (status || '' = 'waiting' AND EXISTS (SELECT 1 FROM inbox WHERE run = number AND data IS NOT NULL))
    )
    UNION SELECT above.number, above.parent, above.status FROM due JOIN runs above ON above.id = due.parent
    WHERE due.status = 'waiting' AND above.status || '' = 'waiting'
)"""


def due_runs(database: Database, holders: Holders) -> list[tuple[str, str]]:
    """The candidates are all runs whose time has come or that have a message."""
    query = f"""WITH RECURSIVE candidates AS (
        SELECT number FROM runs WHERE due_at <= ? UNION ALL SELECT run FROM inbox WHERE data IS NOT NULL
    ), {_DUE}
    SELECT id, agent, holder FROM runs WHERE number IN (SELECT number FROM due WHERE parent IS NULL) ORDER BY number"""
    now = time.time()
    rows = database.query(query, now, now)
    seen: dict[str, bool] = {}
    return [(run_id, agent) for run_id, agent, holder in rows if not holders.is_alive(holder, seen)]


def is_due(database: Database, run_id: str) -> bool:
    """The candidates are the run and the waiting runs below it."""
    query = f"""WITH RECURSIVE candidates AS (
        SELECT number, id, status FROM runs WHERE id = ?
        UNION ALL SELECT child.number, child.id, child.status
        FROM candidates JOIN runs child ON child.parent = candidates.id
        WHERE candidates.status = 'waiting' AND child.status || '' = 'waiting'
    ), {_DUE}
    SELECT 1 FROM due WHERE number = (SELECT number FROM runs WHERE id = ?)"""
    return bool(database.query(query, run_id, time.time(), run_id))


# Lists of runs

_RUN_ROWS = f"SELECT number, holder, {', '.join(RunRow.__struct_fields__)} FROM runs"


@dataclass(frozen=True, kw_only=True)
class Filter:
    agent: str | None
    status: str | None
    owner: str | None
    children: bool

    def stored_statuses(self) -> list[str]:
        """A run whose holder died is stored as running, but it is listed as stopped."""
        wanted = ("stopped", "running") if self.status == "stopped" else (self.status,)
        return [status for status in get_args(Status) if self.status is None or status in wanted]

    def query_for_numbers(self, below: int, limit: int) -> tuple[str, list[Any]]:
        """The query merges one range of an index for each status, so the same index serves with or without a status."""
        tests, values = _equalities(agent=self.agent, owner=self.owner)
        ranges = [
            f"SELECT * FROM (SELECT number FROM runs WHERE {tests} AND status = '{status}' AND is_root = {is_root}"
            f" AND number < {below:d} ORDER BY number DESC LIMIT {limit:d}) AS {status}{is_root}"
            for status in self.stored_statuses()
            for is_root in ((0, 1) if self.children else (1,))
        ]
        return f"{' UNION ALL '.join(ranges)} ORDER BY number DESC LIMIT {limit:d}", values * len(ranges)

    def accepts(self, run: RunRow) -> bool:
        return (
            self.agent in (None, run.agent)
            and self.status in (None, run.status)
            and self.owner in (None, run.owner)
            and (self.children or run.parent is None)
        )


class RunLists:
    def __init__(self, database: Database, holders: Holders) -> None:
        self._database = database
        self._holders = holders

    def newest(self, wanted: Filter, below: int, matches: Callable[[int], list[int]] | None) -> Iterator[RunRow]:
        """In a search, `matches(n)` gives the next page of the numbers under `n` that have the search's terms."""
        if not wanted.stored_statuses():
            return
        while True:
            if matches:
                # The filter and the search take turns to skip ahead, so the one that fewer runs pass sets the time.
                query, values = wanted.query_for_numbers(below, 1)
                first = self._database.query(query, *values)
                numbers = matches(first[0][0] + 1) if first else []
                rows = self._database.query(f"{_RUN_ROWS} WHERE number {among(numbers)} ORDER BY number DESC")
            else:
                query, values = wanted.query_for_numbers(below, PAGE)
                rows = self._database.query(f"{_RUN_ROWS} WHERE number IN ({query}) ORDER BY number DESC", *values)
                numbers = [row[0] for row in rows]
            yield from filter(wanted.accepts, self._run_rows(rows))
            if len(numbers) < PAGE:
                return
            below = numbers[-1]

    def costliest(self, limit: int, since: float | None, agent: str | None) -> list[RunRow]:
        """This reads runs in order of cost until it has enough. So it reads all of them if few pass the filter."""
        tests, values = _equalities(agent=agent)
        tests += " AND updated_at >= ?"
        values += [since or 0, max(0, limit)]
        # A run's cost changes with every turn, so it has no index. `spent` is the cost at the run's last release.
        released = f"SELECT number FROM runs WHERE spent IS NOT NULL AND {tests} ORDER BY spent DESC LIMIT ?"
        running = f"SELECT number FROM runs WHERE status = 'running' AND is_root = 1 AND {tests}"
        query = f"""{_RUN_ROWS} WHERE number IN (SELECT * FROM ({released}) AS released UNION ALL {running})
            ORDER BY cost DESC, number DESC LIMIT ?"""
        return list(self._run_rows(self._database.query(query, *values, *values)))

    def _run_rows(self, rows: list[Any]) -> Iterator[RunRow]:
        seen: dict[str, bool] = {}
        return (run for row in rows if (run := self._run_row(row, seen)))

    def _run_row(self, row: Any, seen: dict[str, bool]) -> RunRow | None:
        """None if the run has been pruned since the row was read."""
        number, holder, *columns = row
        run = RunRow(*columns)
        if run.status != "running" or self._holders.is_alive(holder, seen):
            return run
        if holder:  # The holder has either died, or released the run after the row was read.
            current = self._database.query(f"{_RUN_ROWS} WHERE number = ? AND id = ?", number, run.id)
            if current != [row]:
                return self._run_row(current[0], {}) if current else None
        return msgspec.structs.replace(run, status="stopped", reason="interrupted")


def _equalities(**columns: str | None) -> tuple[str, list[Any]]:
    """A SQL condition that tests each column that is not None, and the values for it."""
    given = {column: value for column, value in columns.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in given) or "1 = 1", list(given.values())


# What runs have cost

_END_OF_TIME = 10**14  # In seconds.


def days_between(since: float | None, until: float | None) -> range:
    start = min(max(0, since or 0), _END_OF_TIME)
    end = _END_OF_TIME if until is None else min(max(0, until), _END_OF_TIME)
    return range(floor(start / DAY), ceil(end / DAY))


def spending(
    database: Database, load: Callable[[str], Stored], days: range, agent: str | None, owner: str | None
) -> list[Spend]:
    """What runs have cost, by day, agent, model and item.

    Each release of a run replaces its rows in `charges`, and triggers keep the sums of those rows in `spending`. The
    rows of a run that is running are out of date, so they are subtracted, and its charges come from its journal.
    """
    summed, running, outdated = database.read(lambda db: _read_spending(db, days, agent, owner))
    sums: dict[tuple[int, str, str, str], list[int]] = {}

    def add(sign: int, agent_name: str, row: Sequence[Any]) -> None:
        day, model, item, *amounts = row
        if day in days:
            key = day, agent_name, model, item
            old = sums.get(key, [0] * len(amounts))
            sums[key] = [total + sign * amount for total, amount in zip(old, amounts, strict=True)]

    for agent_name, *row in summed:
        add(1, agent_name, row)
    for agent_name, *row in outdated:
        add(-1, agent_name, row)
    # Each run is loaded in its own transaction, because one long read would delay the connection's other users.
    for run_id, agent_name in running:
        with suppress(NotFound):
            for charge in charges(load(run_id).state()):
                add(1, agent_name, charge_row(charge))
    spends = (_spend(*key, amounts) for key, amounts in sorted(sums.items()))
    return [spend for spend in spends if spend.cost or spend.usage != Usage()]


def _spend(day: int, agent: str, model: str, item: str, amounts: list[int]) -> Spend:
    *tokens, cost, saved = amounts
    usage = Usage(**dict(zip(Usage.__struct_fields__, tokens, strict=True)))
    return Spend(day=day, agent=agent, model=model, item=item, usage=usage, cost=cost / NANO, saved=saved / NANO)


def _read_spending(db: Connection, days: range, agent: str | None, owner: str | None) -> tuple[list[Any], ...]:
    """Gives the stored sums, the runs that are running, and the stored charges of those runs."""
    columns = ", ".join(("agent", *CHARGE_COLUMNS))
    tests, values = _equalities(scope="" if owner is None else f"={owner}", agent=agent)
    query = f"SELECT {columns} FROM spending WHERE {tests} AND day >= ? AND day < ?"
    summed = db.execute(query, (*values, days.start, days.stop)).fetchall()

    tests, values = _equalities(agent=agent, owner=owner)
    from_running = f"""FROM runs WHERE {tests} AND status = 'running' AND is_root IN (0, 1)
        AND kind = 'agent' AND (turns > 0 OR cost > 0) AND updated_at >= {days.start * DAY}"""
    running = db.execute(f"SELECT id, agent {from_running}", values).fetchall()
    query = f"SELECT {columns} FROM (SELECT number, agent {from_running}) AS r JOIN charges ON run = number"
    return summed, running, db.execute(query, values).fetchall()
