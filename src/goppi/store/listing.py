"""Lists of runs. Each is read in the order of an index, so its time does not grow with the store."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from goppi.core.entries import Status
from goppi.store.base import Summary
from goppi.store.holders import Holders
from goppi.store.tables import PAGE, Database, among

_LISTED = f"SELECT number, holder, {', '.join(Summary.__struct_fields__)} FROM runs"
# The one rule for being due. It tests the runs in `candidates`, and then goes up from each waiting run that is due.
# `status || ''` keeps the planner from using the index on status, which would read every waiting run.
_DUE = """due AS (
    SELECT number, parent, status FROM runs WHERE number IN (SELECT number FROM candidates) AND (
        due_at + 0 <= ?
        OR (status || '' = 'waiting' AND EXISTS (SELECT 1 FROM inbox WHERE run = number AND data IS NOT NULL))
    )
    UNION SELECT above.number, above.parent, above.status FROM due JOIN runs above ON above.id = due.parent
    WHERE due.status = 'waiting' AND above.status || '' = 'waiting'
)"""
_DUE_RUNS = f"""WITH RECURSIVE candidates AS (
    SELECT number FROM runs WHERE due_at <= ? UNION ALL SELECT run FROM inbox WHERE data IS NOT NULL
), {_DUE}
SELECT id, agent, holder FROM runs WHERE number IN (SELECT number FROM due WHERE parent IS NULL) ORDER BY number"""
_IS_DUE = f"""WITH RECURSIVE candidates AS (
    SELECT number, id, status FROM runs WHERE id = ?
    UNION ALL SELECT child.number, child.id, child.status
    FROM candidates JOIN runs child ON child.parent = candidates.id
    WHERE candidates.status = 'waiting' AND child.status || '' = 'waiting'
), {_DUE}
SELECT 1 FROM due WHERE number = (SELECT number FROM runs WHERE id = ?)"""


@dataclass(frozen=True)
class Filter:
    agent: str | None = None
    status: str | None = None
    owner: str | None = None
    children: bool = False

    def stored_statuses(self) -> list[str]:
        """A run whose holder died is stored as running, and listed as stopped."""
        wanted = ("stopped", "running") if self.status == "stopped" else (self.status,)
        return [status for status in get_args(Status) if self.status is None or status in wanted]

    def newest(self, below: int, limit: int) -> tuple[str, list[Any]]:
        """A query for numbers. It merges one range of an index for each status, so that one index serves all."""
        tests, values = equalities(agent=self.agent, owner=self.owner)
        ranges = [
            f"SELECT * FROM (SELECT number FROM runs WHERE {tests} AND status = '{status}' AND is_root = {is_root}"
            f" AND number < {below:d} ORDER BY number DESC LIMIT {limit:d}) AS {status}{is_root}"
            for status in self.stored_statuses()
            for is_root in ((0, 1) if self.children else (1,))
        ]
        return f"{' UNION ALL '.join(ranges)} ORDER BY number DESC LIMIT {limit:d}", values * len(ranges)

    def admits(self, run: Summary) -> bool:
        pairs = (self.agent, run.agent), (self.status, run.status), (self.owner, run.owner)
        return all(wanted in (None, value) for wanted, value in pairs) and (self.children or run.parent is None)


def equalities(**columns: str | None) -> tuple[str, list[Any]]:
    """A test for the columns that are given, and its values."""
    given = {column: value for column, value in columns.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in given) or "1 = 1", list(given.values())


class Listing:
    def __init__(self, database: Database, holders: Holders) -> None:
        self._database, self._holders = database, holders

    def runs(self, wanted: Filter, below: int, matches: Callable[[int], list[int]] | None) -> Iterator[Summary]:
        """`matches` gives the next page of numbers that a search finds below one."""
        while wanted.stored_statuses():
            if matches:  # Each side skips what the other lacks, so the rarer one sets the time.
                query, values = wanted.newest(below, 1)
                first = self._database.query(query, *values)
                numbers = matches(first[0][0] + 1) if first else []
                rows = self._database.query(f"{_LISTED} WHERE number {among(numbers)} ORDER BY number DESC")
            else:
                query, values = wanted.newest(below, PAGE)
                rows = self._database.query(f"{_LISTED} WHERE number IN ({query}) ORDER BY number DESC", *values)
                numbers = [row[0] for row in rows]
            yield from filter(wanted.admits, self._summaries(rows))
            if len(numbers) < PAGE:
                return
            below = numbers[-1]

    def costliest(self, limit: int, since: float | None, agent: str | None) -> list[Summary]:
        """It reads down from the dearest until it has enough, so a filter that few runs pass reads them all."""
        tests, values = equalities(agent=agent)
        tests, values = f"{tests} AND updated_at >= ?", [*values, since or 0]
        # A run's cost changes with every turn, so the index has only what it was when the run was last let go.
        settled = f"SELECT number FROM runs WHERE spent IS NOT NULL AND {tests} ORDER BY spent DESC LIMIT ?"
        running = f"SELECT number FROM runs WHERE status = 'running' AND is_root = 1 AND {tests}"
        query = f"""{_LISTED} WHERE number IN (SELECT * FROM ({settled}) AS settled UNION ALL {running})
            ORDER BY cost DESC, number DESC LIMIT ?"""
        return list(self._summaries(self._database.query(query, *[*values, max(0, limit)] * 2)))

    def due_runs(self) -> list[tuple[str, str]]:
        seen: dict[str, bool] = {}
        now = time.time()
        rows = self._database.query(_DUE_RUNS, now, now)
        return [(run_id, agent) for run_id, agent, holder in rows if not self._holders.is_alive(holder, seen)]

    def is_due(self, run_id: str) -> bool:
        return bool(self._database.query(_IS_DUE, run_id, time.time(), run_id))

    def _summaries(self, rows: list[Any]) -> Iterator[Summary]:
        seen: dict[str, bool] = {}
        return (run for row in rows if (run := self._summary(row, seen)))

    def _summary(self, row: Any, seen: dict[str, bool]) -> Summary | None:
        number, holder, run = row[0], row[1], Summary(*row[2:])
        if run.status != "running" or self._holders.is_alive(holder, seen):
            return run
        if holder:  # Dead, unless it let go after we read.
            now = self._database.query(f"{_LISTED} WHERE number = ? AND id = ?", number, run.id)
            if now != [row]:
                return self._summary(now[0], {}) if now else None
        return msgspec.structs.replace(run, status="stopped", reason="interrupted")
