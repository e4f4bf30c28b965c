"""Printing. Text from models and tools is data: it never moves the cursor, and never breaks a run."""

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

from goppi.core.errors import GoppiError
from goppi.text.display import CONTROLS, escaped, is_hidden
from goppi.text.display import counted as counted
from goppi.text.display import dollars as dollars
from goppi.text.display import harmless as harmless

_NUMBER = re.compile(r"([~$+-]*[\d,.]+[s%]?)?")
_NARROWEST = 20


def prepare_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed by whoever started us.
            setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # A legacy code page has no emoji.


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """What users' code and its child processes print must not end up in the answer or the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


class HarmlessFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record))  # A logged exception may quote the model.


def exact(text: str) -> str:
    """One line that shows every character, even where the terminal's code page lacks it."""
    shown = "".join(escaped(c) if is_hidden(c) else c for c in text)
    encoding = sys.stderr.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str, width: int = 200) -> str:
    line = harmless(" ".join(text[: width * 4].split()))
    return line if cell_len(line) <= width else set_cell_size(line, width - 3) + "..."


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def write(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    try:
        file.write(text)
        file.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())
        # A reader that has gone, as `head` does, or lost progress, leaves the run's own exit code.
        if file is not sys.stderr and not isinstance(error, BrokenPipeError):
            raise GoppiError(f"Cannot write the output: {error.strerror}.") from None


def say(text: str = "", file: TextIO | None = None) -> None:
    write(harmless(text) + "\n", file)


def warn(text: str) -> None:
    say(text, sys.stderr)


def print_json(value: object) -> None:
    is_utf8 = codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"
    text = json.dumps(msgspec.to_builtins(value), ensure_ascii=not is_utf8, indent=2)
    write(CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None) -> None:
    """Numbers go right. On a terminal the last column is cut to fit; ids never are."""
    cells = [list(header), *([f"{v:,}" if type(v) is int else one_line(str(v or "")) for v in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    right = [any(column[1:]) and all(map(_NUMBER.fullmatch, column[1:])) for column in zip(*cells, strict=True)]
    room = shutil.get_terminal_size().columns if (file or sys.stdout).isatty() else 400
    last = max(_NARROWEST, room - sum(widths[:-1]) - 2 * len(widths))
    lines = []
    for row in cells:
        row[-1] = one_line(row[-1], last)
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (gap + cell if r else cell + gap for cell, gap, r in zip(row, gaps, right, strict=True))
        lines.append("  ".join(padded).rstrip())
    say("\n".join(lines), file)


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask(question: str) -> str | None:
    """None at the end of input."""
    with suppress(ImportError):
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
    write(question, sys.stderr)
    line = sys.stdin.readline()
    return line.strip() if line else None
