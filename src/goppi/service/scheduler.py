"""Schedulers decide when and where a due run is advanced. `goppi.cluster` has the one for many machines.

Only the store says whether a run is due. So it is harmless to schedule a run twice, or when it has nothing to do. And
if the scheduling of a run is lost, the next sweep of `Runner.due_runs` finds the run.
"""

import asyncio
import logging
from collections import OrderedDict
from contextvars import Context
from typing import Protocol

from goppi.core.errors import Conflict, StoreError
from goppi.service.limits import CONCURRENCY, check_count
from goppi.service.runner import Runner, is_service_run

log = logging.getLogger("goppi")
SWEEP_SECONDS = 1.0


class Scheduler(Protocol):
    async def start(self, runner: Runner) -> None:
        """From now on, make sure that each of `runner.due_runs()` is advanced."""

    async def drain(self, seconds: float) -> None:
        """Start no more runs. A run that this process still advances after `seconds` is interrupted."""

    async def schedule(self, run_id: str, agent: str) -> None:
        """Queue a stored run. If it is being advanced now, queue it again afterwards. This never raises."""

    def withdraw(self, run_id: str) -> None:
        """Take a cancelled run out of the queue."""

    def queue_length(self) -> int:
        """How many runs are queued, at the last count."""

    def has_run(self, run_id: str) -> bool:
        """Whether the run is queued or being advanced in this process."""


class LocalScheduler:
    """The scheduler for one machine. It has a queue, and a task for each run that is being advanced."""

    def __init__(self, concurrency: int = CONCURRENCY) -> None:
        self._concurrency = check_count("concurrency", concurrency)
        self._queue: OrderedDict[str, str] = OrderedDict()  # The agent of each queued run, oldest first.
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._scheduled_again: set[str] = set()  # These runs were scheduled while they were being advanced.
        self._sweep_task: asyncio.Task[None] | None = None  # It is None before the start, and once a drain has begun.

    async def start(self, runner: Runner) -> None:
        self._runner = runner
        self._sweep_task = asyncio.create_task(self._keep_sweeping())

    async def drain(self, seconds: float) -> None:
        """Runs have half of the time to finish, and the other half to reach the end of a step."""
        if self._sweep_task:
            self._sweep_task.cancel()
        self._sweep_task = None
        try:
            await self._wait_for_tasks(seconds / 2)
            self._runner.halt_runs()
            await self._wait_for_tasks(seconds / 2)
        finally:
            for task in self._tasks.values():
                task.cancel()
            await self._wait_for_tasks(None)

    async def schedule(self, run_id: str, agent: str) -> None:
        if run_id in self._tasks:
            self._scheduled_again.add(run_id)
        else:
            self._queue[run_id] = agent
            self._start_tasks()

    def withdraw(self, run_id: str) -> None:
        self._queue.pop(run_id, None)

    def queue_length(self) -> int:
        waiting_for_memory = self._runner.memory.waiting if self._tasks else 0
        return len(self._queue) + waiting_for_memory

    def has_run(self, run_id: str) -> bool:
        return run_id in self._tasks or run_id in self._queue

    def _start_tasks(self) -> None:
        while self._queue and len(self._tasks) < self._concurrency and self._sweep_task:
            run_id, agent = self._queue.popitem(last=False)
            # The context is new, because a run must not see the variables of the request that happened to start it.
            self._tasks[run_id] = asyncio.create_task(self._advance(run_id, agent), context=Context())

    async def _advance(self, run_id: str, agent: str) -> None:
        try:
            await self._runner.advance(run_id, agent)
        except Conflict:
            pass  # Another holder advances the run. If that one dies, a sweep finds the run.
        except StoreError as error:
            log.error("Run %s goes on once the store works again: %s", run_id, error)
        finally:
            del self._tasks[run_id]
            if run_id in self._scheduled_again:
                self._scheduled_again.remove(run_id)
                self._queue[run_id] = agent
        self._start_tasks()

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                await self._sweep()
            except StoreError as error:
                log.error("Cannot look for runs to continue: %s", error)
            self._start_tasks()
            await asyncio.sleep(SWEEP_SECONDS)

    async def _sweep(self) -> None:
        """Find the runs that a crash left behind, and those that other processes have decided or cancelled."""
        queued_before = set(self._queue)  # A run that is queued during the query may be missing from its result.
        due = await self._runner.due_runs()
        for run_id in queued_before - due.keys():
            if is_service_run(run_id):
                self.withdraw(run_id)
        for run_id, agent in due.items():
            if run_id not in self._tasks:
                self._queue[run_id] = agent

    async def _wait_for_tasks(self, seconds: float | None) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=seconds)
