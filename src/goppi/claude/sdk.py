"""The transport for `client=`: any async client of the `anthropic` package, with its own credentials."""

from typing import Any

from goppi.claude.failures import Failure
from goppi.claude.stream import Reader
from goppi.claude.transport import Transport
from goppi.core.errors import SetupError
from goppi.core.values import decode, encode

try:
    import anthropic
    import httpx2
    from anthropic._base_client import AsyncAPIClient
except ImportError:
    raise SetupError("client= takes a client of the anthropic package: pip install 'goppi[sdk]'") from None

_CREDENTIALS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")


class SdkTransport(Transport):
    def __init__(self, client: object) -> None:
        if not isinstance(client, AsyncAPIClient):
            raise SetupError(f"client= takes an async client such as AsyncAnthropic(), not {type(client).__name__}")
        self._client: Any = client
        # The clouds' clients rewrite the body, so they need it as a dict.
        self._takes_bytes = type(client) in (anthropic.AsyncAnthropic, anthropic.AsyncAnthropicFoundry)
        self.secrets = tuple(value for name in _CREDENTIALS if isinstance(value := getattr(client, name, None), str))

    async def send(self, body: list[bytes], betas: str, reader: Reader) -> None:
        data = b"".join(body)
        if betas and (theirs := self._client.default_headers.get("anthropic-beta")):
            betas = f"{theirs},{betas}"
        try:
            stream = await self._client.post(
                "/v1/messages",
                cast_to=object,
                stream=True,
                stream_cls=anthropic.AsyncStream[object],
                options={
                    "max_retries": 0,
                    "follow_redirects": False,
                    "headers": {"anthropic-beta": betas} if betas else {},
                },
                **({"content": data} if self._takes_bytes else {"body": decode(data)}),
            )
            async with stream:
                await _relay(stream, reader)
            return
        except anthropic.APIStatusError as error:
            if reader.status:  # An error event among Bedrock's frames.
                reader.feed(b"data: %b\n\n" % encode(error.body))
            else:
                reader.begin(error.status_code, error.response.headers)
                reader.feed(error.response.content)
            return
        except (anthropic.APIConnectionError, httpx2.HTTPError) as error:
            if reader.complete:
                return
            cause = error.__cause__ or error
            sent = not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
            failure = Failure("connection", f"{type(cause).__name__}: {cause}", sent=sent)
        except Failure:
            raise
        except Exception as error:  # Mostly credentials that are missing or cannot be refreshed.
            failure = Failure("client", f"{type(error).__name__}: {error}", retryable=False, sent=bool(reader.status))
        raise failure  # Outside the handlers: the SDK's errors hold the request's headers.


async def _relay(stream: Any, reader: Reader) -> None:
    response = stream.response
    if "amazon.eventstream" in response.headers.get("content-type", ""):
        request_id = response.headers.get("x-amzn-requestid")
        reader.begin(response.status_code, {"request-id": request_id} if request_id else {})
        async for event in stream:
            reader.feed(b"data: %b\n\n" % encode(event))
    else:
        reader.begin(response.status_code, response.headers)
        async for chunk in response.aiter_bytes():
            reader.feed(chunk)
