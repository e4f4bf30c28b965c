"""The text about a run that several commands print: its status, its turns, its pending calls and what to type next."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from goppi.cli.origin import origin_of
from goppi.cli.terminal import as_json, exact, one_line, print_table, say
from goppi.core.entries import Compacted, Renewed, RequestFailed, Usage
from goppi.core.run import Call, Run, advice, can_be_resumed, resume_command
from goppi.store.base import RunRow, Store, Stored
from goppi.store.locations import without_password
from goppi.text.display import counted, dollars
lazy from goppi.reports.tree import Lineage

RUN_COLUMNS = ["agent", "status", "turns", "cost", "prompt"]
_MAX_PENDING = 20


def local_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def status_line(run: Run[Any]) -> str:
    size = counted(len(run.turns), "turn") if run.kind == "agent" else counted(len(run.children), "run")
    detail = f": {one_line(run.detail, 1000)}" if run.detail else ""
    return f"{run.id} {run.status}, {size}, {dollars(run.cost, estimate=run.cost_is_estimate)}{detail}"


def script_notice(stored: Stored) -> str:
    origin = origin_of(stored)
    if origin and origin.is_scripted:
        return "The model was the demo's script; its tokens and costs are simulated."
    return ""


def run_cells(run: RunRow | Run[Any], turns: int) -> list[object]:
    """The cells under `RUN_COLUMNS`."""
    status = f"{run.status} ({run.reason})" if run.reason else run.status
    if run.kind == "agent":
        return [run.agent, status, turns, dollars(run.cost), run.prompt]
    return [run.agent, status, "", dollars(run.cost), f"({run.kind})"]


def print_turns(run: Run[Any], file: TextIO | None = None) -> None:
    """A table of tokens and costs. The last row is the sum of the others."""

    def row(name: object, stop: str, usage: Usage, cost: str, seconds: float | None, calls: str = "") -> list[object]:
        tokens = [usage.input, usage.cache_read, usage.cache_write, usage.output]
        return [name, stop, *tokens, cost, "" if seconds is None else f"{seconds:.1f}s", calls]

    rows = []
    for turn in run.turns:
        calls = ", ".join(call.name for call in turn.calls)
        rows.append(row(turn.number, turn.stop_reason, turn.usage, dollars(turn.cost), turn.latency, calls))
    remaining_usage = run.usage - sum((turn.usage for turn in run.turns), Usage())
    remaining_cost = run.cost - sum(turn.cost for turn in run.turns)
    other_requests: dict[str, Sequence[RequestFailed | Compacted | Renewed]] = {
        "broken attempts": run.broken_attempts,
        "compactions": run.compactions,
        "cache renewals": run.renewals,
    }
    for name, requests in other_requests.items():
        if cost := sum(request.cost for request in requests):
            usage = sum((request.usage for request in requests), Usage())
            rows.append(row("", name, usage, dollars(cost), None))
            remaining_usage -= usage
            remaining_cost -= cost
    if run.children:
        rows.append(row("", "children", remaining_usage, dollars(max(0, remaining_cost)), None))
    seconds = sum(turn.latency for turn in run.turns) if run.turns else None
    rows.append(row("all", "", run.usage, dollars(run.cost, estimate=run.cost_is_estimate), seconds))
    header = ["turn", "stop", "input", "cache read", "cache write", "output", "cost", "latency", "calls"]
    print_table(header, rows, file)


# What to type next.


@dataclass(frozen=True)
class Hints:
    """Builds commands that work when the user pastes them."""

    store: str | os.PathLike[str] | None = None
    agent: str | None = None  # The FILE.py:NAME to put after `resume`, for a run that has no origin.

    def command(self, *words: str) -> str:
        return shlex.join([*_program(), *words]) + self._store_option()

    def resume(self, run_id: str, reason: str | None = None) -> str:
        agent = f" {shlex.quote(self.agent)}" if self.agent else ""
        command = shlex.join(_program()) + resume_command(run_id, reason).removeprefix("goppi")
        return command + agent + self._store_option()

    def _store_option(self) -> str:
        return f" --store {shlex.quote(without_password(self.store))}" if self.store else ""


def _program() -> list[str]:
    """`goppi` is not on the path after `make demo`, or when its virtual environment is not active."""
    if shutil.which("goppi"):
        return ["goppi"]
    return [sys.executable, "-m", "goppi"] if sys.argv[0].endswith("__main__.py") else [sys.argv[0]]


def print_pending_call(call: Call, file: TextIO) -> None:
    """Nothing is shortened or hidden, because a person decides from this text."""
    question = "needs approval" if call.needs == "approval" else "began, and its outcome is unknown"
    of_child = f" of {exact(call.run_id)}" if call.run_id else ""
    say(f"\n{exact(call.name)} ({exact(call.id)}){of_child} {question}:", file)
    if call.repeat:
        say("  REPEAT: this same call may already have taken effect.", file)
    for name, value in call.input.items():
        say(f"  {exact(name)}: {exact(as_json(value))}", file)


def print_pending_calls(run: Run[Any], hints: Hints, file: TextIO, *, full: bool = False) -> None:
    """Each call is followed by the commands that decide it."""
    shown = run.pending if full else run.pending[:_MAX_PENDING]
    for call in shown:
        print_pending_call(call, file)
        if call.needs == "settlement":
            choices = [["settle", "--result", "TEXT"], ["settle", "--result", "TEXT", "--error"]]
        else:
            choices = [["approve"], ["deny", "--reason", "TEXT"]]
        # The command names the run that made the call, because calls of two children can have the same id.
        for verb, *options in choices:
            say(f"  $ {exact(hints.command(verb, call.run_id or run.id, call.id, *options))}", file)
    if more := len(run.pending) - len(shown):
        say(f"\n{counted(more, 'more call')} to decide: {hints.command('show', run.id, '--full')}", file)


def how_to_continue(store: Store, stored: Stored, location: str | None) -> str:
    """A sentence that says how to continue a stored run. It is empty if the user has nothing to do.

    A subagent continues when its parent does. A map or a workflow continues when its code is run again.
    """
    lineage = Lineage(store)
    state = lineage.continued_by(stored.state())
    started = state.started
    if started.run_id != stored.started.run_id:
        stored = store.load(started.run_id)
    if state.status == "done" or stored.is_claimed or lineage.is_in_eval(state):
        return ""
    if started.kind != "agent":
        return f"Continue by running the {started.kind} again with the id {started.run_id}."
    run = state.snapshot()
    if not can_be_resumed(run):
        return advice(run)
    hints = Hints(location, agent=None if origin_of(stored) else "FILE.py:NAME")
    return f"Continue with: {hints.resume(started.run_id, state.ended.reason if state.ended else None)}"
