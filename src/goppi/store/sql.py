"""The part of a store that is the same on SQLite and PostgreSQL. `base.Store` describes each method."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

from goppi.core.entries import Entry
from goppi.core.errors import Conflict, NotFound, StoreError
from goppi.core.values import encode, well_formed
from goppi.store import prune, queries
from goppi.store.base import Append, Ending, Outbox, ProcessState, RunRow, Spend, Stored
from goppi.store.holders import Holders, outranks, process_of
from goppi.store.search import Document, Indexer
from goppi.store.tables import (
    ABOVE_ALL,
    IS_CANCEL,
    MAX_ENTRIES,
    SEQ_BITS,
    CachedInheritance,
    Connection,
    Database,
    FoundRun,
    Journals,
    could_be_id,
)
from goppi.text.search_terms import required_terms

_RELEASE_AGAIN_SECONDS = 0.5
RELEASE = "UPDATE runs SET holder = NULL WHERE id = ? AND holder = ?"
# `_CLAIM` and `_POST` also succeed when they are repeated after a lost connection.
_CLAIM = "UPDATE runs SET holder = ?, unindexed = ? WHERE id = ? AND coalesce(holder, '') IN (?, ?)"
_POST = """INSERT INTO inbox (run, key, data, nonce) SELECT number, ?, ?, ? FROM runs WHERE id = ?
    ON CONFLICT (run, key) DO UPDATE SET nonce = excluded.nonce WHERE inbox.nonce = excluded.nonce"""
_JOURNAL_BYTES = f"""(SELECT sum(length(data)) FROM entries
    WHERE position >= number << {SEQ_BITS} AND position < (number + 1) << {SEQ_BITS})"""
_SIZE = f"""WITH RECURSIVE chain AS (
    SELECT base, {_JOURNAL_BYTES} AS size FROM runs WHERE id = ?
    UNION ALL SELECT runs.base, size + {_JOURNAL_BYTES} FROM chain JOIN runs ON id = chain.base WHERE size <= ?
) SELECT size FROM chain"""
# `postgres/append.sql` gives these keys too.
_REFUSALS = {
    "exists": "Run {id} has just been started by someone else.",
    "lost": "This process is no longer the holder of run {id}.",
    "full": "Run {id} has reached the largest number of entries that a journal can have.",
    "no base": "The run that {id} builds on has just been deleted.",
}


def refusal(append: Append, why: str) -> Conflict:
    return Conflict(_REFUSALS[why].format(id=append.run_id))


class SqlStore(ABC):
    """A subclass also provides `append`, `append_now` and `prune`."""

    def __init__(self, database: Database, holders: Holders) -> None:
        self.database = database
        self.location = database.location
        self.outbox: Outbox = SqlOutbox(database)
        self._holders = holders
        self._journals = Journals(database.location)
        self._inheritance = CachedInheritance(database, self._journals)
        self._run_lists = queries.RunLists(database, holders)
        self._indexer = Indexer(database, self._journals)

    @abstractmethod
    def _matches(self, terms: list[str], below: int) -> list[int]:
        """One page of the numbers of the runs that have all the terms. They descend, starting under `below`."""

    @abstractmethod
    def _save_documents(self, documents: list[Document]) -> None: ...

    @abstractmethod
    def _release(self, run_id: str, token: str) -> None: ...

    def reset_after_fork(self) -> None:
        """Call this in a forked child, which must not use its parent's name or thread locks."""
        self._holders.reset_after_fork()
        self._indexer = Indexer(self.database, self._journals)
        self._inheritance = CachedInheritance(self.database, self._journals)

    @cached_property
    def identity(self) -> str:
        return str(self.database.query("SELECT identity FROM store")[0][0])

    # Holders

    def new_token(self) -> str:
        return self._holders.new_token()

    def drop_token(self, token: str) -> None:
        self._holders.drop_token(token)

    def process_state(self, token: str) -> ProcessState:
        return self._holders.process_state(token)

    def claim(self, run_id: str, token: str) -> None:
        while self._holders.is_alive(token):
            holder = self._find(run_id).holder
            if holder and not outranks(token, holder) and self._holders.is_alive(holder):
                raise Conflict(f"Run {run_id} is being advanced by process {process_of(holder)}.")
            if self.database.change(_CLAIM, token, token, run_id, holder or "", token):
                if self._holders.is_alive(token):
                    return
                # The token was dropped meanwhile. Other processes cannot see that, and would wait for this one.
                self.release(run_id, token)
        raise Conflict(f"The claim on run {run_id} was given up.")

    def release(self, run_id: str, token: str) -> None:
        try:
            self._release(run_id, token)
        except StoreError:
            # The disk may be full, for example. Without a release, others would wait until this process ends.
            threading.Thread(target=self._retry_release, args=(run_id, token), daemon=True).start()

    def _retry_release(self, run_id: str, token: str) -> None:
        while self._can_recover():
            time.sleep(_RELEASE_AGAIN_SECONDS)
            with suppress(StoreError):
                self._release(run_id, token)
                return

    def _can_recover(self) -> bool:
        """Whether a write that has failed may succeed later."""
        return True

    # The inbox

    def post(self, run_id: str, key: str, message: Entry) -> None:
        nonce = os.urandom(8).hex()  # It tells a repeat of this very post from another post with the same key.
        if could_be_id(run_id) and self.database.change(_POST, key, encode(message), nonce, run_id, durable=True):
            return
        self._find(run_id)  # This raises `NotFound` if the run is missing.
        raise Conflict(f"That call of run {run_id} has been decided already.")

    def inbox(self, run_id: str) -> dict[str, Entry]:
        return self.database.read(lambda db: self._journals.inbox(db, self._journals.find(db, run_id).number))

    def cancelled_runs(self) -> list[str]:
        query = f"SELECT id FROM runs WHERE number IN (SELECT run FROM inbox WHERE {IS_CANCEL})"
        return [run_id for (run_id,) in self.database.query(query)]

    # One run

    def load(self, run_id: str) -> Stored:
        def read(db: Connection) -> tuple[str | None, list[Entry], dict[str, Entry]]:
            number, holder = self._journals.find(db, run_id)
            return holder, self._journals.entries(db, number), self._journals.inbox(db, number)

        holder, entries, inbox = self.database.read(read)
        is_claimed = self._holders.is_alive(holder)
        if holder and not is_claimed and self._find(run_id).holder != holder:
            return self.load(run_id)  # The holder did not die. It released the run just after the read.
        return Stored(entries=entries, inbox=inbox, is_claimed=is_claimed, inheritance=self._inheritance)

    def entries(self, run_id: str, start: int = 0, end: int | None = None) -> list[Entry]:
        first = min(max(0, start), MAX_ENTRIES)
        stop = MAX_ENTRIES if end is None else min(max(0, end), MAX_ENTRIES)

        def read(db: Connection) -> list[Entry]:
            return self._journals.entries(db, self._journals.find(db, run_id).number, first, stop)

        return self.database.read(read)

    def is_due(self, run_id: str) -> bool:
        return could_be_id(run_id) and queries.is_due(self.database, run_id)

    def size(self, run_id: str, most: int) -> int:
        return max((int(size) for (size,) in self.database.query(_SIZE, run_id, most)), default=0)

    def heirs(self, run_id: str) -> list[str]:
        return [heir for (heir,) in self.database.query("SELECT id FROM runs WHERE base = ?", run_id)]

    def blob(self, digest: str) -> bytes:
        if not (rows := self.database.query("SELECT data FROM blobs WHERE digest = ?", digest)):
            raise NotFound(f"There is no stored content {digest} in {self.location}; its run has been deleted.")
        return bytes(rows[0][0])

    def resolve(self, prefix: str) -> str:
        def next_two(start: str) -> list[str]:
            rows = self.database.query("SELECT id FROM runs WHERE id >= ? ORDER BY id LIMIT 2", start)
            return [run_id for (run_id,) in rows if run_id.startswith(prefix)]

        found = next_two(prefix) if could_be_id(prefix) else []
        if not found:
            raise self._journals.missing(prefix)
        first, *others = found
        if others and others[0].startswith(f"{first}."):
            others = next_two(f"{first}/")  # This skips the run's children, because "/" sorts just after ".".
        if others and first != prefix:
            raise NotFound(f"Several runs begin with {prefix}; give more of the id.")
        return first

    def _find(self, run_id: str) -> FoundRun:
        return self.database.read(lambda db: self._journals.find(db, run_id))

    # Many runs

    def due_runs(self) -> list[tuple[str, str]]:
        return queries.due_runs(self.database, self._holders)

    def runs(
        self,
        *,
        agent: str | None = None,
        status: str | None = None,
        owner: str | None = None,
        children: bool = False,
        before: str | None = None,
        text: str | None = None,
    ) -> Iterator[RunRow]:
        below = self._find(before).number if before else ABOVE_ALL
        matches = None
        if text and text.strip():
            if not (terms := required_terms(text)):
                return
            self.index()
            matches = partial(self._matches, terms)
        wanted = queries.Filter(agent=well_formed(agent), status=status, owner=well_formed(owner), children=children)
        yield from self._run_lists.newest(wanted, below, matches)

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
        days = queries.days_between(since, until)
        return queries.spending(self.database, self.load, days, well_formed(agent), well_formed(owner))

    def costliest(self, limit: int, since: float | None = None, agent: str | None = None) -> list[RunRow]:
        return self._run_lists.costliest(limit, since, well_formed(agent))

    def _runs_to_prune(self, db: Connection, run_ids: Sequence[str], before: float | None) -> dict[str, int]:
        for run_id in run_ids:
            self._journals.find(db, run_id)  # This raises `NotFound` if the run is missing.
        return prune.choose(db, self._holders.is_alive, run_ids, before)


class SqlOutbox:
    _IS_ENDING = f"position = (SELECT number << {SEQ_BITS} FROM runs WHERE id = ?) + ?"
    # The test of `tries` fails if someone else has taken the row since it was read.
    _PUT_OFF = f"UPDATE outbox SET due = ?, tries = ? WHERE {_IS_ENDING} AND tries = ?"

    def __init__(self, database: Database) -> None:
        self._database = database

    def take(self, agents: Collection[str], limit: int, now: float, until: float) -> list[Ending]:
        query = f"""SELECT id, position % {MAX_ENTRIES}, tries FROM outbox CROSS JOIN runs
            WHERE number = position >> {SEQ_BITS} AND due <= ? AND agent IN ({", ".join("?" * len(agents))})
            ORDER BY due, position LIMIT ?"""
        return [
            Ending(run_id=run_id, seq=seq, tries=tries + 1)
            for run_id, seq, tries in self._database.query(query, now, *agents, limit)
            if self._database.change(self._PUT_OFF, until, tries + 1, run_id, seq, tries)
        ]

    def put_off(self, ending: Ending, until: float) -> None:
        self._database.change(self._PUT_OFF, until, ending.tries, ending.run_id, ending.seq, ending.tries)

    def remove(self, ending: Ending) -> None:
        self._database.change(f"DELETE FROM outbox WHERE {self._IS_ENDING}", ending.run_id, ending.seq)
