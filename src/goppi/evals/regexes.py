"""A case's `regex`, searched for in bounded time."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass

from goppi.evals.fields import Field
from goppi.evals.patterns import composed

SECONDS = 2
# A search that backtracks holds the interpreter's lock, so in this process no timer or signal handler could end it.
# The child's watchdog needs no such lock, and ends the child even if this process has been killed meanwhile.
_SEARCH = """
import faulthandler, json, re, sys
pattern, text, seconds = json.load(sys.stdin)
faulthandler.dump_traceback_later(seconds, exit=True)
print(bool(re.search(pattern, text)))
"""


@dataclass
class Regex:
    pattern: str
    source: Field
    _is_too_slow: bool = False  # Remembered, so that the case's other trials do not each wait as long.

    @classmethod
    def read(cls, source: Field) -> "Regex":
        pattern = composed(source.text())
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise source.error(f"the regex is not valid: {error}") from None
        return cls(pattern, source)

    def is_in(self, text: str) -> bool:
        """Blocks. Raises `SetupError`, with the file and the line, if the search takes too long."""
        if not self._is_too_slow:
            search = subprocess.run(
                [sys.executable, "-I", "-S", "-W", "ignore", "-c", _SEARCH],
                input=json.dumps([self.pattern, text, SECONDS]).encode(),
                capture_output=True,
                check=False,
            )
            if search.returncode == 0:
                return search.stdout.strip() == b"True"
            self._is_too_slow = True
        raise self.source.error(
            f"the regex /{self.pattern:.80}/ did not finish within {SECONDS} seconds; "
            "a repeat inside a repeat, as in (a+)+, can take for ever"
        )
