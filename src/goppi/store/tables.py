"""The tables that SQLite and PostgreSQL have in common: how rows are laid out, and how journals are read."""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import msgspec

from goppi.core.entries import Entry, Started, Usage, decode_entry
from goppi.core.errors import NotFound, StoreError
from goppi.core.state import State
from goppi.core.values import digest
from goppi.store.base import CANCEL
from goppi.store.charges import Charge

# An entry's position is its run's number, shifted left by this many bits, plus the entry's place in the journal.
SEQ_BITS = 24
MAX_ENTRIES = 1 << SEQ_BITS
ABOVE_ALL = 1 << 38  # This is higher than the number of any run.
PAGE = 200  # One statement reads or names at most this many runs.
FOLD_CACHE_BYTES = 32 * 2**20

# This SQL tests a row of `inbox`.
IS_CANCEL = f"data IS NOT NULL AND key LIKE '{CANCEL}%'"
# This SQL gives the length of the journal for a row of `runs`.
LENGTH = f"(SELECT max(position) FROM entries WHERE position < (number + 1) << {SEQ_BITS}) - (number << {SEQ_BITS}) + 1"

CHARGE_COLUMNS = "day", "model", "item", *Usage.__struct_fields__, "cost", "saved"
# Dollars are stored as whole billionths, so that subtracting a run from a sum leaves no rounding error.
NANO = 10**9
_LONGEST_NAME = 128


class Connection(Protocol):
    """Runs SQL in which each `?` stands for a value.

    Fetch all rows before anything can raise. A traceback would keep SQLite's cursor open, and later reads would then
    see old data.
    """

    def execute(self, sql: str, values: Sequence[Any] = (), /) -> Any: ...

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> Any: ...


class Database(Protocol):
    """A method is repeated if its connection is lost, even if it had taken effect. All may raise `StoreError`."""

    location: str

    def query(self, sql: str, *values: Any) -> list[Any]: ...

    def change(self, sql: str, *values: Any, durable: bool = False) -> int:
        """Run one statement, and give the number of rows that it changed. A server keeps no lock after it."""

    def read[T](self, work: Callable[[Connection], T]) -> T:
        """Do the work in one consistent view of the store."""


def could_be_id(value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and value != ""


def positions(number: int, start: int = 0, end: int = MAX_ENTRIES) -> tuple[int, int]:
    """The range of positions for the slice `[start:end]` of a run's journal."""
    first = number << SEQ_BITS
    return first + start, first + end


def among(numbers: Iterable[int]) -> str:
    """An `IN (...)` clause for a page of numbers."""
    return f"IN ({', '.join(f'{number:d}' for number in numbers) or 'NULL'})"


def pages(numbers: Sequence[int]) -> Iterator[str]:
    """An `IN (...)` clause for each page of the numbers."""
    return (among(numbers[start : start + PAGE]) for start in range(0, len(numbers), PAGE))


def charge_row(charge: Charge) -> tuple[Any, ...]:
    """The values for `CHARGE_COLUMNS`."""
    usage = msgspec.structs.astuple(charge.usage)
    dollars = round(charge.cost * NANO), round(charge.saved * NANO)
    return charge.day, _shortened(charge.model), _shortened(charge.item), *usage, *dollars


def _shortened(name: str) -> str:
    """A model can call a tool by a name of any length, but PostgreSQL limits the size of a key."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 2]}...{digest(name)}"


class FoundRun(NamedTuple):
    number: int
    holder: str | None


class Journals:
    """Reads runs inside a transaction that the caller has begun."""

    def __init__(self, location: str) -> None:
        self._location = location

    def find(self, db: Connection, run_id: str) -> FoundRun:
        query = "SELECT number, holder FROM runs WHERE id = ?"
        if could_be_id(run_id) and (row := db.execute(query, (run_id,)).fetchone()):
            return FoundRun(*row)
        raise self.missing(run_id)

    def missing(self, run_id: object) -> NotFound:
        shown = run_id if could_be_id(run_id) else repr(run_id)
        return NotFound(f"There is no run {shown:.200} in {self._location}.")

    def entries(self, db: Connection, number: int, start: int = 0, end: int = MAX_ENTRIES) -> list[Entry]:
        query = "SELECT data FROM entries WHERE position >= ? AND position < ? ORDER BY position"
        return [self._decode(data) for (data,) in db.execute(query, positions(number, start, end)).fetchall()]

    def inbox(self, db: Connection, number: int) -> dict[str, Entry]:
        rows = db.execute("SELECT key, data FROM inbox WHERE run = ? AND data IS NOT NULL ORDER BY arrival", (number,))
        return {key: self._decode(data) for key, data in rows.fetchall()}

    def bases(self, db: Connection, started: Started) -> Iterator[tuple[Started, list[Entry]]]:
        """For each run that this one builds on, newest first: its first entry, and the entries that are inherited."""
        while base := started.base:
            entries = self.entries(db, self.find(db, base.run_id).number, end=base.length)
            assert isinstance(entries[0], Started)
            started = entries[0]
            yield started, entries

    def _decode(self, data: bytes) -> Entry:
        try:
            entry: Entry = decode_entry(data)
        except msgspec.DecodeError as error:
            raise StoreError(f"An entry in {self._location} is damaged, or from a newer goppi: {error}.") from None
        return entry


class CachedInheritance:
    """Reads what a run inherits from the runs that it continues or forks.

    What a run inherits never changes, so its fold is cached. The next message of a long conversation then reads and
    folds one run instead of all of them. A fold is cached as a pickle, because that is quick to copy and has a known
    size. No pickle leaves the process.
    """

    def __init__(self, database: Database, journals: Journals) -> None:
        self._database = database
        self._journals = journals
        self._folds: OrderedDict[object, bytes] = OrderedDict()  # The least recently used comes first.
        self._bytes = 0
        self._lock = threading.Lock()

    def entries(self, started: Started) -> list[Entry]:
        if not started.base:
            return []
        bases = self._database.read(lambda db: list(self._journals.bases(db, started)))
        return [entry for _, entries in reversed(bases) for entry in entries]

    def state(self, started: Started) -> State:
        if not started.base:
            return State()
        if fold := self._pop(started):
            self._put(started, fold)
            return _unpickled(fold)
        fold, later = self._database.read(lambda db: self._nearest_fold(db, started))
        state = _unpickled(fold) if fold else State()
        for entry in later:
            state.apply(entry)
        with suppress(RecursionError):  # A call's arguments may be nested too deeply to pickle.
            self._put(started, pickle.dumps(state))
        return state

    def _nearest_fold(self, db: Connection, started: Started) -> tuple[bytes | None, list[Entry]]:
        """The cached fold of the newest base that has one, and the inherited entries that come after that fold."""
        fold = None
        bases = []
        for base, entries in self._journals.bases(db, started):
            bases.append(entries)
            # The fold leaves the cache, because a conversation needs only its newest one.
            if fold := self._pop(base):
                break
        return fold, [entry for entries in reversed(bases) for entry in entries]

    def _pop(self, started: Started) -> bytes | None:
        with self._lock:
            fold = self._folds.pop(_fold_key(started), b"")
            self._bytes -= len(fold)
            return fold or None

    def _put(self, started: Started, fold: bytes) -> None:
        key = _fold_key(started)
        with self._lock:
            if len(fold) <= FOLD_CACHE_BYTES and key not in self._folds:
                self._folds[key] = fold
                self._bytes += len(fold)
            while self._bytes > FOLD_CACHE_BYTES:
                _, oldest = self._folds.popitem(last=False)
                self._bytes -= len(oldest)


def _unpickled(fold: bytes) -> State:
    state: State = pickle.loads(fold)
    return state


def _fold_key(started: Started) -> object:
    """The key includes the time, because a new run can reuse the id of one that was pruned."""
    return started.run_id, started.at, started.base
