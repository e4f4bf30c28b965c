"""Which runs are the service's to see through. The store alone says so."""

import os
import re
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from goppi.core.entries import CallFinished, Ended, Entry, Replied, Resumed
from goppi.core.run import Run
from goppi.core.state import INTERRUPTED
from goppi.core.values import digest
from goppi.store.base import RunRow

_SERVED = re.compile(r"srv_[0-9a-f]{24}")
Listed = TypeVar("Listed", Run[Any], RunRow)


def new_id(owner: str, idempotency_key: str | None) -> str:
    """A key always gives its owner the same id, so the store's own uniqueness makes a request count once."""
    return "srv_" + (os.urandom(12).hex() if idempotency_key is None else digest([owner, idempotency_key])[:24])


def is_served(run_id: str) -> bool:
    return bool(_SERVED.fullmatch(run_id))


def fruitless_attempts(entries: list[Entry]) -> int:
    """How often the run has been taken up since it last got anywhere."""
    attempts = 0
    for entry in reversed(entries):
        if isinstance(entry, Replied | CallFinished | Ended):
            break
        attempts += isinstance(entry, Resumed)
    return attempts


def as_shown(run: Listed, *, scheduled: bool = False) -> Listed:
    """To the store, a run that waits for its turn is interrupted. To a caller it is running."""
    if not (scheduled or is_served(run.id)):
        return run
    if isinstance(run, RunRow):
        is_queued = run.reason == INTERRUPTED.reason
        return msgspec.structs.replace(run, status="running", reason=None) if is_queued else run
    is_queued = run.reason == INTERRUPTED.reason or (run.status == "waiting" and not run.pending)
    return replace(run, status="running", reason=None, detail=None) if is_queued else run
