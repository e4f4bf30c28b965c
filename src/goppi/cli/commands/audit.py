"""`goppi audit` lists the calls that could change something."""

import io
import sys
from typing import Annotated

import typer

from goppi.cli.options import AgentName, AsJson, RunIdOrAll, StoreLocation, existing_store, time_ago
from goppi.cli.terminal import as_json, print_json, print_table, write
from goppi.core.errors import SetupError
from goppi.text.display import harmless
lazy from goppi.reports.audit import audit_rows, csv_lines
lazy from goppi.store.trees import load_run, runs_in


def audit(
    run_id: RunIdOrAll = None,
    agent: AgentName = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Use only the runs that were active in this period, such as 12h or 30d."),
    ] = None,
    csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV in UTF-8. A spreadsheet will not treat any cell as a formula.")
    ] = False,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """List every call that was not a read.

    Each row shows the call's decision and its outcome.
    """
    if csv and json:
        raise SetupError("Give --csv or --json, not both.")
    opened = existing_store(store)
    start = time_ago(since) if since else 0
    if run_id:
        runs = runs_in(opened, opened.resolve(run_id))
    else:
        ids = [run.id for run in opened.runs(agent=agent, children=True) if run.updated_at >= start]
        runs = (load_run(opened, each) for each in reversed(ids))
    rows = (row for run in runs for row in audit_rows(run))
    if json:
        print_json(list(rows))
    elif csv:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        write("\ufeff")  # Without this byte-order mark, Excel shows Hangul as garbage.
        for line in csv_lines(rows, escape=harmless):
            write(line)
    else:
        print_table(
            ["time", "run", "agent", "tool", "effect", "decision", "by", "outcome", "input"],
            (
                [r.at, r.run_id, r.agent, r.tool, r.effect, r.decision, r.decided_by, r.outcome, as_json(r.input)]
                for r in rows
            ),
        )
