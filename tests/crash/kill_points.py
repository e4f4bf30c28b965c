"""Named moments at which a process can kill itself. They are patched in from outside: the product has no hooks."""

import functools
import sqlite3
import threading
from collections import Counter

from processes import die

from goppi.claude.stream import Reader
from goppi.store.sqlite.store import SqliteStore

_WRITES = ("BEGIN IMMEDIATE", "INSERT", "UPDATE", "CREATE", "COMMIT", "PRAGMA journal_mode", "PRAGMA user_version")


class KillPoints:
    """`fatal` is a point's name, or how many points to pass first, or None to pass them all."""

    def __init__(self, ledger, fatal):
        self.ledger, self.fatal = ledger, fatal
        self.passed = []
        self._counts = Counter()
        self._lock = threading.Lock()

    def reach(self, kind):
        with self._lock:
            self._counts[kind] += 1
            name = f"{kind} #{self._counts[kind]}"
            if self.fatal in (name, len(self.passed)):
                self.ledger.add("killed", name)
                die()
            self.passed.append(name)

    def install(self):
        connect, feed = sqlite3.connect, Reader.feed

        def traced_connect(*args, **kwargs):
            db, reading = connect(*args, **kwargs), False

            def before_statement(sql):
                nonlocal reading
                reading = sql == "BEGIN" if sql.startswith("BEGIN") else reading
                if sql.startswith(_WRITES) and not reading:
                    self.reach("before " + " ".join(sql.split()[:3]).partition(" =")[0])

            db.set_trace_callback(before_statement)
            return db

        def feed_event_by_event(reader, data):
            for line in data.splitlines(keepends=True):
                feed(reader, line)
                if line == b"\n":
                    self.reach("mid-stream")

        sqlite3.connect, Reader.feed = traced_connect, feed_event_by_event
        for method in ("append", "append_now", "post", "claim"):
            setattr(SqliteStore, method, self._followed(getattr(SqliteStore, method)))

    def _followed(self, method):
        @functools.wraps(method)
        def followed(*args):
            result = method(*args)
            if method.__name__ != "append_now" or result is not None:
                self.reach(f"after {method.__name__.removesuffix('_now')}")
            return result

        return followed
