"""Runs, as text."""

import time
from collections.abc import Sequence
from typing import Any, TextIO

from goppi.cli.origins import Hints, origin_of
from goppi.cli.terminal import as_json, exact, one_line, say, table
from goppi.core.entries import Compacted, Renewed, RequestFailed, Usage
from goppi.core.run import Call, Run, advice, can_be_resumed
from goppi.store.base import RunRow, Store, Stored
from goppi.text.display import counted, dollars

MOST_PENDING = 20


def local_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def run_cells(run: RunRow | Run[Any], turns: int) -> list[object]:
    """Agent, status, turns, cost and prompt."""
    status, is_agent = f"{run.status} ({run.reason})" if run.reason else run.status, run.kind == "agent"
    return [
        run.agent,
        status,
        turns if is_agent else "",
        dollars(run.cost),
        run.prompt if is_agent else f"({run.kind})",
    ]


def turn_table(run: Run[Any], file: TextIO | None = None) -> None:
    """The rows add up to the last."""

    def row(name: object, stop: str, usage: Usage, cost: str, seconds: float | None, calls: str = "") -> list[object]:
        tokens = [usage.input, usage.cache_read, usage.cache_write, usage.output]
        return [name, stop, *tokens, cost, "" if seconds is None else f"{seconds:.1f}s", calls]

    rows = [
        row(t.number, t.stop_reason, t.usage, dollars(t.cost), t.latency, ", ".join(call.name for call in t.calls))
        for t in run.turns
    ]
    usage, cost = run.usage - sum((t.usage for t in run.turns), Usage()), run.cost - sum(t.cost for t in run.turns)
    others: dict[str, Sequence[RequestFailed | Compacted | Renewed]] = {
        "broken attempts": run.broken_attempts,
        "compactions": run.compactions,
        "cache renewals": run.renewals,
    }
    for name, requests in others.items():
        if its_cost := sum(request.cost for request in requests):
            its_usage = sum((request.usage for request in requests), Usage())
            rows.append(row("", name, its_usage, dollars(its_cost), None))
            usage, cost = usage - its_usage, cost - its_cost
    if run.children:
        rows.append(row("", "children", usage, dollars(max(0, cost)), None))
    seconds = sum(turn.latency for turn in run.turns) if run.turns else None
    rows.append(row("all", "", run.usage, dollars(run.cost, estimate=run.cost_is_estimate), seconds))
    table(["turn", "stop", "input", "cache read", "cache write", "output", "cost", "latency", "calls"], rows, file)


def status_line(run: Run[Any]) -> str:
    size = counted(len(run.turns), "turn") if run.kind == "agent" else counted(len(run.children), "run")
    detail = f": {one_line(run.detail, 1000)}" if run.detail else ""
    return f"{run.id} {run.status}, {size}, {dollars(run.cost, estimate=run.cost_is_estimate)}{detail}"


def pending_call(call: Call, file: TextIO) -> None:
    """Whole and exact: this is what a person decides on."""
    question = "needs approval" if call.needs == "approval" else "began, and its outcome is unknown"
    below = f" of {exact(call.run_id)}" if call.run_id else ""
    say(f"\n{exact(call.name)} ({exact(call.id)}){below} {question}:", file)
    if call.repeat:
        say("  REPEAT: this same call may already have taken effect.", file)
    for name, value in call.input.items():
        say(f"  {exact(name)}: {exact(as_json(value))}", file)


def pending_calls(run: Run[Any], hints: Hints, file: TextIO, most: int | None = MOST_PENDING) -> None:
    for call in run.pending[:most]:
        pending_call(call, file)
        choices = [["approve"], ["deny", "--reason", "TEXT"]]
        if call.needs == "settlement":
            choices = [["settle", "--result", "TEXT"], ["settle", "--result", "TEXT", "--error"]]
        for verb, *options in choices:  # With the id of the run that made it, since another's call may have its id.
            say(f"  $ {exact(hints.command(verb, call.run_id or run.id, call.id, *options))}", file)
    if most and (more := len(run.pending) - most) > 0:
        say(f"\n{counted(more, 'more call')} to decide: {hints.command('show', run.id, '--full')}", file)


def next_steps(run: Run[Any], hints: Hints, file: TextIO) -> None:
    pending_calls(run, hints, file)
    if not can_be_resumed(run):
        say(advice(run), file)
    elif run.status not in ("done", "running"):
        say(f"Continue with: {hints.resume(run.id, run.reason)}", file)


def script_notice(stored: Stored) -> str:
    is_scripted = (origin := origin_of(stored)) and origin.is_scripted
    return "The model was the demo's script; its tokens and costs are simulated." if is_scripted else ""


def continuation(store: Store, stored: Stored, location: str | None) -> str:
    """How any run goes on: a subagent's through the agent above it, and a map or workflow through its own code."""
    from goppi.reports.trace_tree import Lineage

    lineage = Lineage(store)
    state = lineage.continued_by(stored.state())
    started = state.started
    if started.run_id != stored.started.run_id:
        stored = store.load(started.run_id)
    if state.status == "done" or stored.is_claimed or lineage.is_in_eval(state):
        return ""
    if started.kind != "agent":
        return f"Continue by running the {started.kind} again with the id {started.run_id}."
    if not can_be_resumed(run := state.snapshot()):
        return advice(run)
    hints = Hints.of(stored, location)
    return f"Continue with: {hints.resume(started.run_id, state.ended.reason if state.ended else None)}"
