"""The `goppi` command. A command parses, calls the library and prints; it imports only what it uses."""

import os
import sys

from goppi.cli.signals import interruptible
from goppi.core.errors import GoppiError, NotFound, SetupError


def main() -> None:
    with interruptible():
        _run()


def _run() -> None:
    from goppi.cli.app import app
    from goppi.cli.terminal import prepare_streams, warn

    prepare_streams()
    try:
        _check_arguments()
        _load_dotenv()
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
