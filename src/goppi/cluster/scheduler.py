"""The service's side of a cluster. It tells Temporal which runs are due."""

import asyncio
import logging
import math
import time
from contextlib import ExitStack, suppress
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from goppi.cluster import feed
from goppi.cluster.temporal import TASK_TIMEOUT, WAKE, WORKFLOW, connect, require_postgres, task_queue
from goppi.core.errors import StoreError
from goppi.service.feed import News
from goppi.service.runner import Runner

log = logging.getLogger("goppi")
_SWEEP_SECONDS = 1
_MAX_RUNS_PER_SWEEP = 25  # A sweep must not add much load to a Temporal server that is behind already.
_REMIND_SECONDS = 15  # Temporal is told again of a run that stays due for this long, as in a long queue.
_WARN_AGAIN_SECONDS = 60
_RPC_TIMEOUT = timedelta(seconds=5)


class TemporalScheduler:
    """Give it to `create_app(scheduler=)`, and `goppi worker` processes advance the runs.

    A run is stored first, and Temporal is told afterwards, which can fail. So a sweep finds each run that is still
    due. That includes the runs whose calls were decided outside the service.
    """

    def __init__(self, address: str, *, namespace: str | None = None) -> None:
        self._address = address
        self._namespace = namespace
        self._told_at: dict[str, float] = {}  # When Temporal was told of each run that no worker has advanced since.
        self._warned_at: dict[str, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._background = ExitStack()
        self._queue_length = 0

    async def start(self, runner: Runner) -> None:
        self._runner = runner
        self._store = require_postgres(runner.store)
        self._client = await connect(self._address, self._namespace)
        self._background.enter_context(feed.receiving(self._store, self._on_news))
        self._background.callback(asyncio.create_task(self._keep_sweeping()).cancel)

    async def drain(self, seconds: float) -> None:
        self._background.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._tasks), seconds)

    async def schedule(self, run_id: str, agent: str) -> None:
        self._queue_length += 1
        task = asyncio.create_task(self._tell_temporal(run_id, agent))  # The caller need not wait for Temporal.
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def withdraw(self, run_id: str) -> None:
        """There is nothing to do, because the next sweep counts the queue again."""

    def queue_length(self) -> int:
        return self._queue_length

    def has_run(self, run_id: str) -> bool:
        return False

    def _on_news(self, run_id: str, news: News) -> None:
        self._told_at.pop(run_id, None)
        self._runner.feed.deliver(run_id, news)

    async def _tell_temporal(self, run_id: str, agent: str, *, is_reminder: bool = False) -> None:
        """A reminder sends no signal, so it adds nothing to the history of a workflow that is open."""
        self._told_at[run_id] = time.monotonic()
        queue = task_queue(self._store, agent)
        try:
            await self._client.start_workflow(
                WORKFLOW,
                run_id,
                id=f"{queue}.{run_id}",
                task_queue=queue,
                task_timeout=TASK_TIMEOUT,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=None if is_reminder else WAKE,
                rpc_timeout=_RPC_TIMEOUT,
            )
        except RPCError as error:
            self._told_at.pop(run_id, None)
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
        due = await self._runner.due_runs()
        self._queue_length = len(due)
        long_ago = time.monotonic() - _REMIND_SECONDS
        told_at = {run_id: at for run_id, at in self._told_at.items() if run_id in due or at > long_ago}
        self._told_at = told_at
        untold = [run_id for run_id in due if run_id not in told_at]
        stale = sorted((run_id for run_id, at in told_at.items() if at <= long_ago), key=told_at.__getitem__)
        chosen = (untold + stale)[:_MAX_RUNS_PER_SWEEP]
        await asyncio.gather(
            *(self._tell_temporal(run_id, due[run_id], is_reminder=run_id in told_at) for run_id in chosen)
        )
        for agent in {due[run_id] for run_id in stale}:
            if self._may_warn(f"agent {agent}") and not await self._has_workers(agent):
                log.warning("No worker serves the agent %s, so its runs stay queued. Start `goppi worker`.", agent)

    async def _has_workers(self, agent: str) -> bool:
        request = DescribeTaskQueueRequest(
            namespace=self._client.namespace,
            task_queue=TaskQueue(name=task_queue(self._store, agent)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,  # Even a full worker polls for these tasks.
        )
        response = await self._client.workflow_service.describe_task_queue(request, timeout=_RPC_TIMEOUT)
        return bool(response.pollers)

    def _may_warn(self, topic: str) -> bool:
        now = time.monotonic()
        if now - self._warned_at.get(topic, -math.inf) <= _WARN_AGAIN_SECONDS:
            return False
        self._warned_at[topic] = now
        return True
