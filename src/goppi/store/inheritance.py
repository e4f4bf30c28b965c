"""What a run inherits from the runs that it continues or forks.

That never changes, so its fold is remembered: the next message of a long conversation reads and folds one run, and
not all of them. A fold is kept as a pickle, which is quick to copy and has a size. None ever leaves the process.
"""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress

from goppi.core.entries import Entry, Started
from goppi.core.state import State
from goppi.store.tables import Connection, Database, Journals

MOST_BYTES = 32 * 2**20


class Inheritance:
    def __init__(self, database: Database, journals: Journals) -> None:
        self._database, self._journals = database, journals
        self._folds: OrderedDict[object, bytes] = OrderedDict()  # The least recently used comes first.
        self._bytes = 0
        self._lock = threading.Lock()

    def entries(self, started: Started) -> list[Entry]:
        bases = self._database.read(lambda db: list(self._bases(db, started))) if started.base else []
        return [entry for _, base in reversed(bases) for entry in base]

    def state(self, started: Started) -> State:
        """The fold of `entries`, as the caller's own."""
        if not started.base:
            return State()

        def read(db: Connection) -> tuple[bytes | None, list[Entry]]:
            bases, fold = [], None
            for first, base in self._bases(db, started):
                bases.append(base)
                if fold := self._take(first):  # The conversation has moved on, so one fold of it is enough.
                    break
            return fold, [entry for base in reversed(bases) for entry in base]

        fold, later = (own, []) if (own := self._take(started)) else self._database.read(read)
        state: State = pickle.loads(fold) if fold else State()
        for entry in later:
            state.apply(entry)
        with suppress(RecursionError):  # Arguments that are nested very deeply.
            self._keep(started, own or pickle.dumps(state))
        return state

    def _bases(self, db: Connection, started: Started) -> Iterator[tuple[Started, list[Entry]]]:
        """Newest first."""
        while base := started.base:
            entries = self._journals.entries(db, self._journals.find(db, base.run_id)[0], end=base.length)
            assert isinstance(entries[0], Started)
            yield (started := entries[0]), entries

    def _take(self, started: Started) -> bytes | None:
        with self._lock:
            self._bytes -= len(fold := self._folds.pop(_key(started), b""))
            return fold or None

    def _keep(self, started: Started, fold: bytes) -> None:
        with self._lock:
            if len(fold) <= MOST_BYTES and _key(started) not in self._folds:
                self._folds[_key(started)] = fold
                self._bytes += len(fold)
            while self._bytes > MOST_BYTES:
                self._bytes -= len(self._folds.popitem(last=False)[1])


def _key(started: Started) -> object:
    """With the time, since the id of a run that was pruned can be used again."""
    return started.run_id, started.at, started.base
