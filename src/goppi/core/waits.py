"""What a run waits for while no process advances it.

The store keeps `until` beside each run, and has the one rule for being due: a run is due once that time has come, or
when a message is in its inbox or in that of a waiting run below it.
"""

from typing import Literal

from msgspec import Struct

from goppi.core.entries import Ended


class Wait(Struct, frozen=True, kw_only=True):
    needs: Literal["process", "message"]  # A message is a decision or a cancel, for example.
    until: float | None  # When the run is due even without a message. None if it never is.


_FOR_A_PROCESS = Wait(needs="process", until=0)
_FOR_A_MESSAGE = Wait(needs="message", until=None)


def wait_after(ended: Ended | None) -> Wait | None:
    """A run with no `ended` entry was only submitted, or its process died."""
    if ended is None or ended.reason == "interrupted":
        return _FOR_A_PROCESS
    return _FOR_A_MESSAGE if ended.status == "waiting" else None
