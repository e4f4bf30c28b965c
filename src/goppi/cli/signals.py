"""Ctrl-C, SIGTERM and a hang-up all interrupt a command in the same way."""

import math
import signal
import time

# `timeout` and supervisors signal both the process and its group. The echo must not cut the wind-down short.
_ECHO_SECONDS = 2


def interrupt_on_signals() -> None:
    last = -math.inf

    def interrupt(number: int, _: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt(number)

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        # One that is ignored stays so: that is how nohup works.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


def interrupted_code(interrupt: KeyboardInterrupt) -> int:
    return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
