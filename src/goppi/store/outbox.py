"""Endings that someone has yet to be told of.

A row is written in the commit of its ending, so no crash comes between the two. Whoever takes one puts it off for a
while, and then removes it or puts it off again; if that process dies, the row simply falls due.
"""

from collections.abc import Collection
from typing import NamedTuple

from goppi.store.tables import MAX_ENTRIES, SEQ_BITS, Database

_DUE = f"""SELECT id, position % {MAX_ENTRIES}, tries FROM outbox CROSS JOIN runs
    WHERE number = position >> {SEQ_BITS} AND due <= ? AND agent IN ({{}}) ORDER BY due, position LIMIT ?"""
_IS = f"position = (SELECT number << {SEQ_BITS} FROM runs WHERE id = ?) + ?"
_PUT_OFF = f"UPDATE outbox SET due = ?, tries = ? WHERE {_IS} AND tries = ?"


class Ending(NamedTuple):
    run_id: str
    seq: int  # Of its `Ended`.
    tries: int  # How often it has been taken.


class Outbox:
    def __init__(self, database: Database) -> None:
        self._database = database

    def take(self, agents: Collection[str], limit: int, now: float, until: float) -> list[Ending]:
        """Those of these agents that are due, oldest first. Nobody else gets them before `until`."""
        due = self._database.query(_DUE.format(", ".join("?" * len(agents))), now, *agents, limit)
        return [
            Ending(run_id, seq, tries + 1)
            for run_id, seq, tries in due
            if self._database.change(_PUT_OFF, until, tries + 1, run_id, seq, tries)
        ]

    def put_off(self, ending: Ending, until: float) -> None:
        self._database.change(_PUT_OFF, until, ending.tries, *ending)

    def remove(self, ending: Ending) -> None:
        self._database.change(f"DELETE FROM outbox WHERE {_IS}", ending.run_id, ending.seq)
