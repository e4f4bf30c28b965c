"""A pool of connections to PostgreSQL, which repeats its work when a connection is lost.

Each connection has an advisory lock on the name of its process, and the server releases the lock however the process
ends. That is how other processes know whether the holder of a run is alive.
"""

import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from itertools import count
from typing import Any

import psycopg
from psycopg import errors
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Dumper, Loader
from psycopg.conninfo import conninfo_to_dict

from goppi.core.errors import SetupError, StoreError
from goppi.store.holders import Holders, new_name

SERVER_TIMEOUT: float = 60  # Work waits this many seconds for a server that cannot be reached.
# A restart of the server drops every lock. After a lost connection, other processes get this long to reconnect before
# they count as absent.
_RECONNECT_SECONDS = 2
# Appends and checks of holders are not under this limit, so that slow reports cannot delay them.
_ORDINARY_CONNECTIONS = 6
_DEFAULTS = {
    "fallback_application_name": "goppi",
    "target_session_attrs": "read-write",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 2,
    "tcp_user_timeout": 20_000,
}
_IDLE_TIMEOUT = "5s"
# The timeouts make the server end the transaction of a frozen client, and the session of one whose host has vanished.
# The `enable_` settings make every query use indexes, even when the statistics of a growing table are out of date.
_SETTINGS = f"""SET search_path = goppi; SET default_transaction_isolation = 'read committed'; SET jit = off;
    SET extra_float_digits = 3; SET idle_in_transaction_session_timeout = '{_IDLE_TIMEOUT}';
    SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 2;
    SET tcp_user_timeout = 20000;"""
_PRESENT = """SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1
    AND (classid::bigint << 32 | objid::bigint) = ? LIMIT 1"""
# These errors come from a race, so the work is tried again. Two transactions may lock rows in different orders, or a
# new run may start to use what a prune is deleting.
_RACES = errors.DeadlockDetected, errors.ForeignKeyViolation
# These statements take locks until the end of the transaction. The lock with the key 2 is in `1.sql`.
LOCK_MIGRATIONS = "SELECT pg_advisory_xact_lock(1735422057, 1)"
LOCK_COPIES = "SELECT pg_advisory_xact_lock(1735422057, 3)"
LOCK_PRUNES = "SELECT pg_advisory_xact_lock(1735422057, 4)"
_inherited: list[object] = []  # This keeps the parent's connections alive, because a child must never close them.


def escape(text: str) -> str:
    """A text column cannot store NUL. The escape is reversible, so that two different owners never become equal."""
    return text.replace("\uffff", "\uffff1").replace("\0", "\uffff0")


class _TextDumper(Dumper):
    def dump(self, obj: str) -> bytes:
        return escape(obj).encode()


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return str(data, "utf-8").replace("\uffff0", "\0").replace("\uffff1", "\uffff")


_adapters = AdaptersMap(psycopg.adapters)
_adapters.register_dumper(str, _TextDumper)
_adapters.register_loader("text", _TextLoader)


@lru_cache(256)
def _numbered(sql: str) -> str:
    """Replace each `?` with PostgreSQL's `$1`, `$2` and so on."""
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


class Session:
    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw = raw

    def execute(self, sql: str, values: Sequence[Any] = ()) -> Any:
        return self.raw.execute(_numbered(sql).encode(), values or None)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self.raw.cursor().executemany(_numbered(sql).encode(), rows)

    def allow_pauses(self, allowed: bool) -> None:
        """Set whether this transaction may be idle for minutes, while the client does long work.

        Allow that only while the transaction has no lock that live runs need.
        """
        self.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{'5min' if allowed else _IDLE_TIMEOUT}'")


class Server(Holders):
    """This is both the `Database` and the `Holders` of a store, because the same connections serve both."""

    def __init__(self, url: str, location: str) -> None:
        super().__init__()
        self.location = location
        try:
            if "\0" in url:
                raise ValueError
            self._options: Any = _DEFAULTS | conninfo_to_dict(url) | {"client_encoding": "UTF8"}
        except psycopg.Error, ValueError:  # Their messages would show the URL, with its password.
            raise SetupError(
                "The store's URL is not valid; write postgresql://user:password@host:port/database, with special "
                "characters percent-encoded."
            ) from None
        self._sessions: set[Session] = set()
        self._idle: list[Session] = []
        self._all_reconnected_at = 0.0
        self._register()
        weakref.finalize(self, _close, self._idle)

    def query(self, sql: str, *values: Any) -> list[Any]:
        return self.attempt("read", lambda db: list(db.execute(sql, values).fetchall()))

    def change(self, sql: str, *values: Any, durable: bool = True) -> int:
        return self.attempt("write", lambda db: int(db.execute(sql, values).rowcount))

    def read[T](self, work: Callable[[Session], T]) -> T:
        # A read locks no row, so it needs no timeout.
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = 0"
        return self.attempt("read", lambda db: in_transaction(db, work, begin))

    def write[T](self, work: Callable[[Session], T]) -> T:
        return self.attempt("write", lambda db: in_transaction(db, work))

    def attempt[T](self, verb: str, work: Callable[[Session], T], *, waits: bool = True, urgent: bool = False) -> T:
        """Do the work, and repeat it after a lost connection or a race.

        Without `waits`, this fails at once if it cannot connect. `urgent` work does not wait for a free connection.
        """
        deadline = time.monotonic() + SERVER_TIMEOUT
        pause = 0.0
        slot: AbstractContextManager[Any] = nullcontext() if urgent else self._ordinary_slots
        while True:
            db = None
            try:
                with slot:
                    db = self._take()
                    try:
                        return work(db)
                    finally:
                        self._give_back(db)
            except psycopg.Error as error:
                if not db or db.raw.broken:
                    self._all_reconnected_at = time.monotonic() + _RECONNECT_SECONDS
                may_retry = (db.raw.broken or isinstance(error, _RACES)) if db else waits
                if not may_retry or time.monotonic() > deadline:
                    cause = " ".join((error.diag.message_primary or str(error).partition("\n")[0]).split())
                    raise StoreError(f"Cannot {verb} the store {self.location}: {cause.rstrip('.')}.") from None
            time.sleep(pause)
            pause = min(2 * pause + 0.002, 0.1)

    def connect_outside_pool(self) -> psycopg.Connection[Any]:
        """A plain connection in autocommit mode, as LISTEN needs. The caller closes it."""
        return psycopg.connect(autocommit=True, **self._options)

    def reset_after_fork(self) -> None:
        """The child closes its copies of the sockets. Otherwise they would keep the parent's lock after its death."""
        super().reset_after_fork()
        for db in self._sessions:
            with suppress(psycopg.Error, OSError):
                os.close(db.raw.fileno())
        _inherited.extend(self._sessions)
        self._sessions.clear()
        self._idle.clear()
        self._register()

    def _register(self) -> None:
        self._name = new_name()
        self._ordinary_slots = threading.Semaphore(_ORDINARY_CONNECTIONS)
        self._checking_holder = threading.Lock()

    def _is_present(self, name: str) -> bool:
        def look(db: Session) -> bool:
            return bool(db.execute(_PRESENT, (_lock_of(name),)).fetchone())

        with self._checking_holder:
            while (
                not (found := self.attempt("read", look, urgent=True)) and time.monotonic() < self._all_reconnected_at
            ):
                time.sleep(0.02)
            return found

    def _take(self) -> Session:
        with suppress(IndexError):
            return self._idle.pop()
        raw = psycopg.connect(
            autocommit=True,
            prepare_threshold=None,
            context=_adapters,
            cursor_factory=psycopg.RawCursor,
            **self._options,
        )
        db = Session(raw)
        try:
            db.execute(f"{_SETTINGS} SELECT pg_advisory_lock_shared({_lock_of(self._name)})")
        except BaseException:
            raw.close()
            raise
        self._sessions.add(db)
        return db

    def _give_back(self, db: Session) -> None:
        if db.raw.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            self._idle.append(db)
        else:
            self._sessions.discard(db)
            db.raw.pgconn.finish()


def in_transaction[T](db: Session, work: Callable[[Session], T], begin: str = "BEGIN") -> T:
    db.execute(begin)
    try:
        result = work(db)
    except BaseException:
        with suppress(psycopg.Error):
            db.raw.rollback()
        raise
    db.raw.commit()
    return result


def _lock_of(name: str) -> int:
    """The key of a process's advisory lock is the random part of its name."""
    return int(name.split("-")[1], 16)


def _close(idle: list[Session]) -> None:
    while idle:
        idle.pop().raw.close()
