"""Runs, as text."""

import time
from typing import Any, TextIO

from goppi.cli.origins import Hints
from goppi.cli.terminal import as_json, counted, dollars, exact, one_line, say, table
from goppi.core.run import Call, Run


def local_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def turn_table(run: Run[Any], file: TextIO | None = None) -> None:
    rows: list[list[object]] = []
    for turn in run.turns:
        tokens = [turn.usage.input, turn.usage.cache_read, turn.usage.cache_write, turn.usage.output]
        calls = ", ".join(call.name for call in turn.calls)
        rows.append([turn.number, turn.stop_reason, *tokens, dollars(turn.cost), f"{turn.latency:.1f}s", calls])
    totals = [run.usage.input, run.usage.cache_read, run.usage.cache_write, run.usage.output]
    seconds = f"{sum(turn.latency for turn in run.turns):.1f}s"
    rows.append(["all", "", *totals, dollars(run.cost, estimate=run.cost_is_estimate), seconds, ""])
    table(["turn", "stop", "input", "cache read", "cache write", "output", "cost", "latency", "calls"], rows, file)


def status_line(run: Run[Any]) -> str:
    cost = dollars(run.cost, estimate=run.cost_is_estimate)
    return f"{run.id} {run.status}, {counted(len(run.turns), 'turn')}, {cost}" + (
        f": {one_line(run.detail, 1000)}" if run.detail else ""
    )


def transcript(run: Run[Any], *, full: bool) -> None:
    def shown(text: str) -> str:
        return text.replace("\n", "\n      ") if full else one_line(text, 160)

    say(f"prompt: {shown(run.prompt)}")
    for turn in run.turns:
        say(f"turn {turn.number}" + (f" ({turn.request_id})" if turn.request_id else ""))
        if turn.text.strip():
            say(f"  {shown(turn.text)}")
        for call in turn.calls:
            say(f"  > {one_line(call.name)} {shown(as_json(call.input))}")
            for decision in call.decisions:
                why = f": {shown(decision.reason)}" if decision.reason else ""
                say(f"    {decision.verdict} by {one_line(decision.by)}{why}")
            if call.outcome:
                say(f"    {call.outcome}: {shown(call.text)}")
    for attempt in run.broken_attempts:
        say(f"broken attempt at {local_time(attempt.at)}: {shown(attempt.error)}")


def pending_call(call: Call, file: TextIO) -> None:
    """Whole and exact: this is what a person decides on."""
    question = "needs approval" if call.needs == "approval" else "began, and its outcome is unknown"
    say(f"\n{exact(call.name)} ({exact(call.id)}) {question}:", file)
    if call.repeat:
        say("  REPEAT: this same call may already have taken effect.", file)
    for name, value in call.input.items():
        say(f"  {exact(name)}: {exact(as_json(value))}", file)


def next_steps(run: Run[Any], hints: Hints, file: TextIO) -> None:
    for call in run.pending:
        pending_call(call, file)
        choices = [["approve"], ["deny", "--reason", "TEXT"]]
        if call.needs == "settlement":
            choices = [["settle", "--result", "TEXT"], ["settle", "--result", "TEXT", "--error"]]
        for verb, *options in choices:
            say(f"  $ {exact(hints.command(verb, run.id, call.id, *options))}", file)
    if run.status not in ("done", "running"):
        say(f"Continue with: {hints.resume(run.id, run.reason)}", file)
