"""What every transport does: it sends a request's bytes, and passes on the response's status, headers and bytes.

Retries, pacing and reading the stream are not its job, so they work in the same way for all transports.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from goppi.claude.models import BEDROCK, CLAUDE, FOUNDRY, VERTEX, Platform
from goppi.claude.repairs import extras
from goppi.claude.stream import Reader
from goppi.core.entries import Extra

LINGER_SECONDS = 1  # After message_stop, wait this long for the body to end, so that the connection can be reused.
PROXY_REFUSALS = (401, 403, 407)  # If a proxy responds to CONNECT with one of these, a retry will not help.
_SHORTEST_SECRET = 12  # Shorter ones are not redacted, because a placeholder such as "test" is also an ordinary word.
# The SDK's clients named AWS and GoogleCloud are not here, because they reach the whole Claude API.
_CLOUD_CLIENTS = {
    "AsyncAnthropicBedrock": BEDROCK,
    "AsyncAnthropicBedrockMantle": BEDROCK,
    "AsyncAnthropicVertex": VERTEX,
    "AsyncAnthropicFoundry": FOUNDRY,
}


class Transport(ABC):
    secrets: tuple[str, ...] = ()
    platform: Platform = CLAUDE
    regional = False  # Requests go to one of Vertex's regions, which cost more than its global endpoint.
    first_party = True  # False for the clouds, which lack some of the Claude API's features.
    has_cache = True  # False for a replay, whose token counts come from the recorded run.

    @cached_property
    def account(self) -> Hashable:
        """A key that is equal for transports that share a prompt cache and rate limits."""
        return object()

    @abstractmethod
    async def send(self, body: list[bytes], betas: str, reader: Reader) -> None:
        """Make one attempt and pass the response to `reader`. Raise `Failure` if the connection fails."""

    def refused_extras(self, subjects: tuple[str, ...]) -> set[Extra]:
        """The extras that the API has recently refused for this account and any of these models or setups."""
        return extras.remembered(self.account, subjects)

    def has_paused(self, run_id: str, call_id: str, measured: bool) -> bool:
        """Whether a call's result comes after a pause. A replay takes no time, so it goes by its recording."""
        return measured

    def redact(self, value: Any) -> Any:
        """A JSON value without this transport's credentials."""
        if isinstance(value, str):
            for secret in self.secrets:
                if len(secret) >= _SHORTEST_SECRET:
                    value = value.replace(secret, "[redacted]")
        elif isinstance(value, list):
            return [self.redact(item) for item in value]
        elif isinstance(value, dict):
            return {key: self.redact(item) for key, item in value.items()}
        return value


def platform_of(client: object) -> Platform:
    """Where `client=` sends its requests. We compare class names, because importing the SDK takes seconds."""
    if isinstance(client, Transport):
        return client.platform
    names = (kind.__name__ for kind in type(client).__mro__)
    return next((_CLOUD_CLIENTS[name] for name in names if name in _CLOUD_CLIENTS), CLAUDE)


def is_cloud(client: object) -> bool:
    return platform_of(client) is not CLAUDE
