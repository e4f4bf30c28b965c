"""Transports carry a request's bytes to the API. `connect` chooses one from an agent's options."""

import os
from collections.abc import Mapping

from goppi.claude.headers import checked_headers, environment_headers, merged
from goppi.claude.transports.base import Transport
from goppi.core.errors import SetupError
lazy from goppi.claude.transports.http import HttpTransport
lazy from goppi.claude.transports.sdk import SdkTransport


def connect(
    client: object, base_url: str | None, api_key: str | None, headers: Mapping[str, str] | None = None
) -> Transport:
    """Each transport is imported only when it is used, because aiohttp and the SDK are both slow to import."""
    headers = checked_headers(headers)
    if isinstance(client, Transport):
        return client
    if client is not None:
        return SdkTransport(client, headers)  # The client has read ANTHROPIC_CUSTOM_HEADERS itself.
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
