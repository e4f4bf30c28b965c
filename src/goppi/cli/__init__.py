"""The `goppi` command. A command parses, calls the library and prints; it imports only what it uses."""

import os
import signal
import sys

from goppi.core.errors import GoppiError, NotFound, SetupError


def main() -> None:
    from goppi.cli.app import app
    from goppi.cli.terminal import prepare_streams, warn

    prepare_streams()
    for name in ("SIGTERM", "SIGHUP"):
        # One that is ignored stays so: that is how nohup works.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        _check_arguments()
        _load_dotenv()
        app(prog_name="goppi")
    except GoppiError as error:
        warn(f"goppi: {' '.join(str(error).splitlines())}")
        sys.exit(2 if isinstance(error, SetupError | NotFound) else 1)


def _interrupt(signal_number: int, _: object) -> None:
    raise KeyboardInterrupt(signal_number)


def _check_arguments() -> None:
    for position, argument in enumerate(sys.argv[1:], 1):
        try:
            argument.encode()
        except UnicodeEncodeError:
            raise SetupError(f"Argument {position} is not {sys.getfilesystemencoding()} text.") from None


def _load_dotenv() -> None:
    if not os.path.isfile(".env"):
        return
    from dotenv import load_dotenv

    try:
        load_dotenv(".env", encoding="utf-8-sig")
    except UnicodeEncodeError:
        raise SetupError(".env has text that this locale cannot put in a variable; set PYTHONUTF8=1.") from None
    except ValueError:
        raise SetupError(".env is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise SetupError(f"Cannot read .env: {error.strerror}.") from None
