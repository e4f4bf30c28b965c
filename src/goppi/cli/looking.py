"""Commands that read the store."""

import io
import itertools
import sys
from typing import Annotated, Literal

import typer

from goppi.cli import views
from goppi.cli.options import AgentName, AsJson, RunId, StorePath, existing_store, time_ago
from goppi.cli.terminal import as_json, dollars, harmless, print_json, say, table
from goppi.core.errors import NotFound, SetupError


def runs(
    agent: AgentName = None,
    status: Literal["running", "waiting", "done", "stopped", "failed"] | None = None,
    limit: Annotated[int, typer.Option(min=1, help="The most runs to list.")] = 20,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """List runs, newest first."""
    try:
        found = list(itertools.islice(existing_store(store).runs(agent=agent, status=status), limit))
    except NotFound:
        if store:
            raise
        found = []
    if json:
        print_json(found)
    elif not found:
        say("No runs.")
    else:
        states = [f"{run.status} ({run.reason})" if run.reason else run.status for run in found]
        table(
            ["id", "started", "agent", "status", "turns", "cost", "prompt"],
            (
                [run.id, views.local_time(run.started_at), run.agent, state, run.turns, dollars(run.cost), run.prompt]
                for run, state in zip(found, states, strict=True)
            ),
        )


def show(
    run_id: RunId,
    full: Annotated[bool, typer.Option("--full", help="Whole texts, arguments and results.")] = False,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Show a run: what was said and called, and each turn's tokens and cost."""
    opened = existing_store(store)
    run = opened.load(opened.resolve(run_id)).snapshot()
    if json:
        print_json(run.to_dict())
        return
    say(views.status_line(run))
    origin = f", {'forked from' if run.base.fork else 'after'} {run.base.run_id}" if run.base else ""
    say(f"agent {run.agent}, model {run.model}, started {views.local_time(run.started_at)}{origin}\n")
    views.transcript(run, full=full)
    say()
    views.turn_table(run)
    views.next_steps(run, store, sys.stdout)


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
    """List every call that was not a read, with its decision and outcome."""
    from goppi.reports.audit import audit_rows, write_csv

    if csv and json:
        raise SetupError("Give --csv or --json, not both.")
    opened, start = existing_store(store), time_ago(since) if since else 0
    ids = (
        [opened.resolve(run_id)] if run_id else [run.id for run in opened.runs(agent=agent) if run.updated_at >= start]
    )
    rows = (row for each in reversed(ids) for row in audit_rows(opened.load(each).snapshot()))
    if json:
        print_json(list(rows))
    elif csv:
        if isinstance(sys.stdout, io.TextIOWrapper):  # Without the BOM, Excel reads Hangul as mojibake.
            sys.stdout.reconfigure(encoding="utf-8-sig", newline="")
        write_csv(rows, sys.stdout, escape=harmless if sys.stdout.isatty() else str)
    else:
        table(
            ["time", "run", "tool", "effect", "decision", "by", "outcome", "input"],
            ([r.at, r.run_id, r.tool, r.effect, r.decision, r.decided_by, r.outcome, as_json(r.input)] for r in rows),
        )
