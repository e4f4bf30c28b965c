"""The service's side: tell Temporal which runs are due."""

import asyncio
import logging
import math
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from goppi.cluster import news, places
from goppi.cluster.workflow import TASK_TIMEOUT, WAKE, WORKFLOW
from goppi.core.errors import StoreError
from goppi.service.runner import Runner
from goppi.service.scheduling import News, OnNews

log = logging.getLogger("goppi")
_SWEEP_SECONDS = 1
_MOST_IN_A_SWEEP = 25  # So that the sweep never adds much to the load of a Temporal that is behind.
_REMIND_SECONDS = 15  # For a run that stays due, as in a long queue.
_WARN_AGAIN_SECONDS = 60
_RPC_TIMEOUT = timedelta(seconds=5)


class TemporalScheduler:
    """Give it to `create_app(scheduler=)`, and `goppi worker` processes advance the runs.

    A run is stored first and Temporal is told afterwards, which can fail. The sweep finds each run that is still
    due, and so also those that were decided outside the service.
    """

    def __init__(self, address: str, *, namespace: str | None = None) -> None:
        self._address, self._namespace = address, namespace
        self._told: dict[str, float] = {}  # When Temporal was told of each run that no worker has had since.
        self._warned: dict[str, float] = {}
        self._telling: set[asyncio.Task[None]] = set()
        self._started = ExitStack()
        self._queued = 0

    async def start(self, runner: Runner) -> None:
        self._runner, self._store = runner, places.shared(runner.store)
        self._client = await places.connect(self._address, self._namespace)
        self._started.enter_context(news.receiving(self._store, self._hear))
        self._started.callback(asyncio.create_task(self._keep_sweeping()).cancel)

    async def drain(self, seconds: float) -> None:
        self._started.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._telling), seconds)

    async def schedule(self, run_id: str, agent: str) -> None:
        self._queued += 1
        task = asyncio.create_task(self._tell(run_id, agent))  # The caller need not wait for Temporal.
        self._telling.add(task)
        task.add_done_callback(self._telling.discard)

    def withdraw(self, run_id: str) -> None:
        """The next sweep counts the queue afresh."""

    def queue_length(self) -> int:
        return self._queued

    def has(self, run_id: str) -> bool:
        return False

    def listening(self, run_id: str, on_news: OnNews) -> AbstractContextManager[object]:
        return self._runner.feed.listening(run_id, on_news)

    def _hear(self, run_id: str, heard: News) -> None:
        self._told.pop(run_id, None)
        self._runner.feed.publish(run_id, heard)

    async def _tell(self, run_id: str, agent: str, *, reminder: bool = False) -> None:
        """A reminder has no signal, and so adds nothing to the history of a workflow that is open."""
        self._told[run_id] = time.monotonic()
        queue = places.task_queue(self._store, agent)
        try:
            await self._client.start_workflow(
                WORKFLOW,
                run_id,
                id=f"{queue}.{run_id}",
                task_queue=queue,
                task_timeout=TASK_TIMEOUT,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=None if reminder else WAKE,
                rpc_timeout=_RPC_TIMEOUT,
            )
        except RPCError as error:
            self._told.pop(run_id, None)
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
        due, long_ago = dict(await self._runner.due()), time.monotonic() - _REMIND_SECONDS
        self._queued = len(due)
        self._told = told = {run_id: at for run_id, at in self._told.items() if run_id in due or at > long_ago}
        untold = [run_id for run_id in due if run_id not in told]
        stale = sorted((run_id for run_id, at in told.items() if at <= long_ago), key=told.__getitem__)
        chosen = (untold + stale)[:_MOST_IN_A_SWEEP]
        await asyncio.gather(*(self._tell(run_id, due[run_id], reminder=run_id in told) for run_id in chosen))
        for agent in {due[run_id] for run_id in stale}:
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
