"""The schema `goppi`: how it is recognised, created and migrated."""

from importlib.resources import files

from goppi.core.errors import StoreError
from goppi.store.postgres.connection import LOCK_MIGRATIONS
from goppi.store.tables import Connection

# MIGRATIONS[n] takes a schema from version n to n + 1. Never edit one that has been released.
MIGRATIONS = [files(__package__).joinpath(f"{version}.sql").read_text(encoding="utf-8") for version in (1, 2)]
# The function `append` has only its current version, which is installed after the migrations.
_APPEND = files(__package__).joinpath("append.sql").read_text(encoding="utf-8")
_SURVEY = """SELECT current_setting('server_encoding'), coalesce(array_agg(c.relname::text), '{}')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE n.nspname = 'goppi'"""


def check(db: Connection, location: str) -> int:
    """Give the schema's version, or refuse the database."""
    encoding, tables = db.execute(_SURVEY).fetchone()
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"{location} has the encoding {encoding}; give goppi a database in UTF8.")
    if tables and "store" not in tables:
        raise StoreError(f"The schema goppi in {location} is some other program's; give goppi another database.")
    version = db.execute("SELECT version FROM goppi.store").fetchone()[0] if tables else 0
    if version > len(MIGRATIONS):
        raise StoreError(f"{location} was written by a newer goppi (format {version}); upgrade goppi to open it.")
    return int(version)


def migrate(db: Connection, location: str) -> None:
    """Call this in a transaction, so that a crash undoes it."""
    db.execute(LOCK_MIGRATIONS)  # Other processes wait here, and then find nothing left to do.
    # IF NOT EXISTS would need the right to create a schema, even if an administrator has already created this one.
    if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'goppi'").fetchone():
        db.execute("CREATE SCHEMA goppi")
    for migration in MIGRATIONS[check(db, location) :]:
        db.execute(migration)
    db.execute(_APPEND)
    db.execute("UPDATE goppi.store SET version = ?", (len(MIGRATIONS),))
