"""What the service and the workers share of Temporal: the client, the task queues and the workflow.

Temporal knows only a run's id, and that the run is to be advanced. A workflow is open only while its run has work to
do. So a run that waits for a person costs Temporal nothing, and it is always safe to start a run's workflow unless it
is open already.
"""

import logging
from datetime import timedelta
from functools import cache

from temporalio import workflow
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from goppi.core.errors import SetupError
from goppi.core.values import digest
from goppi.store.base import Store
from goppi.store.postgres.store import PostgresStore

# Temporal stores these three names, so they must never change.
WORKFLOW = "goppi.run"
ADVANCE = "goppi.advance"
WAKE = "wake"
# A silent worker loses its runs after this time. A frozen worker may also be given the next attempt, so some runs wait
# twice as long.
HEARTBEAT_TIMEOUT = timedelta(seconds=10)
TASK_TIMEOUT = timedelta(seconds=5)  # How long a silent worker can delay a step of the workflow itself.
_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=4))
_NO_LIMIT = timedelta(days=365)  # Temporal requires a timeout, but a run has limits of its own.
# The last two modules log only errors. During an outage, they would warn of every retry of every run's heartbeat.
_CORE_LOG = (
    "error,temporalio_sdk_core=warn,temporalio_client::retry=error,"
    "temporalio_sdk_core::worker::activities::activity_heartbeat_manager=error"
)


def require_postgres(store: Store) -> PostgresStore:
    if not isinstance(store, PostgresStore):
        raise SetupError(
            f"Temporal needs a store that every machine can reach, and {store.location} is SQLite. "
            "Set GOPPI_STORE, or --store, to a postgresql:// URL."
        )
    return store


def task_queue(store: PostgresStore, agent: str) -> str:
    """Each agent of each store has its own queue, so that a worker gets only runs that it can advance."""
    return f"goppi.{agent}.{digest([store.identity, 'queue'])[:8]}"


async def connect(address: str, namespace: str | None) -> Client:
    """TLS and the API key come from where Temporal's own tools look: `TEMPORAL_*` variables and temporal.toml."""
    try:
        config = ClientConfig.load_client_connect_config()
    except (RuntimeError, OSError) as error:
        raise SetupError(f"Temporal's client configuration cannot be used: {error}") from None
    config["target_host"] = address
    config["namespace"] = namespace or config.get("namespace") or "default"
    try:
        client = await Client.connect(**config, runtime=_runtime())
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    except (RuntimeError, ValueError, RPCError) as error:
        raise SetupError(f"Cannot use Temporal at {address}: {error}") from None
    return client


@cache
def _runtime() -> Runtime:
    """Send the messages of Temporal's core to Python's logging. By default it prints them itself, in colour."""
    forwarded = LoggingConfig(_CORE_LOG, LogForwardingConfig(logging.getLogger("temporalio")))
    return Runtime(telemetry=TelemetryConfig(logging=forwarded))


@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        activation = 0
        self._woken = True
        while self._woken:
            self._woken = False
            # This number orders the attempts. It comes from the server's clock, so it also rises between workflows.
            activation = max(activation + 1, workflow.time_ns() // 1000)
            await workflow.execute_activity(
                ADVANCE,
                args=(run_id, activation),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                start_to_close_timeout=_NO_LIMIT,
                retry_policy=_RETRIES,
            )
