"""From what a user writes for `store` to an open store."""

import os
from pathlib import Path

from goppi.core.errors import SetupError
from goppi.store.base import Store
from goppi.store.sqlite import SqliteStore, open_sqlite

DEFAULT_PATH = ".goppi/runs.db"
MEMORY = ":memory:"


def open_store(location: str | os.PathLike[str] | None = None, *, create: bool = True) -> Store:
    location = os.fspath(location or os.environ.get("GOPPI_STORE") or DEFAULT_PATH)
    if location == MEMORY:
        return SqliteStore(None)
    if "://" in location:
        raise SetupError(f"A store is a file's path or ':memory:', not a {location.partition(':')[0]} URL.")
    try:
        # Links are resolved so that every process finds the same holders beside the file.
        path = Path(location).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise SetupError(f"The store {location!r} is not a usable path: {error}") from None
    return open_sqlite(path, create=create)
