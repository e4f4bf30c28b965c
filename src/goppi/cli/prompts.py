"""Prompts and chat messages from standard input."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from goppi.cli.terminal import ask, is_interactive
from goppi.core.errors import SetupError

MAX_CHARACTERS = 32_000_000  # No request may be larger than 32 MB.


def read_prompt() -> str:
    with _utf8_stdin():
        return _checked(sys.stdin.read(MAX_CHARACTERS + 1)).rstrip()


def chat_lines() -> Iterator[str]:
    return iter(_typed_line if is_interactive() else _piped_line, None)


def _piped_line() -> str | None:
    with _utf8_stdin():
        line = _checked(sys.stdin.readline(MAX_CHARACTERS + 1))
    return line.strip() if line else None


def _typed_line() -> str | None:
    if not sys.stdout.isatty():
        return ask("> ")
    with suppress(ImportError):  # It gives `input` history and editing, and lifts the terminal's limit on a line.
        import readline  # noqa: F401
    try:
        return input("> ").strip()
    except EOFError:
        return None


@contextmanager
def _utf8_stdin() -> Iterator[None]:
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.encoding != "utf-8-sig" and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        yield
    except UnicodeDecodeError:
        raise SetupError("Standard input is not UTF-8 text; save it as UTF-8.") from None


def _checked(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise SetupError(f"Standard input has more than {MAX_CHARACTERS:,} characters, which no request can hold.")
    return text
