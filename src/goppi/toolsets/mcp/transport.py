"""The streams to an MCP server: a process's pipes, or streamable HTTP."""

import codecs
import logging
import os
import re
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, TextIO

import anyio
import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCResponse

from goppi.toolsets.mcp.server import Server
from goppi.toolsets.mcp.tools import mend_listing

log = logging.getLogger("goppi")
_LONGEST_LINE = 1000
MAX_MESSAGE_BYTES = 64 * 2**20
# The package lets us into a process's output at one point only: the name of its encoding.
ENCODING = "goppi_mcp"
# Since the package makes the decoder, this is how a connection learns why it was closed.
on_too_long: ContextVar[Callable[[Exception], None]] = ContextVar("on_too_long")
# JavaScript cuts text in the middle of an emoji, and then writes the half that is left as an escape.
_HALF_PAIR = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


class BadStatus(httpx2.RequestError):
    """A status that the `mcp` package would pass off as the server's own answer, without its number."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}" + ("; check headers=" if status in (401, 403) else ""))
        self.is_refusal = status < 500  # A gateway that gives up cannot say what the server did.


async def _check_status(response: httpx2.Response) -> None:
    if response.status_code in (401, 403, 429) or response.status_code > 501:
        raise BadStatus(response.status_code)


class ServerLog:
    """A server's standard error goes to our log, not to the user's terminal. Its end explains a failed start."""

    def __init__(self, label: str) -> None:
        self._label, self._last_line = label, ""
        self._reader: threading.Thread | None = None

    def open(self) -> TextIO:
        read_end, write_end = os.pipe()
        self._reader = threading.Thread(target=self._read, args=[read_end], name="goppi-mcp-log", daemon=True)
        self._reader.start()
        return open(write_end, "w", encoding="utf-8")

    def _read(self, descriptor: int) -> None:
        with open(descriptor, encoding="utf-8", errors="replace") as pipe:
            while line := pipe.readline(_LONGEST_LINE):
                self._last_line = line.strip() or self._last_line
                log.debug("MCP server %s: %r", self._label, line.rstrip())

    def last_words(self) -> list[str]:
        if self._reader:
            self._reader.join(1)
        return [f"(it last wrote {self._last_line!r})"] if self._last_line else []


@asynccontextmanager
async def open_transport(server: Server, errors: ServerLog, on_end: Callable[[], None]) -> AsyncIterator[Any]:
    """`on_end` tells of a server that has gone between calls, which the `mcp` client does not."""
    async with AsyncExitStack() as stack:
        if server.url:
            http = httpx2.AsyncClient(
                headers=server.headers,
                timeout=httpx2.Timeout(None, connect=server.connect_timeout),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                event_hooks={"response": [_check_status, read_with_care]},
            )
            stack.push_async_callback(_close, http)
            transport = streamable_http_client(
                server.url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
            )
        else:
            program, *arguments = server.command
            parameters = StdioServerParameters(
                command=program, args=arguments, env=server.env, cwd=server.cwd, encoding=ENCODING
            )
            transport = stdio_client(parameters, stack.enter_context(errors.open()))
        incoming, outgoing = await stack.enter_async_context(transport)
        relay, relayed = anyio.create_memory_object_stream[Any](0)
        stack.enter_context(relay)
        stack.enter_context(relayed)

        async def forward() -> None:
            with relay, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    if isinstance(message, SessionMessage) and isinstance(message.message, JSONRPCResponse):
                        mend_listing(message.message.result)
                    await relay.send(message)
                on_end()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(forward)
            yield relayed, outgoing
            tasks.cancel_scope.cancel()


async def _close(http: httpx2.AsyncClient) -> None:
    with anyio.CancelScope(shield=True):
        await http.aclose()


class TooLong(httpx2.RequestError):
    def __init__(self) -> None:
        super().__init__(f"a message is over the limit of {MAX_MESSAGE_BYTES // 2**20} MB")


class _Lines(codecs.IncrementalDecoder):
    """Gives out whole lines of well-formed text."""

    def __init__(self, errors: str = "replace") -> None:
        super().__init__(errors)
        self._held = bytearray()

    def decode(self, input: Any, final: bool = False) -> str:
        self._held += input
        if len(self._held) > MAX_MESSAGE_BYTES:
            self._held.clear()
            error = TooLong()
            if report := on_too_long.get(None):
                report(error)
            raise error
        start = len(self._held) - len(input)
        end = len(self._held) if final else max(self._held.rfind(ending, start) for ending in (b"\n", b"\r")) + 1
        text = self._held[:end].decode(errors="replace")
        del self._held[:end]
        if "\\ud" not in text and "\\uD" not in text:
            return text
        return _HALF_PAIR.sub(lambda escape: "\ufffd" if escape[1] else escape[0], text)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        # A response of our own undoes the compression, so that the limit is on what the bytes become.
        self._source = httpx2.Response(response.status_code, headers=response.headers, stream=response.stream)
        # Events may go on for ever, and the package limits each of them. Any other body is one message.
        kind = response.headers.get("content-type", "").lower()
        self._is_one_message = not (response.is_success and kind.startswith("text/event-stream"))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        lines, size = _Lines(), 0
        async for chunk in self._source.aiter_bytes():
            size += len(chunk)
            if self._is_one_message and size > MAX_MESSAGE_BYTES:
                raise TooLong
            yield lines.decode(chunk).encode()
        yield lines.decode(b"", final=True).encode()

    async def aclose(self) -> None:
        await self._source.aclose()


async def read_with_care(response: httpx2.Response) -> None:
    """A response hook for the HTTP client."""
    response.stream = _Body(response)
    response.headers.pop("content-encoding", None)


_CODEC = codecs.CodecInfo(codecs.utf_8_encode, codecs.lookup("utf-8").decode, incrementaldecoder=_Lines, name=ENCODING)
codecs.register({ENCODING: _CODEC}.get)
