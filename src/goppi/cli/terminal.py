"""Writing to and reading from the standard streams.

Text from models and tools is only data. Printing it must never move the cursor, and must never make a run fail.
"""

import codecs
import io
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

import msgspec
from rich.cells import cell_len, set_cell_size

from goppi.core.errors import GoppiError, SetupError
from goppi.text.display import CONTROLS, escaped, harmless, is_hidden

MAX_INPUT_CHARACTERS = 32_000_000  # No request may be larger than 32 MB.
_NUMBER = re.compile(r"([~$+-]*[\d,.]+[s%]?)?")
_MIN_LAST_COLUMN = 20


def prepare_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # The program that started us closed this stream.
            setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # A legacy code page, such as cp949, has no emoji.


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code and its child processes print out of the answer and the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def stdout_is_utf8() -> bool:
    return codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


# Making text safe to print.


class EscapingFormatter(logging.Formatter):
    """Escapes control characters in logs, because a logged exception may quote the model."""

    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record))


def exact(text: str) -> str:
    """One line that shows every character. Those that are invisible, or that the code page lacks, are escaped."""
    shown = "".join(escaped(character) if is_hidden(character) else character for character in text)
    encoding = sys.stderr.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str, width: int = 200) -> str:
    """The start of the text, in at most `width` columns."""
    line = harmless(" ".join(text[: width * 4].split()))
    return line if cell_len(line) <= width else set_cell_size(line, width - 3) + "..."


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


# Output.


def write(text: str, file: TextIO | None = None) -> None:
    """Write the text with no escaping."""
    file = file or sys.stdout
    try:
        file.write(text)
        file.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())
        # The run keeps its own exit code if only progress was lost, or if a reader such as `head` closed the pipe.
        if file is not sys.stderr and not isinstance(error, BrokenPipeError):
            raise GoppiError(f"Cannot write the output: {error.strerror}.") from None


def say(text: str = "", file: TextIO | None = None) -> None:
    """Print a line, with its control characters escaped."""
    write(harmless(text) + "\n", file)


def warn(text: str) -> None:
    say(text, sys.stderr)


def print_json(value: object) -> None:
    text = json.dumps(msgspec.to_builtins(value), ensure_ascii=not stdout_is_utf8(), indent=2)
    write(CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None) -> None:
    """Numbers are aligned to the right. Only the last column is cut to fit a terminal, so ids stay whole."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    columns = list(zip(*cells, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    is_numeric = [any(column[1:]) and all(map(_NUMBER.fullmatch, column[1:])) for column in columns]
    total_width = shutil.get_terminal_size().columns if (file or sys.stdout).isatty() else 400
    last_width = max(_MIN_LAST_COLUMN, total_width - sum(widths[:-1]) - 2 * len(widths))
    lines = []
    for row in cells:
        row[-1] = one_line(row[-1], last_width)
        padded = []
        for cell, width, to_right in zip(row, widths, is_numeric, strict=True):
            gap = " " * (width - cell_len(cell))
            padded.append(gap + cell if to_right else cell + gap)
        lines.append("  ".join(padded).rstrip())
    say("\n".join(lines), file)


def _cell(value: object) -> str:
    return f"{value:,}" if type(value) is int else one_line(str(value or ""))


# Input.


def ask(question: str) -> str | None:
    """The line that the user types, or None at the end of input."""
    with suppress(ImportError):
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # Keys that were pressed before the question must not count.
    write(question, sys.stderr)
    line = sys.stdin.readline()
    return line.strip() if line else None


def read_prompt() -> str:
    return _read_utf8(only_one_line=False).rstrip()


def read_chat_line() -> str | None:
    """None at the end of input."""
    if not is_interactive():
        line = _read_utf8(only_one_line=True)
        return line.strip() if line else None
    if not sys.stdout.isatty():
        return ask("> ")
    # Importing readline gives `input` history and editing, and removes the terminal's limit on the length of a line.
    with suppress(ImportError):
        import readline  # noqa: F401
    try:
        return input("> ").strip()
    except EOFError:
        return None


def _read_utf8(*, only_one_line: bool) -> str:
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.encoding != "utf-8-sig" and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    read = sys.stdin.readline if only_one_line else sys.stdin.read
    try:
        text = read(MAX_INPUT_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise SetupError("Standard input is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_INPUT_CHARACTERS:
        raise SetupError(f"Standard input has more than {MAX_INPUT_CHARACTERS:,} characters, too many for a request.")
    return text
