"""The worker's side: advance the runs that Temporal hands over, and keep telling it so."""

import asyncio
import logging
from collections.abc import Callable
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

from goppi.cluster import news, places
from goppi.cluster.workflow import ADVANCE, RunWorkflow
from goppi.core.errors import Conflict, StoreError
from goppi.core.state import INTERRUPTED
from goppi.service.runner import Runner
from goppi.store.base import fence

log = logging.getLogger("goppi")
_HEARTBEAT = timedelta(seconds=2)
_WORKFLOW_TASKS = 4  # With many, a slow server lets them all time out, and doing them again keeps it slow.
_AT_ONCE = timedelta(milliseconds=100)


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
    """After `stop`, each run is handed over at its next step, or wherever it is after `drain_seconds`."""
    store = places.shared(runner.store)
    client = await places.connect(address, namespace)
    await runner.open()
    try:
        with news.sending(store) as runner.feed.relay:
            async with asyncio.TaskGroup() as tasks:
                workers = [_worker(client, runner, name, concurrency, drain_seconds) for name in runner.agents]
                for worker in workers:
                    tasks.create_task(worker.run())
                on_ready()
                await stop.wait()
                for worker in workers:
                    tasks.create_task(worker.shutdown())
                runner.wind_down()
    finally:
        await runner.close()


def _worker(client: Client, runner: Runner, agent: str, concurrency: int, drain_seconds: float) -> Worker:
    @activity.defn(name=ADVANCE)
    async def advance(run_id: str, activation: int) -> None:
        # Temporal's own order decides who holds the run. A count of claims would let a thawed worker take it back.
        fence.set((activation, activity.info().attempt))
        beating = asyncio.create_task(_keep_beating())
        try:
            await _advance(runner, run_id, agent)
        finally:
            beating.cancel()

    return Worker(
        client,
        task_queue=places.task_queue(places.shared(runner.store), agent),
        workflows=[RunWorkflow],
        activities=[advance],
        max_concurrent_activities=concurrency,
        # A frozen worker swallows one task for each of its open polls, and each that is routed to its cache.
        max_concurrent_activity_task_polls=1,
        max_cached_workflows=0,
        max_concurrent_workflow_tasks=_WORKFLOW_TASKS,
        max_heartbeat_throttle_interval=_HEARTBEAT,
        graceful_shutdown_timeout=timedelta(seconds=drain_seconds),
    )


async def _advance(runner: Runner, run_id: str, agent: str) -> None:
    try:
        run = await runner.advance(run_id, agent)
    except asyncio.CancelledError:  # We are shutting down, or Temporal has given up on us.
        raise _try_again("interrupted", _AT_ONCE) from None
    except Exception as error:
        is_expected = isinstance(error, Conflict | StoreError)
        log.warning("Run %s goes back to Temporal: %s", run_id, error, exc_info=not is_expected)
        raise _try_again(type(error).__name__) from None
    if run and run.reason == INTERRUPTED.reason:
        raise _try_again("interrupted", _AT_ONCE)


def _try_again(why: str, delay: timedelta | None = None) -> ApplicationError:
    """Temporal stores a failure, so it is given one word: an error's message may quote a prompt or a password."""
    return ApplicationError(why, next_retry_delay=delay, category=ApplicationErrorCategory.BENIGN)


async def _keep_beating() -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT.total_seconds())
        activity.heartbeat()
