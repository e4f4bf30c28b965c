"""The list of commands."""

import typer

from goppi.cli import deciding, looking, running

app = typer.Typer(
    help="Run Claude agents, and see what they did. Exit codes: 0 done, 1 failed, 2 usage, 3 waiting, 4 stopped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, keys among them.
    rich_markup_mode=None,
)
for command in (
    *(running.demo, running.run, running.chat, running.resume, running.fork),
    *(looking.runs, looking.show, looking.audit),
    *(deciding.approve, deciding.deny, deciding.settle, deciding.cancel, deciding.prune),
):
    app.command()(command)
