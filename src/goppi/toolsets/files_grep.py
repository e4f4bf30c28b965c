"""The program behind `grep_files`: a job as JSON on stdin, and a line of JSON for each match.

It is a process because nothing else can stop a regular expression that backtracks for ever.
It imports nothing of goppi, so that it starts quickly.
"""

import io
import json
import os
import re
import signal
import sys
import unicodedata
from collections.abc import Iterator

_SHOWN = 300  # Characters of a matching line.
_PIECE = 2**22  # A longer line is searched in pieces of this many characters.


def matches(pattern: re.Pattern[str], path: str) -> Iterator[tuple[int, str]]:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if b"\0" in file.peek():
            return
        text, number = io.TextIOWrapper(file, "utf-8-sig", errors="replace"), 1
        while piece := text.readline(_PIECE):
            line = unicodedata.normalize("NFC", piece.removesuffix("\n"))
            if match := pattern.search(line):
                start = max(0, min(match.start() - _SHOWN // 3, len(line) - _SHOWN))
                yield number, "…" * (start > 0) + line[start : start + _SHOWN] + "…" * (start + _SHOWN < len(line))
            number += piece.endswith("\n")


def main() -> None:
    job = json.load(sys.stdin)
    signal.alarm(int(job["seconds"]) + 5)  # In case the parent is killed meanwhile.
    try:
        pattern = re.compile(job["pattern"], re.IGNORECASE if job["ignore_case"] else 0)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"The pattern is not a valid regular expression: {error}.")
    room = job["most"]
    for index, path in enumerate(job["paths"]):
        try:
            for number, line in matches(pattern, path):
                print(json.dumps([index, number, line]), flush=True)
                if not (room := room - 1):
                    return
        except OSError:
            continue


if __name__ == "__main__":
    main()
