"""`goppi runs` lists the runs of a store, and `goppi prune` deletes them."""

import itertools
import sys
from typing import Annotated, Literal

import typer

from goppi.cli.options import AgentName, AsJson, StoreLocation, existing_store, time_ago
from goppi.cli.terminal import print_json, print_table, say
from goppi.core.errors import NotFound, SetupError
from goppi.text.display import counted
lazy from goppi.cli.format import RUN_COLUMNS, local_time, run_cells


def runs(
    agent: AgentName = None,
    status: Annotated[
        Literal["running", "waiting", "done", "stopped", "failed"] | None,
        typer.Option(help="List only the runs with this status."),
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(metavar="WORDS", help="List only the runs that contain all these words. Children are included."),
    ] = None,
    children: Annotated[
        bool, typer.Option("--all", help="Also list the runs of subagents, and those inside maps and workflows.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, help="List at most this many runs.")] = 20,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """List runs, newest first."""
    try:
        listed = existing_store(store).runs(agent=agent, status=status, children=children or bool(search), text=search)
        found = list(itertools.islice(listed, min(limit, sys.maxsize)))
    except NotFound:
        if store:
            raise
        found = []  # The default store does not exist until the first run.
    if json:
        print_json(found)
    elif not found:
        say("No runs.")
    else:
        rows = ([run.id, local_time(run.started_at), *run_cells(run, run.turns)] for run in found)
        print_table(["id", "started", *RUN_COLUMNS], rows)


def prune(
    run_ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="The runs to delete. Give each id in full.")
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Delete the runs that have been inactive for this long, such as 12h or 30d."),
    ] = None,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """Delete runs permanently.

    --older-than keeps the runs that are running or waiting, and those that a remaining run builds on.
    """
    if not run_ids and not older_than:
        raise SetupError("Say which runs to delete. Give their ids, or an age such as --older-than 30d.")
    deleted = existing_store(store).prune(run_ids=run_ids or (), before=time_ago(older_than) if older_than else None)
    if json:
        print_json({"deleted": deleted})
    else:
        say(f"Deleted {counted(len(deleted), 'run')}.")
