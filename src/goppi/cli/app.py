"""The list of commands."""

from typing import Annotated

import typer

from goppi.cli import copying, deciding, evaluating, looking, reporting, running, serving, viewing, working
from goppi.cli.terminal import say

app = typer.Typer(
    help="Run Claude agents, and see what they did. Exit codes: 0 done, 1 failed, 2 usage, 3 waiting, 4 stopped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, keys among them.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"goppi {version('goppi')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


for command in (
    *(running.demo, running.run, running.chat, running.resume, running.fork),
    *(looking.runs, looking.show, looking.audit, viewing.ui),
    *(deciding.approve, deciding.deny, deciding.settle, deciding.cancel),
    *(reporting.cost, reporting.check, reporting.export, evaluating.case, evaluating.evaluate),
    *(serving.serve, working.worker, copying.copy, deciding.prune),
):
    app.command("eval" if command is evaluating.evaluate else None)(command)
