"""Commands that read the store."""

import io
import itertools
import sys
from typing import Annotated, Literal

import typer

from goppi.cli.options import AgentName, AsJson, RunId, StorePath, existing_store, time_ago
from goppi.cli.terminal import as_json, print_json, say, table, write
from goppi.core.errors import NotFound, SetupError
from goppi.core.values import decode
from goppi.text.display import harmless


def runs(
    agent: AgentName = None,
    status: Annotated[
        Literal["running", "waiting", "done", "stopped", "failed"] | None, typer.Option(help="Only such runs.")
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="WORDS", help="Only runs with all these words in their texts, children too.")
    ] = None,
    children: Annotated[
        bool, typer.Option("--all", help="Also subagents' runs, and those of maps and workflows.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, help="The most runs to list.")] = 20,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """List runs, newest first."""
    from goppi.cli import views

    try:
        listed = existing_store(store).runs(agent=agent, status=status, children=children or bool(search), text=search)
        found = list(itertools.islice(listed, min(limit, sys.maxsize)))
    except NotFound:
        if store:
            raise
        found = []
    if json:
        print_json(found)
    elif not found:
        say("No runs.")
    else:
        table(
            ["id", "started", "agent", "status", "turns", "cost", "prompt"],
            ([run.id, views.local_time(run.started_at), *views.run_cells(run, run.turns)] for run in found),
        )


def show(
    run_id: RunId,
    full: Annotated[bool, typer.Option("--full", help="Whole texts, arguments and results, and every child.")] = False,
    request: Annotated[
        int | None, typer.Option(metavar="TURN", help="Print the request of this turn, as JSON.")
    ] = None,
    html: Annotated[bool, typer.Option("--html", help="Write one page that needs nothing else, to ID.html.")] = False,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="PATH", help="Write that page here.")] = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Show a run's texts, calls, children, tokens and cost."""
    from goppi.cli import showing, viewing
    from goppi.reports.trace import trace_of

    if (html or output) and (json or request is not None):
        raise SetupError("--html goes with neither --json nor --request.")
    opened = existing_store(store)
    run_id = opened.resolve(run_id)
    if html or output:
        viewing.write_html(opened, run_id, output)
        return
    trace = trace_of(opened, opened.load(run_id))
    if request is not None:
        from goppi.reports.trace_requests import request_of

        print_json(decode(request_of(opened, trace, request).body))
    elif json:
        print_json(trace.run.to_dict())
    else:
        showing.show_run(opened, trace, store, full=full)


def audit(
    run_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="One run; all by default.")] = None,
    agent: AgentName = None,
    since: Annotated[str | None, typer.Option(metavar="AGE", help="Only runs active in the last 12h, 30d...")] = None,
    csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV, in UTF-8, that a spreadsheet will not evaluate.")
    ] = False,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """List every call that was not a read.

    Each comes with its decision and its outcome.
    """
    from goppi.reports.audit import audit_rows, csv_lines
    from goppi.store.trees import runs_in

    if csv and json:
        raise SetupError("Give --csv or --json, not both.")
    opened, start = existing_store(store), time_ago(since) if since else 0
    if run_id:
        found = runs_in(opened, opened.resolve(run_id))
    else:
        ids = [run.id for run in opened.runs(agent=agent, children=True) if run.updated_at >= start]
        found = (next(runs_in(opened, each)) for each in reversed(ids))
    rows = (row for run in found for row in audit_rows(run))
    if json:
        print_json(list(rows))
    elif csv:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        write("\ufeff")  # Without the BOM, Excel reads Hangul as mojibake.
        for line in csv_lines(rows, escape=harmless):
            write(line)
    else:
        table(
            ["time", "run", "agent", "tool", "effect", "decision", "by", "outcome", "input"],
            (
                [r.at, r.run_id, r.agent, r.tool, r.effect, r.decision, r.decided_by, r.outcome, as_json(r.input)]
                for r in rows
            ),
        )
