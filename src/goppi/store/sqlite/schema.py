"""The SQLite file: how it is recognised, created and migrated."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from goppi.core.errors import StoreError

APPLICATION_ID = int.from_bytes(b"gppi")
FROM_FORMAT_1 = "format 1"  # This stays in the table `unerased` until the first prune of a migrated file.
# Format 1 has no column `due_at`. This gives its value from the columns that format 1 has.
DUE_AT_IN_FORMAT_1 = "CASE WHEN status = 'running' OR reason = 'interrupted' THEN 0 END"

# MIGRATIONS[n] takes a file from version n to n + 1. Never edit one that has been released.
MIGRATIONS: list[list[str]] = [
    [
        """CREATE TABLE runs (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            agent TEXT NOT NULL,
            model TEXT NOT NULL,
            status TEXT NOT NULL,
            reason TEXT,
            turns INTEGER NOT NULL,
            cost REAL NOT NULL,
            started_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            prompt TEXT NOT NULL,
            kind TEXT NOT NULL,
            parent TEXT,
            is_root INTEGER NOT NULL,
            owner TEXT,
            base TEXT,
            holder TEXT,
            spent REAL,
            unindexed TEXT
        )""",
        # SQLite adds the primary key, `number`, to the end of every index.
        "CREATE INDEX runs_by_status ON runs (status, is_root)",
        "CREATE INDEX runs_by_agent ON runs (agent, status, is_root)",
        "CREATE INDEX runs_by_owner ON runs (owner, status, is_root) WHERE owner IS NOT NULL",
        "CREATE INDEX runs_by_owner_and_agent ON runs (owner, agent, status, is_root) WHERE owner IS NOT NULL",
        "CREATE INDEX runs_by_spent ON runs (spent) WHERE spent IS NOT NULL",
        "CREATE INDEX runs_interrupted ON runs (is_root) WHERE reason = 'interrupted'",
        "CREATE INDEX runs_unindexed ON runs (number) WHERE unindexed IS NOT NULL",
        "CREATE INDEX runs_by_base ON runs (base) WHERE base IS NOT NULL",
        "CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL",
        # `position` is `runs.number << 24` plus the place in the journal. A single key needs only one B-tree, so an
        # append writes one page less.
        "CREATE TABLE entries (position INTEGER PRIMARY KEY, data BLOB NOT NULL)",
        "CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
        "CREATE TABLE blob_uses (run INTEGER, digest TEXT, PRIMARY KEY (run, digest)) WITHOUT ROWID",
        # After a message is taken, its row stays without the data, so that its key cannot be used again.
        """CREATE TABLE inbox (
            arrival INTEGER PRIMARY KEY, run INTEGER NOT NULL, key TEXT NOT NULL, data BLOB, nonce TEXT NOT NULL,
            UNIQUE (run, key)
        )""",
        "CREATE INDEX inbox_waiting ON inbox (run, key) WHERE data IS NOT NULL",
        "CREATE TABLE outbox (position INTEGER PRIMARY KEY, due REAL NOT NULL, tries INTEGER NOT NULL)",
        "CREATE INDEX outbox_by_due ON outbox (due)",
        """CREATE TABLE charges (
            run INTEGER, day INTEGER, model TEXT, item TEXT,
            input INTEGER, output INTEGER, cache_read INTEGER, cache_write INTEGER, cache_write_1h INTEGER,
            web_searches INTEGER, cost INTEGER, saved INTEGER,
            PRIMARY KEY (run, day, model, item)
        ) WITHOUT ROWID""",
        # `scope` is '' for the sums of all runs, and '=' || owner for the sums of one owner.
        """CREATE TABLE spending (
            scope TEXT, day INTEGER, agent TEXT, model TEXT, item TEXT, runs INTEGER,
            input INTEGER, output INTEGER, cache_read INTEGER, cache_write INTEGER, cache_write_1h INTEGER,
            web_searches INTEGER, cost INTEGER, saved INTEGER,
            PRIMARY KEY (scope, day, agent, model, item)
        ) WITHOUT ROWID""",
        """CREATE VIEW scopes AS SELECT number, agent, '' AS scope FROM runs
            UNION ALL SELECT number, agent, '=' || owner FROM runs WHERE owner IS NOT NULL""",
        """CREATE TRIGGER charged AFTER INSERT ON charges BEGIN
            INSERT INTO spending SELECT scope, new.day, agent, new.model, new.item, 1, new.input, new.output,
                new.cache_read, new.cache_write, new.cache_write_1h, new.web_searches, new.cost, new.saved
            FROM scopes WHERE number = new.run
            ON CONFLICT (scope, day, agent, model, item) DO UPDATE SET runs = runs + 1,
                input = input + new.input, output = output + new.output, cache_read = cache_read + new.cache_read,
                cache_write = cache_write + new.cache_write, cache_write_1h = cache_write_1h + new.cache_write_1h,
                web_searches = web_searches + new.web_searches, cost = cost + new.cost, saved = saved + new.saved;
        END""",
        """CREATE TRIGGER uncharged AFTER DELETE ON charges BEGIN
            UPDATE spending SET runs = runs - 1,
                input = input - old.input, output = output - old.output, cache_read = cache_read - old.cache_read,
                cache_write = cache_write - old.cache_write, cache_write_1h = cache_write_1h - old.cache_write_1h,
                web_searches = web_searches - old.web_searches, cost = cost - old.cost, saved = saved - old.saved
            WHERE scope IN (SELECT scope FROM scopes WHERE number = old.run) AND day = old.day
                AND agent = (SELECT agent FROM runs WHERE number = old.run) AND model = old.model AND item = old.item;
        END""",
        """CREATE TRIGGER emptied AFTER UPDATE ON spending WHEN new.runs = 0 BEGIN
            DELETE FROM spending
            WHERE (scope, day, agent, model, item) = (new.scope, new.day, new.agent, new.model, new.item);
        END""",
        # Format 2 replaces this table with the parts that `search.py` creates.
        "CREATE VIRTUAL TABLE search USING fts5(terms, tokenize = ascii, detail = none, columnsize = 0)",
        "INSERT INTO search (search, rank) VALUES ('pgsz', 250)",
        "CREATE TABLE store (identity TEXT NOT NULL)",
        "INSERT INTO store VALUES (lower(hex(randomblob(16))))",
        # Each row stands for a prune whose deleted rows may still be in the file's free space.
        "CREATE TABLE unerased (prune BLOB NOT NULL)",
    ],
    # Format 2 has entries that format 1 cannot read, the column `due_at`, and tables that let a prune erase in place.
    [
        # `part` is the lowest number of the runs in the table `search_<part>`, and `last` is the highest.
        """CREATE TABLE search_parts (
            part INTEGER PRIMARY KEY, last INTEGER NOT NULL, size INTEGER NOT NULL, has_deleted INTEGER NOT NULL
        )""",
        "DROP TABLE search",
        "UPDATE runs SET unindexed = 'upgrade' WHERE unindexed IS NULL",
        "ALTER TABLE runs ADD COLUMN due_at REAL",
        f"UPDATE runs SET due_at = {DUE_AT_IN_FORMAT_1} WHERE {DUE_AT_IN_FORMAT_1} IS NOT NULL",
        "CREATE INDEX runs_by_due_at ON runs (due_at) WHERE due_at IS NOT NULL",
        "DROP INDEX runs_interrupted",
        "CREATE INDEX blob_uses_by_digest ON blob_uses (digest)",
        # A new file gets its version only after all migrations, so this marks only the files of format 1.
        f"INSERT INTO unerased SELECT '{FROM_FORMAT_1}' FROM pragma_user_version WHERE user_version = 1",
    ],
]


def create_private(path: Path) -> None:
    """Journals have customers' data. So only the file's owner may read it, and git ignores goppi's own folder."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    ignore = path.with_name(".gitignore")
    if path.parent.name == ".goppi" and not (ignore.exists() and ignore.stat().st_size):  # A crash can leave it empty.
        ignore.write_text("*\n", encoding="utf-8")
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def check(db: sqlite3.Connection, location: str) -> int:
    """Give the file's version, or refuse the file. This only reads, so a refused file stays as it was."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, tables = db.execute(query).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise StoreError(f"{location} is some other program's database; give goppi a file of its own.")
    if version > len(MIGRATIONS):
        raise StoreError(f"{location} was written by a newer goppi (format {version}); upgrade goppi to open it.")
    return int(version)


def check_file(path: Path) -> None:
    """Run `check` through a connection that changes nothing, even if another program crashed while it wrote."""
    if Path(f"{path}-wal").exists():
        access = "mode=ro"  # Any other mode would move the WAL into the file.
    elif Path(f"{path}-journal").exists():
        access = "immutable=1"  # Any other mode would roll the transaction back, or fail.
    else:
        access = "mode=rw"  # A read-only connection would leave a new WAL behind.
    with closing(sqlite3.connect(f"{path.as_uri()}?{access}", uri=True, timeout=30)) as db:
        check(db, str(path))


def migrate(db: sqlite3.Connection, location: str) -> None:
    """Call this in a write transaction, so that two processes cannot both migrate, and a crash undoes it."""
    for migration in MIGRATIONS[check(db, location) :]:
        for statement in migration:
            db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
