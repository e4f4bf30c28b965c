"""The scheduler for one machine: a queue, and a task for each run in progress."""

import asyncio
import logging
from collections import OrderedDict
from contextlib import AbstractContextManager
from contextvars import Context

from goppi.core.errors import Conflict, SetupError, StoreError
from goppi.service.runner import Runner
from goppi.service.scheduling import OnNews
from goppi.service.served import is_served

log = logging.getLogger("goppi")
CONCURRENCY = 1000
SWEEP_SECONDS = 1.0


class LocalScheduler:
    def __init__(self, concurrency: int = CONCURRENCY) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise SetupError(f"concurrency={concurrency!r}: give a whole number above zero")
        self._concurrency = concurrency
        self._queue: OrderedDict[str, str] = OrderedDict()  # Agents by run, oldest first.
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._again: set[str] = set()
        self._sweeping: asyncio.Task[None] | None = None

    async def start(self, runner: Runner) -> None:
        self._runner = runner
        self._sweeping = asyncio.create_task(self._keep_sweeping())

    async def drain(self, seconds: float) -> None:
        """Runs have half of the time to finish, and the other half to reach the end of a step."""
        if self._sweeping:
            self._sweeping.cancel()
        self._sweeping = None
        try:
            await self._wait(seconds / 2)
            self._runner.wind_down()
            await self._wait(seconds / 2)
        finally:
            for task in self._tasks.values():
                task.cancel()
            await self._wait(None)

    async def schedule(self, run_id: str, agent: str) -> None:
        if run_id in self._tasks:
            self._again.add(run_id)
        else:
            self._queue[run_id] = agent
            self._fill()

    def withdraw(self, run_id: str) -> None:
        self._queue.pop(run_id, None)

    def queue_length(self) -> int:
        return len(self._queue) + (self._runner.memory.waiting if self._tasks else 0)

    def has(self, run_id: str) -> bool:
        return run_id in self._tasks or run_id in self._queue

    def listening(self, run_id: str, on_news: OnNews) -> AbstractContextManager[object]:
        return self._runner.feed.listening(run_id, on_news)

    def _fill(self) -> None:
        while self._queue and len(self._tasks) < self._concurrency and self._sweeping:
            run_id, agent = self._queue.popitem(last=False)
            # In a context of its own: a run must not see the variables of whichever request happened to start it.
            self._tasks[run_id] = asyncio.create_task(self._advance(run_id, agent), context=Context())

    async def _advance(self, run_id: str, agent: str) -> None:
        try:
            await self._runner.advance(run_id, agent)
        except Conflict:
            pass  # Its holder sees to it, or else the sweep does.
        except StoreError as error:
            log.error("Run %s goes on once the store works again: %s", run_id, error)
        finally:
            del self._tasks[run_id]
            if run_id in self._again:
                self._again.remove(run_id)
                self._queue[run_id] = agent
        self._fill()

    async def _keep_sweeping(self) -> None:
        """Finds what a crash left behind, and decisions and cancels that were made in other processes."""
        while True:
            try:
                queued, due = set(self._queue), dict(await self._runner.due())
                for run_id in filter(is_served, queued - due.keys()):
                    self.withdraw(run_id)
                self._queue.update((run_id, agent) for run_id, agent in due.items() if run_id not in self._tasks)
            except StoreError as error:
                log.error("Cannot look for runs to continue: %s", error)
            self._fill()
            await asyncio.sleep(SWEEP_SECONDS)

    async def _wait(self, seconds: float | None) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=seconds)
