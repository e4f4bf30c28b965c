"""Runs an agent in the foreground: shows its progress, asks about its pending calls, and prints its answer."""

import logging
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import typer

from goppi.agent import Agent
from goppi.cli.agents import ChosenAgent
from goppi.cli.format import print_pending_call, print_pending_calls, print_turns, status_line
from goppi.cli.terminal import (
    EscapingFormatter,
    as_json,
    ask,
    is_interactive,
    one_line,
    print_json,
    say,
    stdout_to_stderr,
    warn,
    write,
)
from goppi.core.errors import Conflict
from goppi.core.events import Event
from goppi.core.run import Call, Run, RunError, advice, can_be_resumed
from goppi.core.values import describe
from goppi.text.display import harmless

EXIT_CODES = {"done": 0, "failed": 1, "running": 1, "waiting": 3, "stopped": 4}
# The keys y and n type ㅛ and ㅜ while the keyboard is set to Hangul.
_YES = ("y", "yes", "ㅛ", "예", "네")
_NO = ("n", "no", "ㅜ", "아니요")


def run_in_foreground(
    chosen: ChosenAgent, begin: Callable[..., Run[Any]], *, json: bool = False, is_demo: bool = False
) -> Run[Any]:
    """Call `begin(on_event=...)`, resume the run each time that the user decides a call, and print its answer.

    With `is_demo` and no terminal, calls are approved without a question.
    """
    agent = chosen.agent
    progress = _Progress(chosen.demo.notice if chosen.demo else None)
    if logging.lastResort:
        logging.lastResort.setFormatter(EscapingFormatter())
    try:
        with stdout_to_stderr():
            run = begin(on_event=progress)
            while run.status == "waiting" and _decide_pending(agent, run, is_demo=is_demo):
                # Another process may have cancelled or resumed the run while we were asking.
                run = agent.get(run.id)
                if run.status == "waiting":
                    run = agent.resume(run.id, on_event=progress)
    except RunError as error:
        run = error.run
    except KeyboardInterrupt:
        if progress.run_id:
            warn(f"\nInterrupted. The run is saved. Continue with: {chosen.hints.resume(progress.run_id)}")
        else:
            warn(f"\nInterrupted. To see whether the run had begun, use: {chosen.hints.command('runs')}")
        raise
    if json:
        print_json(run.to_dict())
    elif run.status == "done" and not (sys.stdout.isatty() and progress.has_just_shown(run.text)):
        say(run.text)
    return run


def summarise_and_exit(chosen: ChosenAgent, run: Run[Any], *, json: bool = False) -> NoReturn:
    """Print the run's turns, status and next steps to standard error, and exit with the code for its status."""
    if not json and run.turns:
        warn("")
        print_turns(run, sys.stderr)
    warn(status_line(run))
    print_pending_calls(run, chosen.hints, sys.stderr)
    if not can_be_resumed(run):
        warn(advice(run))
    elif run.status not in ("done", "running"):
        warn(f"Continue with: {chosen.hints.resume(run.id, run.reason)}")
    raise typer.Exit(EXIT_CODES[run.status])


# Progress.


class _Progress:
    """Prints a run's events to standard error, so that standard output has only the answer.

    The model's text is streamed only to a terminal. A log file gets only the lines about calls and retries.
    """

    def __init__(self, notice: str | None) -> None:
        self.run_id: str | None = None
        self._notice = notice
        self._shows_text = sys.stderr.isatty()
        self._text: list[str] = []  # What the model has written since the last line of progress.
        self._is_mid_line = False

    def __call__(self, event: Event) -> None:
        if event.type == "start":
            if not self.run_id:
                if self._notice:
                    self._print(f"{self._notice}\n")
                self._print(f"{event.run_id} is running")
            self.run_id = event.run_id
        elif event.type == "text" and self._shows_text and event.text:
            write(harmless(event.text), sys.stderr)
            self._text.append(event.text)
            self._is_mid_line = not event.text.endswith("\n")
        elif event.type == "tool_call":
            self._print(f"  > {one_line(event.name)} {one_line(as_json(event.input), 120)}")
        elif event.type == "tool_result":
            self._print(f"  < {one_line(event.name)} {event.outcome}: {one_line(describe(event.result), 120)}")
        elif event.type == "retry":
            delay = f" in {event.delay:.1f}s" if event.delay else ""
            self._print(f"  ! asking again{delay}: {one_line(event.reason)}")
        elif event.type == "compaction":
            self._print("  ! the older part of the conversation is summarised")
        elif event.type in ("turn", "end"):
            self._end_line()

    def has_just_shown(self, text: str) -> bool:
        return "".join(self._text).endswith(text)

    def _print(self, line: str) -> None:
        self._end_line()
        warn(line)
        self._text.clear()

    def _end_line(self) -> None:
        if self._is_mid_line:
            warn("")
        self._is_mid_line = False


# Questions about pending calls.


def _decide_pending(agent: Agent[Any], run: Run[Any], *, is_demo: bool) -> bool:
    """Go through all the pending calls, and say whether any was decided."""
    any_decided = False
    for call in run.pending:
        if is_interactive():
            any_decided |= _ask_for_decision(agent, run, call)
        elif is_demo and call.needs == "approval":
            warn(f"  There is no terminal to ask, so the demo approves its own call of {call.name}.")
            agent.approve(run.id, call.id, "no terminal", by="goppi demo")
            any_decided = True
    return any_decided


def _ask_for_decision(agent: Agent[Any], run: Run[Any], call: Call) -> bool:
    """False if the user leaves the call for later."""
    print_pending_call(call, sys.stderr)
    yes = _ask_yes_or_no("Approve?" if call.needs == "approval" else "Did it take effect?")
    if yes is None:
        return False
    try:
        if call.needs == "settlement":
            default = "It took effect." if yes else "It did not take effect."
            agent.settle(run.id, call.id, ask("What should the model be told? ") or default, is_error=not yes)
        elif yes:
            agent.approve(run.id, call.id)
        else:
            agent.deny(run.id, call.id, ask("Why? The model will be told: ") or None)
    except Conflict as conflict:
        # Someone else decided first. The command ends here, because their decision may be the opposite of this one.
        raise Conflict(f"Your decision was not recorded. {conflict}") from None
    return True


def _ask_yes_or_no(question: str) -> bool | None:
    while typed := ask(f"{question} [y]es, [n]o, or Enter to decide later: "):
        if typed.lower() in _YES + _NO:
            return typed.lower() in _YES
    return None
