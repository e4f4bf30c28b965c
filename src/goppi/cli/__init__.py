"""The `goppi` command. A command parses, calls the library and prints; it imports only what it uses."""

import sys

from goppi.cli.signals import interruptible
from goppi.core.errors import GoppiError, NotFound, SetupError


def main() -> None:
    with interruptible():
        _run()


def _run() -> None:
    from goppi.cli.app import app
    from goppi.cli.environment import load_settings
    from goppi.cli.terminal import prepare_streams, warn

    prepare_streams()
    try:
        _check_arguments()
        load_settings()
        app(prog_name="goppi")
    except GoppiError as error:
        warn(f"goppi: {' '.join(str(error).splitlines())}")
        sys.exit(2 if isinstance(error, SetupError | NotFound) else 1)


def _check_arguments() -> None:
    for position, argument in enumerate(sys.argv[1:], 1):
        try:
            argument.encode()
        except UnicodeEncodeError:
            raise SetupError(f"Argument {position} is not {sys.getfilesystemencoding()} text.") from None
