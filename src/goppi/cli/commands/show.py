"""`goppi show` prints one run, or writes it to a web page."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from goppi.cli.options import AsJson, RunId, StoreLocation, existing_store
from goppi.cli.terminal import as_json, one_line, print_json, print_table, say
from goppi.core.errors import SetupError
from goppi.core.values import decode
from goppi.text.display import dollars
lazy from goppi.cli.format import (
    RUN_COLUMNS,
    Hints,
    how_to_continue,
    local_time,
    print_pending_calls,
    print_turns,
    run_cells,
    script_notice,
    status_line,
)
lazy from goppi.core.run import Turn
lazy from goppi.reports.trace import Incident, Trace, findings, request_of, trace_of
lazy from goppi.reports.tree import Lineage, branches
lazy from goppi.store.base import Store
lazy from goppi.text import files
lazy from goppi.viewer.run_pages import as_file

_MAX_CHILDREN = 20


def show(
    run_id: RunId,
    full: Annotated[
        bool, typer.Option("--full", help="Do not shorten texts, arguments, results or the list of children.")
    ] = False,
    request: Annotated[
        int | None, typer.Option(metavar="TURN", help="Print the request of this turn, as JSON.")
    ] = None,
    html: Annotated[bool, typer.Option("--html", help="Write the run to ID.html, as a self-contained page.")] = False,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="PATH", help="Write that page to this file.")
    ] = None,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """Show a run's texts, calls, children, tokens and cost."""
    if (html or output) and (json or request is not None):
        raise SetupError("--html cannot be used with --json or --request.")
    opened = existing_store(store)
    run_id = opened.resolve(run_id)
    if html or output:
        write_html(opened, run_id, output)
        return
    trace = trace_of(opened, opened.load(run_id))
    if request is not None:
        print_json(decode(request_of(opened, trace, request).body))
    elif json:
        print_json(trace.run.to_dict())
    else:
        _print_run(opened, trace, store, full)


def write_html(store: Store, run_id: str, path: str | None) -> None:
    page = as_file(store, run_id, script_notice(store.load(run_id)))
    target = Path(path or re.sub(r"^\.|[^\w.-]", "_", run_id)[:60] + ".html")
    if not target.parent.exists():
        raise SetupError(f"Cannot write {target}: there is no folder {target.parent}.")
    files.check_writable(target)
    files.write(target, page, private=True)
    say(f"Wrote {target}")


def _print_run(store: Store, trace: Trace, location: str | None, full: bool) -> None:
    run = trace.run
    incidents = trace.incidents_by_turn()
    _print_heading(trace)
    say()
    if run.kind == "agent":
        say(f"prompt: {_shown(run.prompt, full)}")
    for step in trace.state.steps.values():
        say(f"step {one_line(step.name)} ({step.seconds:.1f}s): {_shown(as_json(step.value), full)}")
    _print_incidents(incidents.get(0, []), full)
    for turn in run.turns:
        _print_turn(turn, full)
        _print_incidents(incidents.get(turn.number, []), full)
    if run.children:
        _print_children(store, trace, full)
    say()
    print_turns(run)
    for finding in findings(trace):
        if finding.kind == "blow-up":
            say(f"Blow-up in turn {finding.turn}: {one_line(finding.text)}.")
    if Lineage(store).takes_decisions(trace.state):
        print_pending_calls(run, Hints(location), sys.stdout, full=full)
    if run.status != "done" and (hint := how_to_continue(store, trace.stored, location)):
        say(hint)


def _print_heading(trace: Trace) -> None:
    run = trace.run
    facts = [f"agent {run.agent}, model {run.model}" if run.kind == "agent" else f"a {run.kind}"]
    facts.append(f"started {local_time(run.started_at)}")
    if run.base:
        facts.append(f"{'forked from' if run.base.fork else 'after'} {run.base.run_id}")
    if run.parent:
        facts.append(f"below {run.parent}")
    say(status_line(run))
    say(one_line(", ".join(facts), 1000))
    if notice := script_notice(trace.stored):
        say(notice)


def _print_turn(turn: Turn, full: bool) -> None:
    say(f"turn {turn.number}" + (f" ({one_line(turn.request_id)})" if turn.request_id else ""))
    if turn.cache_miss:
        say(f"  cache miss: {_shown(turn.cache_miss, full)}")
    if turn.text.strip():
        say(f"  {_shown(turn.text, full)}")
    for call in turn.calls:
        say(f"  > {one_line(call.name)} {_shown(as_json(call.input), full)}")
        for decision in call.decisions:
            reason = f": {_shown(decision.reason, full)}" if decision.reason else ""
            say(f"    {decision.verdict} by {one_line(decision.by)}{reason}")
        if call.child:
            say(f"    handed to {call.child}")
        if call.outcome:
            say(f"    {call.outcome}{', an excerpt' if call.stored else ''}: {_shown(call.text, full)}")


def _print_incidents(incidents: list[Incident], full: bool) -> None:
    for incident in incidents:
        cost = f" ({dollars(incident.cost)})" if incident.cost else ""
        text = f": {_shown(incident.text, full)}" if incident.text else ""
        say(f"{incident.kind} at {local_time(incident.at)}{cost}{text}")
        if incident.body:
            say(f"  {_shown(incident.body, full)}")


def _print_children(store: Store, trace: Trace, full: bool) -> None:
    statuses = trace.statuses()
    counts = ", ".join(f"{count:,} {status}" for status, count in Counter(statuses.values()).most_common())
    listed = list(statuses)
    if not full and len(listed) > _MAX_CHILDREN:
        listed = sorted(listed, key=lambda child: statuses[child] == "done")[:_MAX_CHILDREN]
        counts += f" ({_MAX_CHILDREN} are listed, unfinished runs first; --full lists all)"
    say(f"\nchildren: {counts}")
    rows = []
    for depth, run, unlisted in branches(store, listed):
        more = f" (+{unlisted:,} below)" if unlisted else ""
        rows.append(["> " * depth + run.id + more, *run_cells(run, len(run.turns))])
    print_table(["id", *RUN_COLUMNS], rows)


def _shown(text: str, full: bool) -> str:
    return text.replace("\n", "\n      ") if full else one_line(text, 160)
