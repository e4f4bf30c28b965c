"""The default transport, on aiohttp."""

import asyncio
import atexit
import ipaddress
import os
import urllib.request
from collections.abc import AsyncGenerator
from contextlib import suppress

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from goppi.claude.errors import Failure
from goppi.claude.headers import BETA, WORKSPACE, merged, secrets_in
from goppi.claude.stream import Reader
from goppi.claude.transports.base import LINGER_SECONDS, PROXY_REFUSALS, Transport
from goppi.core.errors import SetupError

API_VERSION = "2026-10-21"
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_SMALL_BODY_BYTES = 96 * 1024

# A session belongs to one event loop, and all agents on that loop share it.
_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None]]] = {}
_inherited: list[object] = []


async def _session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=_TIMEOUT,
        )
        closer = _close_with_loop(loop, session)
        _sessions[loop] = session, closer
        await anext(closer)
    return _sessions[loop][0]


async def _close_with_loop(loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession) -> AsyncGenerator[None]:
    """A loop closes its open generators as it shuts down. This closes the session, so users need no `async with`."""
    try:
        yield
    finally:
        _sessions.pop(loop, None)
        await session.close()


@atexit.register
def _close_remaining() -> None:
    for loop, (_, closer) in list(_sessions.items()):
        if not loop.is_closed() and not loop.is_running():
            loop.run_until_complete(closer.aclose())


def _forget_after_fork() -> None:
    _inherited.append(_sessions.copy())  # If they were freed they would close, and break the parent's connections.
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)


class _Segments(aiohttp.Payload):
    """A long history goes to the socket segment by segment, without being copied into one body."""

    _autoclose = True

    def __init__(self, parts: list[bytes]) -> None:
        super().__init__(parts, content_type="application/json")
        self._size = sum(map(len, parts))

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value).decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        for part in self._value:
            await writer.write(part)


class HttpTransport(Transport):
    def __init__(self, base_url: str, api_key: str, headers: dict[str, str]) -> None:
        base = web_address(str(base_url))
        if not base or base.user or base.password is not None:
            raise SetupError("The base URL must look like https://host[:port][/path], with no user name in it.")
        self._url = base.with_path(base.path.rstrip("/").removesuffix("/v1") + "/v1/messages", keep_query=True)
        self._proxy = proxy_for(self._url)
        self.secrets = (api_key, *secrets_in(headers))
        self.account = (self._url, hash(self.secrets), headers.get(WORKSPACE))
        self._headers = {
            **({"authorization": f"Bearer {api_key}"} if api_key else {}),
            "anthropic-version": API_VERSION,
            "content-type": "application/json",
            "user-agent": "goppi",
            **headers,
        }

    async def send(self, body: list[bytes], betas: str, reader: Reader) -> None:
        session = await _session()
        try:
            async with session.post(
                self._url,
                data=b"".join(body) if sum(map(len, body)) < _SMALL_BODY_BYTES else _Segments(body),
                headers=merged(self._headers, {BETA: betas}) if betas else self._headers,
                proxy=self._proxy,
                allow_redirects=False,  # The key goes to the base URL and nowhere else.
            ) as response:
                reader.begin(response.status, response.headers)
                content = response.content
                while not reader.complete and (chunk := await content.readany()):
                    reader.feed(chunk)
                if not content.is_eof():
                    with suppress(TimeoutError, aiohttp.ClientError):
                        await asyncio.wait_for(content.wait_eof(), LINGER_SECONDS)
        except (aiohttp.ClientError, OSError) as error:
            failure = _connection_failure(error, self._url)
        else:
            return
        raise failure  # aiohttp's errors contain the request's headers, so we raise where they are not chained to ours.


def _connection_failure(error: Exception, url: URL) -> Failure:
    is_from_proxy = isinstance(error, aiohttp.ClientHttpProxyError)
    is_unsent = is_from_proxy or isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
    is_permanent = isinstance(error, aiohttp.ClientConnectorCertificateError)
    cause = str(error)
    if isinstance(error, aiohttp.ClientResponseError):
        cause = f"{error.status} {error.message}"
        is_permanent = is_from_proxy and error.status in PROXY_REFUSALS
    message = f"{url.host_port_subcomponent}: {type(error).__name__}: {cause}"
    return Failure("connection", message, retryable=not is_permanent, sent=not is_unsent)


def proxy_for(url: URL) -> URL | None:
    """The proxy that the environment sets. aiohttp's own `trust_env` would use a thread for this on every request."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    address = web_address(proxy)
    if _is_loopback(url) and address and not _is_loopback(address):
        return None  # A proxy on another machine cannot reach this machine's loopback address.
    if proxy.startswith("socks"):
        raise SetupError("A SOCKS proxy is set, which needs client=anthropic.AsyncAnthropic(); or set NO_PROXY.")
    if address:
        return address
    raise SetupError(f"{url.scheme.upper()}_PROXY or ALL_PROXY must look like http://[user:password@]host[:port].")


def _is_loopback(url: URL) -> bool:
    try:
        return url.host == "localhost" or ipaddress.ip_address(url.host or "").is_loopback
    except ValueError:
        return False


def web_address(text: str) -> URL | None:
    try:
        url = URL(text.strip())
    except ValueError:  # Its message may contain a password.
        return None
    return url if url.scheme in ("http", "https") and url.host else None
