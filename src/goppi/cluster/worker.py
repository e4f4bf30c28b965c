"""The worker's side of a cluster. It advances the runs that Temporal gives it, and sends heartbeats meanwhile."""

import asyncio
import logging
from collections.abc import Callable
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

from goppi.cluster import feed
from goppi.cluster.temporal import ADVANCE, RunWorkflow, connect, require_postgres, task_queue
from goppi.core.errors import Conflict, StoreError
from goppi.core.state import INTERRUPTED
from goppi.service.runner import Runner
from goppi.store.base import fence

log = logging.getLogger("goppi")
_HEARTBEAT = timedelta(seconds=2)
# With many workflow tasks at once, a slow server lets them all time out, and repeating them keeps it slow.
_MAX_WORKFLOW_TASKS = 4
_SHORT_DELAY = timedelta(milliseconds=100)


async def work(
    runner: Runner,
    address: str,
    *,
    namespace: str | None,
    concurrency: int,
    drain_seconds: float,
    on_ready: Callable[[], object],
    stop: asyncio.Event,
) -> None:
    """Work until `stop` is set. Each run then goes back to Temporal at its next step, or after `drain_seconds`."""
    store = require_postgres(runner.store)
    client = await connect(address, namespace)
    await runner.open()
    try:
        with feed.sending(store) as runner.feed.relay:
            async with asyncio.TaskGroup() as tasks:
                workers = [_worker(client, runner, name, concurrency, drain_seconds) for name in runner.agents]
                for worker in workers:
                    tasks.create_task(worker.run())
                on_ready()
                await stop.wait()
                for worker in workers:
                    tasks.create_task(worker.shutdown())
                runner.halt_runs()
    finally:
        await runner.close()


def _worker(client: Client, runner: Runner, agent: str, concurrency: int, drain_seconds: float) -> Worker:
    @activity.defn(name=ADVANCE)
    async def advance(run_id: str, activation: int) -> None:
        # Temporal's order of attempts decides who may claim the run. If the latest claim won instead, a worker that
        # had been frozen could take the run back.
        fence.set((activation, activity.info().attempt))
        heartbeats = asyncio.create_task(_send_heartbeats())
        try:
            await _advance(runner, run_id, agent)
        finally:
            heartbeats.cancel()

    return Worker(
        client,
        task_queue=task_queue(require_postgres(runner.store), agent),
        workflows=[RunWorkflow],
        activities=[advance],
        max_concurrent_activities=concurrency,
        # A frozen worker delays one task for each of its open polls, and every task of a workflow that it caches.
        max_concurrent_activity_task_polls=1,
        max_cached_workflows=0,
        max_concurrent_workflow_tasks=_MAX_WORKFLOW_TASKS,
        max_heartbeat_throttle_interval=_HEARTBEAT,
        graceful_shutdown_timeout=timedelta(seconds=drain_seconds),
    )


async def _advance(runner: Runner, run_id: str, agent: str) -> None:
    try:
        run = await runner.advance(run_id, agent)
    except asyncio.CancelledError:  # The worker is shutting down, or Temporal has timed this attempt out.
        raise _try_again("interrupted", _SHORT_DELAY) from None
    except Exception as error:
        is_expected = isinstance(error, Conflict | StoreError)
        log.warning("Run %s goes back to Temporal: %s", run_id, error, exc_info=not is_expected)
        raise _try_again(type(error).__name__) from None
    if run and run.reason == INTERRUPTED.reason:
        raise _try_again("interrupted", _SHORT_DELAY)


def _try_again(why: str, delay: timedelta | None = None) -> ApplicationError:
    """Temporal stores each failure. It gets only one word, because a message may quote a prompt or a password."""
    return ApplicationError(why, next_retry_delay=delay, category=ApplicationErrorCategory.BENIGN)


async def _send_heartbeats() -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT.total_seconds())
        activity.heartbeat()
