"""The `goppi` command. A command parses, calls the library and prints; it imports only what it uses."""

import io
import os
import signal
import sys
from pathlib import Path

from goppi.core.errors import GoppiError, NotFound, SetupError


def main() -> None:
    from goppi.cli.app import app
    from goppi.cli.terminal import warn

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # A legacy code page has no emoji.
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        _load_dotenv(Path(".env"))
        app(prog_name="goppi")
    except GoppiError as error:
        warn(f"goppi: {error}")
        sys.exit(2 if isinstance(error, SetupError | NotFound) else 1)


def _interrupt(signal_number: int, _: object) -> None:
    raise KeyboardInterrupt(signal_number)


def _load_dotenv(path: Path) -> None:
    if not os.path.isfile(path):
        return
    from dotenv import load_dotenv

    try:
        load_dotenv(path, encoding="utf-8-sig")
    except (ValueError, OSError) as error:
        raise SetupError(f"Cannot read {path}, which must be UTF-8 text: {error}") from None
