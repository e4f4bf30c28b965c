"""Taking a run as far as it goes from a terminal: progress, questions, the result and the exit code."""

import logging
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import typer

from goppi.agent import Agent
from goppi.cli import views
from goppi.cli.asking import ask_person
from goppi.cli.choosing import Chosen
from goppi.cli.progress import Progress
from goppi.cli.signals import INTERRUPTED
from goppi.cli.terminal import HarmlessFormatter, print_json, say, stdout_to_stderr, warn
from goppi.core.run import Call, Run, RunError

EXIT_CODES = {"done": 0, "failed": 1, "running": 1, "waiting": 3, "stopped": 4}
Decide = Callable[[Agent[Any], Run[Any], Call], bool]


def drive(
    chosen: Chosen, begin: Callable[..., Run[Any]], *, json: bool = False, decide: Decide = ask_person
) -> Run[Any]:
    """Advance the run, asking for what it waits for, and print its answer."""
    agent, progress = chosen.agent, Progress(chosen.demo.notice if chosen.demo else None)
    if logging.lastResort:
        logging.lastResort.setFormatter(HarmlessFormatter())
    try:
        with stdout_to_stderr():
            run = begin(on_event=progress)
            while run.status == "waiting" and any([decide(agent, run, call) for call in run.pending]):  # noqa: C419
                run = agent.get(run.id)
                if run.status == "waiting":  # Else it was cancelled, or taken up elsewhere, while we asked.
                    run = agent.resume(run.id, on_event=progress)
    except RunError as error:
        run = error.run
    except KeyboardInterrupt:
        if progress.run_id:
            warn(f"\nInterrupted. The run is saved. Continue with: {chosen.hints.resume(progress.run_id)}")
        else:
            warn(f"\nInterrupted. If the run had begun, it is listed by: {chosen.hints.command('runs')}")
        raise typer.Exit(INTERRUPTED) from None
    if json:
        print_json(run.to_dict())
    elif run.status == "done" and not (sys.stdout.isatty() and progress.has_just_shown(run.text)):
        say(run.text)
    return run


def report(chosen: Chosen, run: Run[Any], *, json: bool = False) -> NoReturn:
    if not json and run.turns:
        warn("")
        views.turn_table(run, sys.stderr)
    warn(views.status_line(run))
    views.next_steps(run, chosen.hints, sys.stderr)
    raise typer.Exit(EXIT_CODES[run.status])
