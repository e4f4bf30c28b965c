"""The tables that SQLite and PostgreSQL have in common, and the SQL that both understand."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import msgspec

from goppi.core.entries import Entry, Usage, decode_entry
from goppi.core.errors import NotFound, StoreError
from goppi.core.values import digest
from goppi.store.base import CANCEL
from goppi.store.charges import Charge

T = TypeVar("T")
SEQ_BITS = 24  # An entry's position is its run's number, shifted by this, plus its place in the journal.
MAX_ENTRIES = 1 << SEQ_BITS
ABOVE_ALL = 1 << 38  # No run has so high a number.
PAGE = 200
_LONGEST_NAME = 128
IS_CANCEL = f"data IS NOT NULL AND key LIKE '{CANCEL}%'"
LENGTH = f"(SELECT max(position) FROM entries WHERE position < (number + 1) << {SEQ_BITS}) - (number << {SEQ_BITS}) + 1"
CHARGE = "day", "model", "item", *Usage.__struct_fields__, "cost", "saved"
NANO = 10**9  # Dollars are summed as whole billionths, so that taking a run out again leaves nothing behind.


class Connection(Protocol):
    """Values take the place of `?` marks.

    Fetch all rows before anything can raise: a traceback would keep SQLite's cursor, and later reads would be stale.
    """

    def execute(self, sql: str, values: Sequence[Any] = (), /) -> Any: ...

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> Any: ...


class Database(Protocol):
    """Each call is done again if its connection is lost, even if it had taken effect. All raise `StoreError`."""

    location: str

    def query(self, sql: str, *values: Any) -> list[Any]: ...

    def change(self, sql: str, *values: Any, durable: bool = False) -> int:
        """One statement, which holds no lock while it waits for us. Gives the number of rows."""

    def read(self, work: Callable[[Connection], T]) -> T:
        """In one consistent view."""


class Journals:
    """Reads runs within a transaction."""

    def __init__(self, location: str) -> None:
        self._location = location

    def find(self, db: Connection, run_id: str) -> tuple[int, Any]:
        """The run's number and holder."""
        query = "SELECT number, holder FROM runs WHERE id = ?"
        if could_be_id(run_id) and (row := db.execute(query, (run_id,)).fetchone()):
            return row[0], row[1]
        raise self.missing(run_id)

    def missing(self, run_id: object) -> NotFound:
        shown = run_id if could_be_id(run_id) else repr(run_id)
        return NotFound(f"There is no run {shown:.200} in {self._location}.")

    def entries(self, db: Connection, number: int, start: int = 0, end: int = MAX_ENTRIES) -> list[Entry]:
        query = "SELECT data FROM entries WHERE position >= ? AND position < ? ORDER BY position"
        return [self._decode(data) for (data,) in db.execute(query, span(number, start, end)).fetchall()]

    def inbox(self, db: Connection, number: int) -> dict[str, Entry]:
        rows = db.execute("SELECT key, data FROM inbox WHERE run = ? AND data IS NOT NULL ORDER BY arrival", (number,))
        return {key: self._decode(data) for key, data in rows.fetchall()}

    def _decode(self, data: bytes) -> Entry:
        try:
            entry: Entry = decode_entry(data)
        except msgspec.DecodeError as error:
            raise StoreError(f"An entry in {self._location} is damaged, or from a newer goppi: {error}.") from None
        return entry


def could_be_id(value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and value != ""


def span(number: int, start: int = 0, end: int = MAX_ENTRIES) -> tuple[int, int]:
    return (number << SEQ_BITS) + start, (number << SEQ_BITS) + end


def among(numbers: Iterable[int]) -> str:
    """The test for a page of runs' numbers."""
    return f"IN ({', '.join(f'{number:d}' for number in numbers) or 'NULL'})"


def pages(numbers: Sequence[int]) -> Iterator[str]:
    return (among(numbers[start : start + PAGE]) for start in range(0, len(numbers), PAGE))


def charge_row(charge: Charge) -> tuple[Any, ...]:
    """The columns in `CHARGE`."""
    names, usage = (_short(charge.model), _short(charge.item)), msgspec.structs.astuple(charge.usage)
    return charge.day, *names, *usage, round(charge.cost * NANO), round(charge.saved * NANO)


def _short(name: str) -> str:
    """A model can call a tool by any name, and PostgreSQL limits the size of a key."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 2]}...{digest(name)}"
