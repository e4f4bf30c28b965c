"""Requests that last: a run's event stream, and waiting for its end."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from goppi.core.entries import Ended, Entry, Started
from goppi.core.errors import NotFound, StoreError
from goppi.core.run import Run
from goppi.service import served
from goppi.service.following import Follower, Step
from goppi.service.looking import as_json, check_is_same_run, shown, shown_with_length
from goppi.service.narration import Narrator
from goppi.service.service import Service
from goppi.store.trees import started_of

POLL_SECONDS = 0.5  # For a run in another process.
KEEP_ALIVE_SECONDS = 15.0
_STEPS_A_WRITE = 100


class Stream:
    """A slow reader holds up only its own task. If the store fails the stream ends, and the reader can resume it."""

    def __init__(self, service: Service, started: Started, after: int) -> None:
        self._service, self._started, self._after = service, started, after

    async def is_over(self, entries: list[Entry]) -> bool:
        """Whether the reader has had all that there will be."""
        if not self._after or not isinstance(entries[-1], Ended):
            return False
        (narrator := Narrator(self._started.run_id, self._after)).tell(entries)
        return narrator.has_told_the_end and _has_ended(await shown(self._service, self._started))

    async def frames(self, entries: list[Entry]) -> AsyncIterator[bytes]:
        service, run_id = self._service, self._started.run_id
        narrator, steps = Narrator(run_id, self._after), list[Step](entries)
        with service.following(run_id) as follower, suppress(NotFound, StoreError):
            follower.position, written_at, is_due_a_look = len(entries), time.monotonic(), not served.is_served(run_id)
            del entries
            if not service.scheduler.has(run_id):  # Else its news says what was added before we began to listen.
                steps += await follower.read()
            while True:
                if steps and not served.is_served(run_id):  # The ids that the service makes never change owners.
                    check_is_same_run(self._started, await service.read(started_of, service.store, run_id))
                for start in range(0, len(steps), _STEPS_A_WRITE):
                    if frames := narrator.tell(steps[start : start + _STEPS_A_WRITE]):
                        yield frames
                        written_at = time.monotonic()
                if is_due_a_look or (steps and narrator.ended):
                    run, length = await shown_with_length(service, self._started)
                    is_ahead = length > follower.position  # Of what has been told.
                    if not is_ahead and (
                        _has_ended(run) or (run.status == "waiting" and not narrator.has_told_the_end)
                    ):
                        yield narrator.end(as_json(run))
                        return
                    del run  # It has the prompt, which must not stay in memory while we wait.
                    if is_ahead:
                        steps, is_due_a_look = list(await follower.read()), True
                        continue
                if service.drained:
                    return
                steps = await _next(service, follower, run_id, KEEP_ALIVE_SECONDS)
                if is_due_a_look := time.monotonic() - written_at >= KEEP_ALIVE_SECONDS:
                    yield b": keep-alive\n\n"
                    written_at = time.monotonic()


async def wait_for(service: Service, started: Started, seconds: float) -> Run[Any]:
    """The run once it is no longer running, or as it is when the time is up."""
    deadline = time.monotonic() + seconds
    with service.following(started.run_id, only_releases=True) as follower:
        while (run := await shown(service, started)).status == "running" and seconds:
            del run  # It has the prompt, which must not stay in memory while we wait.
            steps: list[Step] = []
            while not any(isinstance(step, Ended) for step in steps):
                if service.drained or (left := deadline - time.monotonic()) <= 0:
                    return await shown(service, started)
                steps = await _next(service, follower, started.run_id, left)
    return run


async def _next(service: Service, follower: Follower, run_id: str, patience: float) -> list[Step]:
    """Even a run that is queued here can be cancelled from elsewhere, so silence always ends in a look at the store."""
    is_here = service.scheduler.has(run_id)
    if await follower.wait(min(patience, 10 * POLL_SECONDS if is_here else POLL_SECONDS)):
        return await follower.take()
    return list(await follower.read())


def _has_ended(run: Run[Any]) -> bool:
    return run.status not in ("running", "waiting")
