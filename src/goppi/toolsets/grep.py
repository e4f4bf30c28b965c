"""The program behind `grep_files`. It reads a job as JSON, and prints a JSON line for each match or problem file.

It runs as a separate process because nothing else can stop a regular expression that backtracks for ever.
It imports nothing of goppi, so that it starts quickly.
"""

import codecs
import io
import json
import os
import re
import signal
import sys
import unicodedata
from collections.abc import Iterator

_SHOWN = 300  # This many characters of a matching line are shown.
_PIECE = 2**22  # A longer line is searched in pieces of this many characters.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # The surrogates stand for bytes that are not UTF-8.
_decoder = codecs.getincrementaldecoder("utf-8")


def search(pattern: re.Pattern[str], path: str) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each matching line. Number 0 is a remark on the file: "skipped" or "doubtful"."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        # A log may have a stray NUL, and an old text file may have bytes that are not UTF-8. A binary file has both.
        if b"\0" in (start := file.peek()) and "\ufffd" in _decoder("replace").decode(start):
            yield 0, "skipped"
            return
        text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")
        number = 1
        is_doubtful = False
        while piece := text.readline(_PIECE):
            line = unicodedata.normalize("NFC", piece.removesuffix("\n"))
            if not is_doubtful and ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                is_doubtful = True
                yield 0, "doubtful"
            if match := pattern.search(line):
                yield number, _around(line, match.start())
            number += piece.endswith("\n")


def _around(line: str, position: int) -> str:
    start = max(0, min(position - _SHOWN // 3, len(line) - _SHOWN))
    shown = _NOT_TEXT.sub("\ufffd", line[start : start + _SHOWN])
    return "…" * (start > 0) + shown + "…" * (start + _SHOWN < len(line))


def main() -> None:
    job = json.load(sys.stdin)
    signal.alarm(int(job["seconds"]) + 5)  # End this process even if the parent is killed first.
    try:
        pattern = re.compile(job["pattern"], re.IGNORECASE if job["ignore_case"] else 0)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"The pattern is not a valid regular expression: {error}.")
    room = job["max_matches"]
    for index, path in enumerate(job["paths"]):
        try:
            for number, line in search(pattern, path):
                print(json.dumps([index, number, line]), flush=True)
                if number and not (room := room - 1):
                    return
        except OSError:
            print(json.dumps([index, 0, "skipped"]), flush=True)


if __name__ == "__main__":
    main()
