"""What the stores on SQLite and PostgreSQL do alike."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

from goppi.core.entries import Entry
from goppi.core.errors import Conflict, NotFound, StoreError
from goppi.core.values import encode, well_formed
from goppi.store import pruning, spending
from goppi.store.base import Append, ProcessState, Spend, Stored, Summary
from goppi.store.holders import Holders, outranks, process_of
from goppi.store.inheritance import Inheritance
from goppi.store.listing import Filter, Listing
from goppi.store.outbox import Outbox
from goppi.store.search import Document, Indexer
from goppi.store.tables import ABOVE_ALL, IS_CANCEL, MAX_ENTRIES, SEQ_BITS, Connection, Database, Journals, could_be_id
from goppi.text.search_terms import required_terms

_RELEASE_AGAIN_SECONDS = 0.5
RELEASE = "UPDATE runs SET holder = NULL WHERE id = ? AND holder = ?"
# These two also succeed when they are repeated after a lost connection.
_CLAIM = "UPDATE runs SET holder = ?, unindexed = ? WHERE id = ? AND coalesce(holder, '') IN (?, ?)"
_POST = """INSERT INTO inbox (run, key, data, nonce) SELECT number, ?, ?, ? FROM runs WHERE id = ?
    ON CONFLICT (run, key) DO UPDATE SET nonce = excluded.nonce WHERE inbox.nonce = excluded.nonce"""
_BYTES = f"""(SELECT sum(length(data)) FROM entries
    WHERE position >= number << {SEQ_BITS} AND position < (number + 1) << {SEQ_BITS})"""
_SIZE = f"""WITH RECURSIVE chain AS (
    SELECT base, {_BYTES} AS size FROM runs WHERE id = ?
    UNION ALL SELECT runs.base, size + {_BYTES} FROM chain JOIN runs ON id = chain.base WHERE size <= ?
) SELECT size FROM chain"""
_REFUSALS = {
    "exists": "Run {id} has just been started by someone else.",
    "lost": "Run {id} is no longer held by this process.",
    "full": "Run {id} has the most entries that a journal can hold.",
    "no base": "The run that {id} builds on has just been deleted.",
}


def refusal(append: Append, why: str) -> Conflict:
    return Conflict(_REFUSALS[why].format(id=append.run_id))


class SqlStore(ABC):
    def __init__(self, database: Database, holders: Holders) -> None:
        self.database, self.location, self.outbox = database, database.location, Outbox(database)
        self._holders, self._journals = holders, Journals(database.location)
        self._inheritance = Inheritance(database, self._journals)
        self._listing, self._indexer = Listing(database, holders), Indexer(database, self._journals)

    @abstractmethod
    def _matches(self, terms: list[str], below: int) -> list[int]:
        """The next page of the numbers of runs that have all the terms, downwards."""

    @abstractmethod
    def _save_documents(self, documents: list[Document]) -> None: ...

    @abstractmethod
    def _release(self, run_id: str, token: str) -> None: ...

    def disown(self) -> None:
        """In a forked child."""
        self._holders.disown()
        self._indexer = Indexer(self.database, self._journals)
        self._inheritance = Inheritance(self.database, self._journals)

    @cached_property
    def identity(self) -> str:
        return str(self.database.query("SELECT identity FROM store")[0][0])

    def new_token(self) -> str:
        return self._holders.new_token()

    def drop_token(self, token: str) -> None:
        self._holders.drop_token(token)

    def process_state(self, token: str) -> ProcessState:
        return self._holders.process_state(token)

    def claim(self, run_id: str, token: str) -> None:
        while self._holders.is_alive(token):
            holder = self._find(run_id)[1]
            if holder and not outranks(token, holder) and self._holders.is_alive(holder):
                raise Conflict(f"Run {run_id} is being advanced by process {process_of(holder)}.")
            if self.database.change(_CLAIM, token, token, run_id, holder or "", token):
                if self._holders.is_alive(token):
                    return
                self.release(run_id, token)  # Nobody else would, and other processes would wait.
        raise Conflict(f"The claim on run {run_id} was given up.")

    def release(self, run_id: str, token: str) -> None:
        try:
            self._release(run_id, token)
        except StoreError:  # Such as a full disk. Other processes would wait for as long as this one lives.
            threading.Thread(target=self._keep_releasing, args=(run_id, token), daemon=True).start()

    def _keep_releasing(self, run_id: str, token: str) -> None:
        while self._may_come_back():
            time.sleep(_RELEASE_AGAIN_SECONDS)
            with suppress(StoreError):
                self._release(run_id, token)
                return

    def _may_come_back(self) -> bool:
        return True

    def post(self, run_id: str, key: str, message: Entry) -> None:
        row = key, encode(message), os.urandom(8).hex(), run_id
        if not (could_be_id(run_id) and self.database.change(_POST, *row, durable=True)):
            self._find(run_id)
            raise Conflict(f"That call of run {run_id} has been decided already.")

    def inbox(self, run_id: str) -> dict[str, Entry]:
        return self.database.read(lambda db: self._journals.inbox(db, self._journals.find(db, run_id)[0]))

    def cancelled_runs(self) -> list[str]:
        query = f"SELECT id FROM runs WHERE number IN (SELECT run FROM inbox WHERE {IS_CANCEL})"
        return [run_id for (run_id,) in self.database.query(query)]

    def due_runs(self) -> list[tuple[str, str]]:
        return self._listing.due_runs()

    def is_due(self, run_id: str) -> bool:
        return could_be_id(run_id) and self._listing.is_due(run_id)

    def load(self, run_id: str) -> Stored:
        def read(db: Connection) -> tuple[str | None, list[Entry], dict[str, Entry]]:
            number, holder = self._journals.find(db, run_id)
            return holder, self._journals.entries(db, number), self._journals.inbox(db, number)

        holder, own, inbox = self.database.read(read)
        held = self._holders.is_alive(holder)
        if holder and not held and self._find(run_id)[1] != holder:  # It was not dead, but let go just after we read.
            return self.load(run_id)
        return Stored(own, inbox, held, self._inheritance)

    def entries(self, run_id: str, start: int = 0, end: int | None = None) -> list[Entry]:
        places = [min(max(0, place), MAX_ENTRIES) for place in (start, MAX_ENTRIES if end is None else end)]
        return self.database.read(lambda db: self._journals.entries(db, self._journals.find(db, run_id)[0], *places))

    def size(self, run_id: str, most: int) -> int:
        return max((int(size) for (size,) in self.database.query(_SIZE, run_id, most)), default=0)

    def heirs(self, run_id: str) -> list[str]:
        return [heir for (heir,) in self.database.query("SELECT id FROM runs WHERE base = ?", run_id)]

    def blob(self, digest: str) -> bytes:
        if not (rows := self.database.query("SELECT data FROM blobs WHERE digest = ?", digest)):
            raise NotFound(f"There is no stored content {digest} in {self.location}; its run has been deleted.")
        return bytes(rows[0][0])

    def runs(
        self,
        *,
        agent: str | None = None,
        status: str | None = None,
        owner: str | None = None,
        children: bool = False,
        before: str | None = None,
        text: str | None = None,
    ) -> Iterator[Summary]:
        below, matches = self._find(before)[0] if before else ABOVE_ALL, None
        if text and text.strip():
            if not (terms := required_terms(text)):
                return
            self.index()
            matches = partial(self._matches, terms)
        yield from self._listing.runs(Filter(well_formed(agent), status, well_formed(owner), children), below, matches)

    def index(self) -> None:
        self._indexer.catch_up(self._save_documents)

    def spending(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        agent: str | None = None,
        owner: str | None = None,
    ) -> list[Spend]:
        days = spending.days_between(since, until)
        return spending.spending(self.database, self.load, days, well_formed(agent), well_formed(owner))

    def costliest(self, limit: int, since: float | None = None, agent: str | None = None) -> list[Summary]:
        return self._listing.costliest(limit, since, well_formed(agent))

    def resolve(self, prefix: str) -> str:
        query = "SELECT id FROM runs WHERE id >= ? ORDER BY id LIMIT 2"
        rows = self.database.query(query, prefix) if could_be_id(prefix) else []
        found: list[str] = [run_id for (run_id,) in rows if run_id.startswith(prefix)]
        if not found:
            raise self._journals.missing(prefix)
        if len(found) > 1 and found[1].startswith(f"{found[0]}."):  # Its children do not count, and "/" follows ".".
            found[1:] = [
                run_id for (run_id,) in self.database.query(query, f"{found[0]}/") if run_id.startswith(prefix)
            ]
        if len(found) > 1 and found[0] != prefix:
            raise NotFound(f"Several runs begin with {prefix}; give more of the id.")
        return found[0]

    def _doomed(self, db: Connection, run_ids: Sequence[str], before: float | None) -> dict[str, int]:
        for run_id in run_ids:
            self._journals.find(db, run_id)
        return pruning.choose(db, self._holders.is_alive, run_ids, before)

    def _find(self, run_id: str) -> tuple[int, str | None]:
        return self.database.read(lambda db: self._journals.find(db, run_id))
