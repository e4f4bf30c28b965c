"""The list of commands. A file is named after a command, and also has the commands that are variants of it.

All these files are imported at start-up. So they import the library with `lazy`, and it loads when a command runs.
"""

from typing import Annotated
lazy from importlib.metadata import version

import typer

from goppi.cli.commands import approve, audit, check, copy, cost, eval, export, run, runs, serve, show, ui
from goppi.cli.terminal import say

app = typer.Typer(
    help="Run Claude agents, and see what they did.\n\n"
    "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 waiting for a decision, 4 stopped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Pretty exceptions print local variables, which may include keys.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"goppi {version('goppi')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


# `goppi --help` lists the commands in this order.
app.command("demo")(run.demo)
app.command("run")(run.run)
app.command("chat")(run.chat)
app.command("resume")(run.resume)
app.command("fork")(run.fork)
app.command("runs")(runs.runs)
app.command("show")(show.show)
app.command("audit")(audit.audit)
app.command("ui")(ui.ui)
app.command("approve")(approve.approve)
app.command("deny")(approve.deny)
app.command("settle")(approve.settle)
app.command("cancel")(approve.cancel)
app.command("cost")(cost.cost)
app.command("check")(check.check)
app.command("export")(export.export)
app.command("case")(eval.case)
app.command("eval")(eval.evaluate)
app.command("serve")(serve.serve)
app.command("worker")(serve.worker)
app.command("copy")(copy.copy)
app.command("prune")(runs.prune)
