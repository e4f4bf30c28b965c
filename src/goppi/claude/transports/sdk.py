"""The transport for `client=`: any async client of the `anthropic` package, with its own credentials."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from importlib import import_module
from typing import Any

from goppi.claude.errors import Failure
from goppi.claude.headers import BETA, WORKSPACE, merged, secrets_in
from goppi.claude.models import CLAUDE, VERTEX
from goppi.claude.stream import Reader
from goppi.claude.transports.base import LINGER_SECONDS, PROXY_REFUSALS, Transport, platform_of
from goppi.core.errors import SetupError, needs_extra
from goppi.core.values import decode

with needs_extra("sdk", "client="):
    import anthropic
    import httpx2
    from anthropic._base_client import AsyncAPIClient

_CREDENTIALS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")
_EXTRAS_BY_PACKAGE = {"boto3": "bedrock", "botocore": "bedrock", "google": "vertex", "requests": "vertex"}


class SdkTransport(Transport):
    def __init__(self, client: object, headers: dict[str, str]) -> None:
        if not isinstance(client, AsyncAPIClient):
            raise SetupError(f"client= takes an async client such as AsyncAnthropic(), not {type(client).__name__}")
        if isinstance(client, anthropic.AsyncAnthropicBedrock):
            with needs_extra("bedrock", "A Bedrock client"):  # Fail now, before a reply has been paid for.
                import_module("botocore")
        self._client: Any = client
        self.platform = platform_of(client)
        self.regional = self.platform is VERTEX and getattr(client, "region", None) != "global"
        self.first_party = self.platform is CLAUDE
        # The clouds' clients rewrite the body, so they need it as a dict.
        self._takes_bytes = type(client) in (anthropic.AsyncAnthropic, anthropic.AsyncAnthropicFoundry)
        own = {name.lower(): value for name, value in client.default_headers.items() if isinstance(value, str)}
        # A request's headers replace the client's, so the client's betas have to be repeated.
        self._headers = merged({BETA: own[BETA]} if BETA in own else {}, headers)
        credentials = (value for name in _CREDENTIALS if isinstance(value := getattr(client, name, None), str))
        self._given_secrets = (*credentials, *secrets_in(own), *secrets_in(headers))
        self.secrets = self._given_secrets
        self.account = (str(client.base_url), hash(self.secrets), (own | headers).get(WORKSPACE))

    async def send(self, body: list[bytes], betas: str, reader: Reader) -> None:
        try:
            stream = await self._open(b"".join(body), betas)
            async with stream:
                self._begin(stream.response, reader)
                await _relay(stream, reader)
            return
        except anthropic.APIStatusError as error:
            self._begin(error.response, reader)
            reader.feed(error.response.content)
            return
        except (anthropic.APIConnectionError, httpx2.HTTPError) as error:
            if reader.complete:
                return
            failure = _connection_failure(error.__cause__ or error)
        except Failure:
            raise
        except Exception as error:
            if reader.complete:
                return
            message = _missing_package(error) or f"{type(error).__name__}: {error}"
            if reader.status and not isinstance(error, ImportError):  # A frame may have a wrong checksum, for example.
                failure = Failure("broken_stream", message)
            else:  # Usually the credentials are missing or cannot be refreshed.
                failure = Failure("client", message, retryable=False, sent=bool(reader.status))
        raise failure  # The SDK's errors contain the request's headers, so we raise where they are not chained to ours.

    async def _open(self, data: bytes, betas: str) -> Any:
        try:
            return await self._post(data, betas)
        except anthropic.AuthenticationError:
            if self.platform is not CLAUDE or getattr(self._client, "credentials", None) is None:
                raise
        # The client has dropped the refused token and will fetch another. Its retries are off, so we must resend.
        return await self._post(data, betas)

    async def _post(self, data: bytes, betas: str) -> Any:
        return await self._client.post(
            "/v1/messages",
            cast_to=object,
            stream=True,
            stream_cls=anthropic.AsyncStream[object],
            options={
                "max_retries": 0,
                "follow_redirects": False,
                "headers": merged(self._headers, {BETA: betas}) if betas else self._headers,
            },
            **({"content": data} if self._takes_bytes else {"body": decode(data)}),
        )

    def _begin(self, response: httpx2.Response, reader: Reader) -> None:
        # A token that the client fetches for itself shows only on the request.
        self.secrets = (*self._given_secrets, *secrets_in(response.request.headers))
        headers = dict(response.headers)
        if request_id := headers.get("x-amzn-requestid"):
            headers.setdefault("request-id", request_id)
        if _has_aws_frames(response):
            headers["content-type"] = "text/event-stream"
        reader.begin(response.status_code, headers)


def _connection_failure(cause: BaseException) -> Failure:
    sent = not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
    proxy_refuses = isinstance(cause, httpx2.ProxyError) and str(cause).startswith(tuple(map(str, PROXY_REFUSALS)))
    retryable = not (proxy_refuses or "CERTIFICATE_VERIFY_FAILED" in str(cause))
    return Failure("connection", f"{type(cause).__name__}: {cause}", retryable=retryable, sent=sent)


def _has_aws_frames(response: httpx2.Response) -> bool:
    return "amazon.eventstream" in response.headers.get("content-type", "")


def _missing_package(error: Exception) -> str | None:
    """The SDK imports a cloud's package on first use, and its error does not say which of goppi's extras to install."""
    cause = error.__cause__ or error
    name = (cause.name or "") if isinstance(cause, ModuleNotFoundError) else ""
    extra = _EXTRAS_BY_PACKAGE.get(name.partition(".")[0])
    return extra and f"this client needs {name}: pip install 'goppi[{extra}]'"


async def _aws_events(stream: Any) -> AsyncGenerator[bytes]:
    """Bedrock's frames as server-sent events. The SDK's public iterator drops pings, which would look like a stall."""
    async with aclosing(stream._iter_events()) as events:
        async for event in events:
            yield b"data: %b\n\n" % event.data.replace("\n", " ").encode()


async def _relay(stream: Any, reader: Reader) -> None:
    framed = _has_aws_frames(stream.response)
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(None) as linger,
            aclosing(_aws_events(stream) if framed else stream.response.aiter_bytes()) as parts,
        ):
            async for part in parts:
                reader.feed(part)
                if reader.complete and linger.when() is None:
                    linger.reschedule(asyncio.get_running_loop().time() + LINGER_SECONDS)
