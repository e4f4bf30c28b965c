"""Printing. Text from models and tools is data: it never moves the cursor, and never breaks a run."""

import codecs
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

import msgspec
from rich.cells import cell_len, set_cell_size

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Also what takes no room or passes for a blank, which could hide something from an approver.
_INVISIBLE = "\u115f\u1160\u3164\uffa0\u034f"
_NARROWEST = 20


def _escape(character: str) -> str:
    return character.encode("unicode_escape").decode()


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda match: _escape(match[0]), text.replace("\r\n", "\n"))


def exact(text: str) -> str:
    """One line that shows every character, even where the terminal's code page lacks it."""
    shown = "".join(c if c.isprintable() and c not in _INVISIBLE else _escape(c) for c in text)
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
    except OSError:  # The reader has gone, as `head` does. The run's own exit code still counts.
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def say(text: str = "", file: TextIO | None = None) -> None:
    write(harmless(text) + "\n", file)


def warn(text: str) -> None:
    say(text, sys.stderr)


def print_json(value: object) -> None:
    is_utf8 = codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"
    text = json.dumps(msgspec.to_builtins(value), ensure_ascii=not is_utf8, indent=2)
    write(_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n")


def dollars(cost: float, *, estimate: bool = False) -> str:
    return f"{'~' if estimate else ''}${cost:.4f}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None) -> None:
    """Numbers go right. On a terminal the last column is cut to fit; ids never are."""
    rows = list(rows)
    cells = [list(header), *([f"{v:,}" if type(v) is int else one_line(str(v or "")) for v in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    right = [bool(re.fullmatch(r"[~$]*[\d,.]+[s%]?", cell)) for cell in cells[-1]]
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
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def ask(question: str) -> str | None:
    """None at the end of input."""
    write(question, sys.stderr)
    line = sys.stdin.readline()
    return line.strip() if line else None
