"""Opens the store at a location, which is a path, ":memory:" or a PostgreSQL URL."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from goppi.core.errors import SetupError, needs_extra
from goppi.store.base import Store
from goppi.store.sqlite.store import SqliteStore, open_sqlite

DEFAULT_PATH = ".goppi/runs.db"
MEMORY = ":memory:"


def open_store(
    location: str | os.PathLike[str] | None = None, *, create: bool = True, read_only: bool = False
) -> Store:
    """With `read_only`, a SQLite file in an older format is not migrated."""
    location = os.fspath(location or os.environ.get("GOPPI_STORE") or DEFAULT_PATH)
    if location == MEMORY:
        return SqliteStore(None)
    if is_postgres(location):
        with needs_extra("cluster", "A store on PostgreSQL"):
            from goppi.store.postgres.store import open_postgres
        return open_postgres(location, without_password(location), create=create)
    if "://" in location or re.search(r"(^|\s)(host|dbname|password) ?=", location):
        raise SetupError("A store is a file's path, ':memory:', or a URL that begins with postgresql://.")
    try:
        # Links are resolved so that every process finds the same folder of holders beside the file.
        path = Path(location).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise SetupError(f"The store {location!r} is not a usable path: {error}") from None
    return open_sqlite(path, create=create, read_only=read_only)


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def without_password(location: str | os.PathLike[str]) -> str:
    """The location in a form that is safe to show or store."""
    location = os.fspath(location)
    if not is_postgres(location):
        return location
    if not (url := re.fullmatch(r"(\w+://)(?:([^:@/]*)(?::[^@/]*)?@)?([^@?]*)(?:\?([^@]*))?", location)):
        # The end of the password is unclear, and libpq's errors would show a part of it as a host or a database.
        raise SetupError("The store's URL is ambiguous: in a name or a password, write @ as %40 and / as %2F.")
    scheme, user, place, query = url.groups("")
    options = "&".join(part for part in query.split("&") if not re.match(r"[^=]*(password|secret|_key)", unquote(part)))
    return f"{scheme}{user}{'@' if user else ''}{place}{'?' if options else ''}{options}"
