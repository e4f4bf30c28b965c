"""How a request travels: bytes in; status, headers and bytes out. All logic sits above, once."""

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from goppi.claude.platforms import CLAUDE, Platform
from goppi.claude.stream import Reader
from goppi.core.errors import SetupError

LINGER_SECONDS = 1  # For the end of the body after message_stop, so that the connection can be kept.
PROXY_REFUSALS = (401, 403, 407)  # Answers to CONNECT that waiting does not change.
_SHORTEST_SECRET = 12  # A placeholder such as "test" is also an ordinary word.


class Transport(ABC):
    secrets: tuple[str, ...] = ()
    platform: Platform = CLAUDE
    first_party = True  # The clouds lack some of the Claude API's features.
    has_cache = True  # A replay has none: its counts are those of the recorded run.

    @cached_property
    def account(self) -> Hashable:
        """Equal for transports that share a prompt cache and rate limits."""
        return object()

    @abstractmethod
    async def send(self, body: list[bytes], betas: str, reader: Reader) -> None:
        """Make one attempt and pass the response to `reader`. Raise `Failure` if the connection fails."""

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


def is_cloud(client: object) -> bool:
    """By name, since importing the SDK takes seconds."""
    return any(kind.__name__.endswith(("Bedrock", "Vertex", "Foundry")) for kind in type(client).__mro__)


def connect(client: object, base_url: str | None, api_key: str | None) -> Transport:
    """Each transport is imported only when it is used: both stand on slow imports."""
    if isinstance(client, Transport):
        return client
    if client is not None:
        from goppi.claude.sdk import SdkTransport

        return SdkTransport(client)
    from goppi.claude.http import HttpTransport

    if api_key is None:
        api_key = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN") or ""
    if not isinstance(api_key, str):
        raise SetupError(f"api_key= takes text, not {type(api_key).__name__}.")
    api_key = api_key.strip()
    if not api_key:
        raise SetupError("No API key: set ANTHROPIC_API_KEY, or pass api_key= or client= to the Agent.")
    if not (api_key.isascii() and api_key.isprintable()):
        raise SetupError("The API key has a character that no key has; copy it again.")
    return HttpTransport(base_url or os.environ.get("ANTHROPIC_BASE_URL") or "https://api.anthropic.com", api_key)
