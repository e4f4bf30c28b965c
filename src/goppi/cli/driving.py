"""Taking a run as far as it goes from a terminal: progress, questions, the result and the exit code."""

import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import typer

from goppi.agent import Agent
from goppi.cli import views
from goppi.cli.options import store_option
from goppi.cli.terminal import ask, is_interactive, print_json, say, warn
from goppi.core.run import Call, Run, RunError, resume_command

EXIT_CODES = {"done": 0, "failed": 1, "running": 1, "waiting": 3, "stopped": 4}
Decide = Callable[[Agent[Any], Run[Any], Call], bool]


def ask_person(agent: Agent[Any], run: Run[Any], call: Call) -> bool:
    """Whether a decision was made."""
    if not is_interactive():
        return False
    views.pending_call(call, sys.stderr)
    question = "Approve?" if call.needs == "approval" else "Did it take effect?"
    while (answer := ask(f"{question} [y]es, [n]o, or Enter to decide later: ")) and answer.lower() not in _ANSWERS:
        pass
    if not answer:
        return False
    yes = _ANSWERS[answer.lower()]
    if call.needs == "settlement":
        told = ask("What should the model be told? ") or ("It took effect." if yes else "It did not take effect.")
        agent.settle(run.id, call.id, told, is_error=not yes)
    elif yes:
        agent.approve(run.id, call.id)
    else:
        agent.deny(run.id, call.id, ask("Why? The model is told: ") or None)
    return True


# ㅛ and ㅜ are what y and n type while the keyboard is in Hangul.
_ANSWERS = dict.fromkeys(("y", "yes", "ㅛ", "예", "네"), True) | dict.fromkeys(("n", "no", "ㅜ", "아니요"), False)


def drive(
    agent: Agent[Any],
    begin: Callable[[views.Progress], Run[Any]],
    *,
    shows_text: bool = True,
    decide: Decide = ask_person,
) -> Run[Any]:
    progress = views.Progress(shows_text=shows_text)
    try:
        run = begin(progress)
        while run.status == "waiting" and any([decide(agent, run, call) for call in run.pending]):  # noqa: C419
            run = agent.resume(run.id, on_event=progress)
        return run
    except RunError as error:
        return error.run
    except KeyboardInterrupt as interrupt:
        if progress.run_id:
            where = store_option(agent.store)
            warn(f"\nInterrupted. The run is saved. Continue with: {resume_command(progress.run_id)}{where}")
        raise typer.Exit(128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)) from None


def report(agent: Agent[Any], run: Run[Any], *, json: bool) -> NoReturn:
    if json:
        print_json(run.to_dict())
    else:
        if run.status == "done" and not (sys.stdout.isatty() and sys.stderr.isatty()):  # Else progress showed it.
            say(run.text)
        warn("")
        views.turn_table(run, sys.stderr)
    warn(views.status_line(run))
    views.next_steps(run, agent.store, sys.stderr)
    raise typer.Exit(EXIT_CODES[run.status])
