"""One run in full, as `goppi show` prints it."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from goppi.cli import views
from goppi.cli.origins import Hints
from goppi.cli.terminal import as_json, one_line, say, table
from goppi.core.run import Turn
from goppi.reports.trace import Incident, Trace
from goppi.reports.trace_findings import findings
from goppi.reports.trace_tree import Lineage, branches
from goppi.store.base import Store
from goppi.text.display import dollars

_MOST_CHILDREN = 20
_Shown: TypeAlias = Callable[[str], str]


def show_run(store: Store, trace: Trace, location: str | None, *, full: bool) -> None:
    def shown(text: str) -> str:
        return text.replace("\n", "\n      ") if full else one_line(text, 160)

    run, incidents = trace.run, trace.incidents_by_turn()
    _heading(trace)
    say()
    if run.kind == "agent":
        say(f"prompt: {shown(run.prompt)}")
    for step in trace.state.steps.values():
        say(f"step {one_line(step.name)} ({step.seconds:.1f}s): {shown(as_json(step.value))}")
    _incidents(incidents.get(0, []), shown)
    for turn in run.turns:
        _turn(turn, shown)
        _incidents(incidents.get(turn.number, []), shown)
    if run.children:
        _children(store, trace, None if full else _MOST_CHILDREN)
    say()
    views.turn_table(run)
    for finding in findings(trace):
        if finding.kind == "blow-up":
            say(f"Blow-up in turn {finding.turn}: {one_line(finding.text)}.")
    if Lineage(store).takes_decisions(trace.state):
        views.pending_calls(run, Hints(location), sys.stdout, most=None if full else views.MOST_PENDING)
    if run.status != "done" and (how := views.continuation(store, trace.stored, location)):
        say(how)


def _heading(trace: Trace) -> None:
    run = trace.run
    facts = [f"agent {run.agent}, model {run.model}" if run.kind == "agent" else f"a {run.kind}"]
    facts.append(f"started {views.local_time(run.started_at)}")
    if run.base:
        facts.append(f"{'forked from' if run.base.fork else 'after'} {run.base.run_id}")
    if run.parent:
        facts.append(f"below {run.parent}")
    say(views.status_line(run))
    say(one_line(", ".join(facts), 1000))
    if notice := views.script_notice(trace.stored):
        say(notice)


def _turn(turn: Turn, shown: _Shown) -> None:
    say(f"turn {turn.number}" + (f" ({one_line(turn.request_id)})" if turn.request_id else ""))
    if turn.cache_miss:
        say(f"  cache miss: {shown(turn.cache_miss)}")
    if turn.text.strip():
        say(f"  {shown(turn.text)}")
    for call in turn.calls:
        say(f"  > {one_line(call.name)} {shown(as_json(call.input))}")
        for decision in call.decisions:
            why = f": {shown(decision.reason)}" if decision.reason else ""
            say(f"    {decision.verdict} by {one_line(decision.by)}{why}")
        if call.child:
            say(f"    handed to {call.child}")
        if call.outcome:
            say(f"    {call.outcome}{', an excerpt' if call.stored else ''}: {shown(call.text)}")


def _incidents(incidents: list[Incident], shown: _Shown) -> None:
    for incident in incidents:
        cost = f" ({dollars(incident.cost)})" if incident.cost else ""
        text = f": {shown(incident.text)}" if incident.text else ""
        say(f"{incident.kind} at {views.local_time(incident.at)}{cost}{text}")
        if incident.body:
            say(f"  {shown(incident.body)}")


def _children(store: Store, trace: Trace, most: int | None) -> None:
    statuses = trace.statuses()
    counts = ", ".join(f"{count:,} {status}" for status, count in Counter(statuses.values()).most_common())
    listed = list(statuses)
    if most and len(listed) > most:
        listed = sorted(listed, key=lambda child: statuses[child] == "done")[:most]
        counts += f" (these are {most}, the unfinished first; --full lists all)"
    say(f"\nchildren: {counts}")
    table(
        ["id", "agent", "status", "turns", "cost", "prompt"],
        (
            ["> " * depth + run.id + (f" (+{more:,} below)" if more else ""), *views.run_cells(run, len(run.turns))]
            for depth, run, more in branches(store, listed)
        ),
    )
