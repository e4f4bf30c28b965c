"""`goppi copy` copies a SQLite store to PostgreSQL."""

import sys
from typing import Annotated, get_args

import typer

from goppi.cli.options import AsJson
from goppi.cli.terminal import print_json, say, write
from goppi.core.errors import NotFound, SetupError, needs_extra
from goppi.text.display import counted
lazy from goppi.store.locations import is_postgres, open_store
lazy from goppi.store.sqlite.store import SqliteStore


def copy(
    source: Annotated[str, typer.Argument(help="The SQLite file to copy from, such as .goppi/runs.db.")],
    destination: Annotated[str, typer.Argument(help="The postgresql:// URL to copy to.")],
    json: AsJson = False,
) -> None:
    """Copy every run to PostgreSQL, and verify the copy.

    You can safely run this again, because it adds only what is missing.
    """
    if not source or is_postgres(source) or not is_postgres(destination):
        raise SetupError("Give a SQLite file and then a URL: goppi copy .goppi/runs.db postgresql://user@host/database")
    with needs_extra("cluster", "goppi copy"):
        from goppi.store.postgres.copy import RunCopy, copy_store
        from goppi.store.postgres.store import PostgresStore

    try:
        old = open_store(source, create=False, read_only=True)
    except NotFound:
        raise NotFound(f"There is no store at {source} to copy.") from None
    new = open_store(destination)
    assert isinstance(old, SqliteStore) and isinstance(new, PostgresStore)
    counts = copy_store(old, new, _print_progress)
    results = {result: counts[result] for result in get_args(RunCopy)}
    if json:
        print_json(results)
    else:
        details = ", ".join(f"{number:,} {result}" for result, number in results.items() if number)
        say(f"Checked {counted(counts.total(), 'run')} against {new.location}: {details or 'nothing to copy'}.")


def _print_progress(runs: int) -> None:
    if sys.stderr.isatty():
        write(f"{counted(runs, 'run')}\r", sys.stderr)
