"""Asking the person at the terminal about a pending call."""

import sys
from typing import Any

from goppi.agent import Agent
from goppi.cli import views
from goppi.cli.terminal import ask, is_interactive, warn
from goppi.core.errors import Conflict
from goppi.core.run import Call, Run

# ㅛ and ㅜ are what y and n type while the keyboard is in Hangul.
_ANSWERS = dict.fromkeys(("y", "yes", "ㅛ", "예", "네"), True) | dict.fromkeys(("n", "no", "ㅜ", "아니요"), False)


def ask_person(agent: Agent[Any], run: Run[Any], call: Call) -> bool:
    """Whether the call has been decided."""
    if not is_interactive():
        return False
    views.pending_call(call, sys.stderr)
    question = "Approve?" if call.needs == "approval" else "Did it take effect?"
    while (answer := ask(f"{question} [y]es, [n]o, or Enter to decide later: ")) and answer.lower() not in _ANSWERS:
        pass
    if not answer:
        return False
    yes = _ANSWERS[answer.lower()]
    try:
        if call.needs == "settlement":
            told = ask("What should the model be told? ") or ("It took effect." if yes else "It did not take effect.")
            agent.settle(run.id, call.id, told, is_error=not yes)
        elif yes:
            agent.approve(run.id, call.id)
        else:
            agent.deny(run.id, call.id, ask("Why? The model is told: ") or None)
    except Conflict as conflict:  # Someone else was quicker, and the run must not go on against this answer.
        raise Conflict(f"Your answer was not recorded. {conflict}") from None
    return True


def approve_unattended(agent: Agent[Any], run: Run[Any], call: Call) -> bool:
    """For the demo alone."""
    if is_interactive() or call.needs != "approval":
        return ask_person(agent, run, call)
    warn(f"  There is no terminal to ask, so the demo approves its own call of {call.name}.")
    agent.approve(run.id, call.id, "no terminal", by="goppi demo")
    return True
