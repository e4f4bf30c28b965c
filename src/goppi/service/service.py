"""The running service: its start, its drain, and what it takes on."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any, TypeVar

from fastapi import HTTPException

from goppi.core.entries import Started
from goppi.core.errors import SetupError
from goppi.runtime.threads import in_thread
from goppi.service import served
from goppi.service.bodies import Bodies
from goppi.service.following import Audience, Follower
from goppi.service.runner import Runner
from goppi.service.scheduling import Scheduler
from goppi.store.trees import started_of

MAX_QUEUE = 1000
DRAIN_SECONDS = 20.0
_STORING_AT_ONCE = 32
_READING_AT_ONCE = 8  # More would only wait for a connection, and each read may have a large run in memory.
T = TypeVar("T")


class Service:
    def __init__(self, runner: Runner, scheduler: Scheduler, *, max_queue: int, max_body_bytes: int) -> None:
        for name, value in (("max_queue", max_queue), ("max_body_bytes", max_body_bytes)):
            if type(value) is not int or value < 1:
                raise SetupError(f"{name}={value!r}: give a whole number above zero")
        self.runner, self.scheduler, self.store = runner, scheduler, runner.store
        self.max_queue, self.max_body_bytes = max_queue, max_body_bytes
        self.draining = self.drained = False
        self._starting: asyncio.Task[None] | None = None
        self._admitting = 0
        self._make_loop_bound()

    async def start(self) -> None:
        """Once for each event loop. Every request calls it, since a mounted app is never told that it has started."""
        task = self._starting
        if not task or task.get_loop() is not asyncio.get_running_loop():
            task = self._starting = asyncio.create_task(self._start(), context=Context())
        try:
            await asyncio.shield(task)
        except Exception:
            self._starting = None
            raise

    async def drain(self, seconds: float) -> None:
        """Refuse new work, let runs finish or stop them at a safe point, and end all streams."""
        if self.draining:
            return
        self.draining = True
        try:
            await self.scheduler.drain(seconds)
        finally:
            self.drained = True
            for follower in self._audience.followers:
                follower.wake()
            await self.runner.close()

    def reset(self) -> None:
        """So that a service that has drained can be started again."""
        if self.drained:
            self.draining, self.drained, self._starting = False, False, None

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Holds a place in the queue while a run is being stored."""
        if self.draining:
            raise HTTPException(503, "The service is shutting down.", {"retry-after": "1"})
        if (cap := self.runner.cap) and cap.is_reached:
            detail = f"The service has reached its cap of ${cap.usd:g} a day, which starts afresh at 00:00 UTC."
            raise HTTPException(429, detail, {"retry-after": str(cap.seconds_left())})
        if self.scheduler.queue_length() + self._admitting >= self.max_queue:
            raise HTTPException(429, f"The queue is at its limit of {self.max_queue:,} runs.", {"retry-after": "1"})
        self._admitting += 1
        try:
            yield
        finally:
            self._admitting -= 1

    @contextmanager
    def following(self, run_id: str, *, only_releases: bool = False) -> Iterator[Follower]:
        follower = Follower(self._audience, self.store, run_id, only_releases=only_releases)
        self._audience.followers.add(follower)
        try:
            with self.scheduler.listening(run_id, follower.hear):
                yield follower
        finally:
            self._audience.followers.remove(follower)
            follower.close()

    def can_advance(self, started: Started) -> bool:
        """Its own runs, and those begun elsewhere with the same agent and no deps that only their caller has."""
        if started.parent or started.kind != "agent" or not (engine := self.runner.engines.get(started.agent)):
            return False
        has_deps = not started.needs_deps or engine.make_deps is not None
        return served.is_served(started.run_id) or (has_deps and started.source in (None, engine.source))

    async def top_of(self, run_id: str) -> Started:
        started = await self.read(started_of, self.store, run_id)
        return await self.top_of(started.parent) if started.parent else started

    async def wake(self, run_id: str) -> None:
        """Have the top of this run's tree go on."""
        if self.can_advance(top := await self.top_of(run_id)):
            await self.scheduler.schedule(top.run_id, top.agent)

    async def read(self, fn: Callable[..., T], /, *args: Any) -> T:
        async with self._reading:
            return await in_thread(fn, *args)

    def _make_loop_bound(self) -> None:
        self._audience = Audience()
        self.bodies = Bodies(self.max_body_bytes)
        # Or a burst of requests would start a thread each, only for them all to queue for the store.
        self.storing = asyncio.Semaphore(_STORING_AT_ONCE)
        self._reading = asyncio.Semaphore(_READING_AT_ONCE)

    async def _start(self) -> None:
        self._make_loop_bound()
        await self.runner.open()
        try:
            await self.scheduler.start(self.runner)
        except Exception:
            await self.runner.close()
            raise
