"""The entry point. It sets the process up, and turns errors and signals into exit codes."""

import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from goppi.core.errors import GoppiError, NotFound, SetupError

# `timeout` and supervisors signal both the process and its group. The second signal must not interrupt the clean-up.
_REPEAT_SECONDS = 2
_TYPER_INTERRUPTED = 130  # typer exits with this code after a KeyboardInterrupt, whichever signal caused it.


def main() -> None:
    with interruptible():
        # These imports take time, so they come after the signal handlers.
        from goppi.cli.commands import app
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


@contextmanager
def interruptible() -> Iterator[None]:
    """Make Ctrl-C, SIGTERM and a hang-up all raise KeyboardInterrupt, and exit with the code of the signal."""
    last_at = -math.inf
    exit_code = _TYPER_INTERRUPTED

    def interrupt(number: int, _: object) -> None:
        nonlocal last_at, exit_code
        if time.monotonic() - last_at > _REPEAT_SECONDS:
            last_at = time.monotonic()
            exit_code = 128 + number
            raise KeyboardInterrupt

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        # A signal that is ignored must stay ignored, because nohup relies on that.
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(exit_code)
    except SystemExit as exit:
        sys.exit(exit_code if exit.code == _TYPER_INTERRUPTED else exit.code)


def _check_arguments() -> None:
    for position, argument in enumerate(sys.argv[1:], 1):
        try:
            argument.encode()
        except UnicodeEncodeError:
            raise SetupError(f"Argument {position} is not valid {sys.getfilesystemencoding()} text.") from None
