"""Commands that read the store."""

import io
import itertools
import sys
from typing import Annotated, Literal

import typer

from goppi.cli.options import AgentName, AsJson, RunId, StorePath, existing_store, time_ago
from goppi.cli.terminal import as_json, dollars, harmless, print_json, say, table, write
from goppi.core.errors import NotFound, SetupError


def runs(
    agent: AgentName = None,
    status: Annotated[
        Literal["running", "waiting", "done", "stopped", "failed"] | None, typer.Option(help="Only such runs.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most runs to list.")] = 20,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """List runs, newest first."""
    from goppi.cli import views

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
    """Show a run's texts, calls, tokens and cost."""
    from goppi.cli import views
    from goppi.cli.origins import Hints, origin_of
    from goppi.store.trees import load_run

    opened = existing_store(store)
    stored = opened.load(opened.resolve(run_id))
    run = load_run(opened, opened.resolve(run_id))
    if json:
        print_json(run.to_dict())
        return
    say(views.status_line(run))
    base = f", {'forked from' if run.base.fork else 'after'} {run.base.run_id}" if run.base else ""
    say(f"agent {run.agent}, model {run.model}, started {views.local_time(run.started_at)}{base}")
    if (origin := origin_of(stored)) and origin.is_scripted:
        say("The model was the demo's script; its tokens and costs are simulated.")
    say()
    views.transcript(run, full=full)
    say()
    views.turn_table(run)
    views.next_steps(run, Hints.of(stored, store), sys.stdout)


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
            ["time", "run", "tool", "effect", "decision", "by", "outcome", "input"],
            ([r.at, r.run_id, r.tool, r.effect, r.decision, r.decided_by, r.outcome, as_json(r.input)] for r in rows),
        )
