"""Ctrl-C, SIGTERM and a hang-up all interrupt a command in the same way."""

import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

# `timeout` and supervisors signal both the process and its group. The echo must not cut the wind-down short.
_ECHO_SECONDS = 2
INTERRUPTED = 130  # What typer exits with, whichever signal it was.


@contextmanager
def interruptible() -> Iterator[None]:
    last, code = -math.inf, INTERRUPTED

    def interrupt(number: int, _: object) -> None:
        nonlocal last, code
        if time.monotonic() - last > _ECHO_SECONDS:
            last, code = time.monotonic(), 128 + number
            raise KeyboardInterrupt

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        # One that is ignored stays so: that is how nohup works.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(code)
    except SystemExit as exit:
        sys.exit(code if exit.code == INTERRUPTED else exit.code)
