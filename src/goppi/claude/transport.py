"""How a request travels: bytes in; status, headers and bytes out. All logic sits above, once."""

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

from goppi.claude import extras
from goppi.claude.headers import checked_headers, environment_headers, merged
from goppi.claude.platforms import BEDROCK, CLAUDE, FOUNDRY, VERTEX, Platform
from goppi.claude.stream import Reader
from goppi.core.entries import Extra
from goppi.core.errors import SetupError

LINGER_SECONDS = 1  # For the end of the body after message_stop, so that the connection can be kept.
PROXY_REFUSALS = (401, 403, 407)  # Answers to CONNECT that waiting does not change.
_SHORTEST_SECRET = 12  # A placeholder such as "test" is also an ordinary word.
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
    regional = False  # It goes to one of Vertex's regions, which cost more than its global endpoint.
    first_party = True  # The clouds lack some of the Claude API's features.
    has_cache = True  # A replay has none: its counts are those of the recorded run.

    @cached_property
    def account(self) -> Hashable:
        """Equal for transports that share a prompt cache and rate limits."""
        return object()

    @abstractmethod
    async def send(self, body: list[bytes], betas: str, reader: Reader) -> None:
        """Make one attempt and pass the response to `reader`. Raise `Failure` if the connection fails."""

    def refused_extras(self, subjects: tuple[str, ...]) -> set[Extra]:
        """What this account has lately been refused, for any of these models or setups."""
        return extras.remembered(self.account, subjects)

    def has_paused(self, run_id: str, call_id: str, measured: bool) -> bool:
        """Whether a call's result comes after a pause. A replay takes no time, so it answers from its recording."""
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
    """Where `client=` sends its requests. Classes are told by name, since importing the SDK takes seconds."""
    if isinstance(client, Transport):
        return client.platform
    names = (kind.__name__ for kind in type(client).__mro__)
    return next((_CLOUD_CLIENTS[name] for name in names if name in _CLOUD_CLIENTS), CLAUDE)


def is_cloud(client: object) -> bool:
    return platform_of(client) is not CLAUDE


def connect(
    client: object, base_url: str | None, api_key: str | None, headers: Mapping[str, str] | None = None
) -> Transport:
    """Each transport is imported only when it is used: both stand on slow imports."""
    headers = checked_headers(headers)
    if isinstance(client, Transport):
        return client
    if client is not None:
        from goppi.claude.sdk import SdkTransport

        return SdkTransport(client, headers)  # The client has read ANTHROPIC_CUSTOM_HEADERS itself.
    from goppi.claude.http import HttpTransport

    headers = merged(environment_headers(), headers)
    if api_key is None:
        api_key = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN") or ""
    if not isinstance(api_key, str):
        raise SetupError(f"api_key= takes text, not {type(api_key).__name__}.")
    api_key = api_key.strip()
    if not (api_key or headers.get("authorization") or headers.get("x-api-key")):
        raise SetupError("No API key: set ANTHROPIC_API_KEY, or pass api_key= or client= to the Agent.")
    if not (api_key.isascii() and api_key.isprintable()):
        raise SetupError("The API key has a character that no key has; copy it again.")
    base_url = base_url or os.environ.get("ANTHROPIC_BASE_URL") or "https://api.anthropic.com"
    return HttpTransport(base_url, api_key, headers)
