"""The service's side: tell Temporal which runs are due."""

import asyncio
import logging
import math
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import timedelta
from typing import NamedTuple

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from goppi.cluster import news, places
from goppi.cluster.workflow import TASK_TIMEOUT, WAKE, WORKFLOW
from goppi.core.errors import StoreError
from goppi.service.runner import Runner
from goppi.service.scheduling import OnNews

log = logging.getLogger("goppi")
_SWEEP_SECONDS = 1
_MOST_IN_A_SWEEP = 100
_LONGEST_PAUSE = 16  # Seconds between reminders of a run that stays due, as in a long queue.
_WARN_AGAIN_SECONDS = 60
_RPC_TIMEOUT = timedelta(seconds=5)


class _Reminder(NamedTuple):
    at: float
    pause: float

    def next(self) -> "_Reminder":
        return _Reminder(time.monotonic() + self.pause, min(2 * self.pause, _LONGEST_PAUSE))


_AT_ONCE = _Reminder(-math.inf, _SWEEP_SECONDS)


class TemporalScheduler:
    """Give it to `create_app(scheduler=)`, and `goppi worker` processes advance the runs.

    A run is stored first and Temporal is told afterwards, which can fail. The sweep finds each run that is still
    due, and so also those that were decided outside the service.
    """

    def __init__(self, address: str, *, namespace: str | None = None) -> None:
        self._address, self._namespace = address, namespace
        self._reminders: dict[str, _Reminder] = {}
        self._warned: dict[str, float] = {}
        self._telling: set[asyncio.Task[None]] = set()
        self._started = ExitStack()
        self._queued = 0

    async def start(self, runner: Runner) -> None:
        self._runner, self._store = runner, places.shared(runner.store)
        self._client = await places.connect(self._address, self._namespace)
        self._started.enter_context(news.receiving(self._store, runner.feed.publish))
        self._started.callback(asyncio.create_task(self._keep_sweeping()).cancel)

    async def drain(self, seconds: float) -> None:
        self._started.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._telling), seconds)

    async def schedule(self, run_id: str, agent: str) -> None:
        self._queued += 1
        self._reminders[run_id] = _AT_ONCE.next()
        task = asyncio.create_task(self._tell(run_id, agent, WAKE))  # The caller need not wait for Temporal.
        self._telling.add(task)
        task.add_done_callback(self._telling.discard)

    def queue_length(self) -> int:
        return self._queued

    def has(self, run_id: str) -> bool:
        return False

    def listening(self, run_id: str, on_news: OnNews) -> AbstractContextManager[object]:
        return self._runner.feed.listening(run_id, on_news)

    async def _tell(self, run_id: str, agent: str, signal: str | None) -> None:
        """Without a signal, this adds nothing to the history of a workflow that is open."""
        queue = places.task_queue(self._store, agent)
        try:
            await self._client.start_workflow(
                WORKFLOW,
                run_id,
                id=f"{queue}.{run_id}",
                task_queue=queue,
                task_timeout=TASK_TIMEOUT,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=signal,
                rpc_timeout=_RPC_TIMEOUT,
            )
        except RPCError as error:
            if self._may_warn("temporal"):
                log.warning("Temporal takes no runs just now (%s). They are stored, and go on once it does.", error)

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                await self._sweep()
            except (StoreError, RPCError) as error:
                if self._may_warn("sweep"):
                    log.warning("Cannot look for runs to continue: %s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _sweep(self) -> None:
        due, now = dict(await self._runner.due()), time.monotonic()
        kept = {run_id: reminder for run_id, reminder in self._reminders.items() if run_id in due or reminder.at > now}
        self._queued, self._reminders = len(due), dict.fromkeys(due, _AT_ONCE) | kept
        reminders = self._reminders
        overdue = sorted((run_id for run_id in due if reminders[run_id].at <= now), key=reminders.__getitem__)
        for run_id in (overdue := overdue[:_MOST_IN_A_SWEEP]):
            reminders[run_id] = reminders[run_id].next()
        await asyncio.gather(*(self._tell(run_id, due[run_id], None) for run_id in overdue))
        for agent in {due[run_id] for run_id in overdue if reminders[run_id].pause == _LONGEST_PAUSE}:
            if self._may_warn(f"agent {agent}") and not await self._has_workers(agent):
                log.warning("No worker serves the agent %s, so its runs stay queued. Start `goppi worker`.", agent)

    async def _has_workers(self, agent: str) -> bool:
        request = DescribeTaskQueueRequest(
            namespace=self._client.namespace,
            task_queue=TaskQueue(name=places.task_queue(self._store, agent)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,  # A full worker still polls for these.
        )
        return bool((await self._client.workflow_service.describe_task_queue(request, timeout=_RPC_TIMEOUT)).pollers)

    def _may_warn(self, about: str) -> bool:
        if may := (now := time.monotonic()) - self._warned.get(about, -math.inf) > _WARN_AGAIN_SECONDS:
            self._warned[about] = now
        return may
