"""The life of a service: how it starts, when it admits new runs, and how it drains."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

from fastapi import HTTPException

from goppi.runtime.threads import in_thread
from goppi.service.bodies import BodyReader
from goppi.service.limits import check_count
from goppi.service.runner import Runner
from goppi.service.scheduler import Scheduler

# Without these limits, a burst of requests would start a thread each, and all of them would wait for the store.
_WRITES_AT_ONCE = 32
_READS_AT_ONCE = 8  # Each read may also have a large run in memory.


class Service:
    """What all requests to one app share."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, *, max_queue: int, max_body_bytes: int, drain_seconds: float
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.store = runner.store
        self.draining = False  # New runs are refused.
        self.drained = False  # No run is advanced any more, so streams and waits must end.
        self._max_queue = check_count("max_queue", max_queue)
        self._max_body_bytes = check_count("max_body_bytes", max_body_bytes)
        self._drain_seconds = drain_seconds
        self._starting: asyncio.Task[None] | None = None
        self._admitting = 0  # How many runs have a place in the queue and are not stored yet.

    async def start(self) -> None:
        """Start once on each event loop. Every request calls this, because a mounted app gets no startup event."""
        task = self._starting
        if not task or task.get_loop() is not asyncio.get_running_loop():
            task = self._starting = asyncio.create_task(self._start(), context=Context())
        try:
            await asyncio.shield(task)
        except Exception:
            self._starting = None
            raise

    async def _start(self) -> None:
        # These three belong to one event loop, so each start makes them anew.
        self.bodies = BodyReader(self._max_body_bytes)
        self.write_slots = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._read_slots = asyncio.Semaphore(_READS_AT_ONCE)
        await self.runner.open()
        try:
            await self.scheduler.start(self.runner)
        except Exception:
            await self.runner.close()
            raise

    async def drain(self) -> None:
        """Refuse new work, let runs finish or stop them at a safe point, and end all streams."""
        if self.draining:
            return
        self.draining = True
        try:
            await self.scheduler.drain(self._drain_seconds)
        finally:
            self.drained = True
            self.runner.feed.wake_all()
            await self.runner.close()

    def reset(self) -> None:
        """Allow a service that has drained to start again."""
        if self.drained:
            self.draining = False
            self.drained = False
            self._starting = None

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Keep a place in the queue for a run while it is being stored. Raises 503 or 429 if there is none."""
        if self.draining:
            raise HTTPException(503, "The service is shutting down.", {"retry-after": "1"})
        cap = self.runner.cap
        if cap and cap.is_reached:
            detail = f"The service has reached its cap of ${cap.usd:g} a day, which resets at 00:00 UTC."
            raise HTTPException(429, detail, {"retry-after": str(cap.seconds_left())})
        if self.scheduler.queue_length() + self._admitting >= self._max_queue:
            raise HTTPException(429, f"The queue is at its limit of {self._max_queue:,} runs.", {"retry-after": "1"})
        self._admitting += 1
        try:
            yield
        finally:
            self._admitting -= 1

    async def read[T](self, function: Callable[..., T], /, *arguments: Any) -> T:
        """Call a function that reads the store, in a thread."""
        async with self._read_slots:
            return await in_thread(function, *arguments)
