"""Runs and their progress, as text."""

import shlex
import sys
import time
from typing import Any, TextIO

from goppi.cli.options import store_option
from goppi.cli.terminal import as_json, dollars, exact, harmless, one_line, say, table, warn, write
from goppi.core.events import Event
from goppi.core.run import Call, Run, resume_command
from goppi.core.values import describe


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
    return f"{run.id} {run.status}, {len(run.turns)} turns, {cost}" + (f": {run.detail}" if run.detail else "")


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
        say(f"broken attempt at {local_time(attempt.at)}: {attempt.error}")


def pending_call(call: Call, file: TextIO) -> None:
    """Whole and exact: this is what a person decides on."""
    question = "needs approval" if call.needs == "approval" else "began, and its outcome is unknown"
    say(f"\n{exact(call.name)} ({exact(call.id)}) {question}:", file)
    if call.repeat:
        say("  REPEAT: this same call may already have taken effect.", file)
    for name, value in call.input.items():
        say(f"  {exact(name)}: {exact(as_json(value))}", file)


def next_steps(run: Run[Any], store: object, file: TextIO) -> None:
    where = store_option(store)
    for call in run.pending:
        pending_call(call, file)
        ids = exact(shlex.join([run.id, call.id]))
        if call.needs == "approval":
            say(f"  goppi approve {ids}{where}\n  goppi deny {ids} --reason TEXT{where}", file)
        else:
            say(f"  goppi settle {ids} --result TEXT [--error]{where}", file)
    if run.status not in ("done", "running"):
        say(f"Continue with: {resume_command(run.id, run.reason)}{where}", file)


class Progress:
    """Live progress on standard error, which leaves standard output to the answer."""

    def __init__(self, *, shows_text: bool = True) -> None:
        self.run_id: str | None = None
        self._shows_text = shows_text
        self._mid_line = False

    def __call__(self, event: Event) -> None:
        if event.type == "start":
            self.run_id = event.run_id
        elif event.type == "text" and self._shows_text and event.text:
            write(harmless(event.text), sys.stderr)
            self._mid_line = not event.text.endswith("\n")
        elif event.type == "tool_call":
            self._line(f"  > {event.name} {one_line(as_json(event.input), 120)}")
        elif event.type == "tool_result":
            self._line(f"  < {one_line(event.name)} {event.outcome}: {one_line(describe(event.result), 120)}")
        elif event.type == "retry":
            self._line(f"  ! asking again{f' in {event.delay:.1f}s' if event.delay else ''}: {event.reason}")
        elif event.type in ("turn", "end"):
            self._line(None)

    def _line(self, text: str | None) -> None:
        if self._mid_line:
            warn("")
        self._mid_line = False
        if text:
            warn(text)
