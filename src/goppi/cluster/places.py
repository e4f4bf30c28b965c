"""Where the parts of a cluster find each other."""

import logging
from functools import cache

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from goppi.core.errors import SetupError
from goppi.core.values import digest
from goppi.store.base import Store
from goppi.store.postgres.store import PostgresStore

# In an outage, the last two would warn of every retry of every run's heartbeat.
_CORE_LOG = (
    "error,temporalio_sdk_core=warn,temporalio_client::retry=error,"
    "temporalio_sdk_core::worker::activities::activity_heartbeat_manager=error"
)


def shared(store: Store) -> PostgresStore:
    if not isinstance(store, PostgresStore):
        raise SetupError(
            f"Temporal needs a store that every machine can reach, and {store.location} is SQLite. "
            "Set GOPPI_STORE, or --store, to a postgresql:// URL."
        )
    return store


def task_queue(store: PostgresStore, agent: str) -> str:
    """One for each agent and store, so that a worker is only ever given a run that it can advance."""
    return f"goppi.{agent}.{digest([store.identity, 'queue'])[:8]}"


def news_channel(store: PostgresStore) -> str:
    """Any role in the database may listen to a channel, so only those that can read the store learn its name."""
    return f"goppi_{digest([store.identity, 'news'])[:32]}"


async def connect(address: str, namespace: str | None) -> Client:
    """TLS and the API key come from where Temporal's own tools look: `TEMPORAL_*` variables and temporal.toml."""
    try:
        config = ClientConfig.load_client_connect_config()
    except (RuntimeError, OSError) as error:
        raise SetupError(f"Temporal's client configuration cannot be used: {error}") from None
    config["target_host"], config["namespace"] = address, namespace or config.get("namespace") or "default"
    try:
        client = await Client.connect(**config, runtime=_runtime())
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    except (RuntimeError, ValueError, RPCError) as error:
        raise SetupError(f"Cannot use Temporal at {address}: {error}") from None
    return client


@cache
def _runtime() -> Runtime:
    """Temporal's core would otherwise print past the log, and in colour."""
    forwarded = LoggingConfig(_CORE_LOG, LogForwardingConfig(logging.getLogger("temporalio")))
    return Runtime(telemetry=TelemetryConfig(logging=forwarded))
