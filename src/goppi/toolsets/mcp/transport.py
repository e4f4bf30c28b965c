"""The streams to an MCP server: a process's pipes, or streamable HTTP.

Incoming bytes are limited and cleaned here. The `mcp` package would buffer a message of any size, and would drop one
with ill-formed text.
"""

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
from goppi.toolsets.mcp.tools import fix_tool_list

log = logging.getLogger("goppi")
_MAX_LOG_LINE = 1000
MAX_MESSAGE_BYTES = 64 * 2**20
# The encoding's name is the only hook that `mcp` offers into a process's output, so we register our own codec.
_ENCODING = "goppi_mcp"
# `mcp` creates the decoder, so the decoder reports to its connection through this variable.
on_too_long: ContextVar[Callable[[Exception], None]] = ContextVar("on_too_long")
# JavaScript may cut text in the middle of an emoji. It then writes the remaining half as an escape.
_HALF_PAIR = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


class BadStatus(httpx2.RequestError):
    """An HTTP status that `mcp` would report as an error from the server itself, without the status code."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}" + ("; check headers=" if status in (401, 403) else ""))
        self.is_refusal = status < 500  # A gateway that gives up cannot say what the server did.


async def _check_status(response: httpx2.Response) -> None:
    if response.status_code in (401, 403, 429) or response.status_code > 501:
        raise BadStatus(response.status_code)


class ServerLog:
    """Sends a server's standard error to our log, not to the terminal. Its last line explains a failed start."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._last_line = ""
        self._reader: threading.Thread | None = None

    def open(self) -> TextIO:
        read_end, write_end = os.pipe()
        self._reader = threading.Thread(target=self._read, args=[read_end], name="goppi-mcp-log", daemon=True)
        self._reader.start()
        return open(write_end, "w", encoding="utf-8")

    def _read(self, descriptor: int) -> None:
        with open(descriptor, encoding="utf-8", errors="replace") as pipe:
            while line := pipe.readline(_MAX_LOG_LINE):
                self._last_line = line.strip() or self._last_line
                log.debug("MCP server %s: %r", self._label, line.rstrip())

    def last_line_note(self) -> list[str]:
        if self._reader:
            self._reader.join(1)
        return [f"(it last wrote {self._last_line!r})"] if self._last_line else []


@asynccontextmanager
async def open_transport(server: Server, errors: ServerLog, on_end: Callable[[], None]) -> AsyncIterator[Any]:
    """`on_end` is called when the server goes away. The `mcp` client does not report that between calls."""
    async with AsyncExitStack() as stack:
        if server.url:
            http = httpx2.AsyncClient(
                headers=server.headers,
                timeout=httpx2.Timeout(None, connect=server.connect_timeout),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                event_hooks={"response": [_check_status, _limit_body]},
            )
            stack.push_async_callback(_close, http)
            transport = streamable_http_client(
                server.url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
            )
        else:
            program, *arguments = server.command
            parameters = StdioServerParameters(
                command=program, args=arguments, env=server.env, cwd=server.cwd, encoding=_ENCODING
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
                        fix_tool_list(message.message.result)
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


class _LineDecoder(codecs.IncrementalDecoder):
    """Decodes bytes to whole lines of well-formed text."""

    def __init__(self, errors: str = "replace") -> None:
        super().__init__(errors)
        self._buffer = bytearray()

    def decode(self, input: Any, final: bool = False) -> str:
        self._buffer += input
        if len(self._buffer) > MAX_MESSAGE_BYTES:
            self._buffer.clear()
            error = TooLong()
            if report := on_too_long.get(None):
                report(error)
            raise error
        start = len(self._buffer) - len(input)
        end = len(self._buffer) if final else max(self._buffer.rfind(ending, start) for ending in (b"\n", b"\r")) + 1
        text = self._buffer[:end].decode(errors="replace")
        del self._buffer[:end]
        if "\\ud" not in text and "\\uD" not in text:
            return text
        return _HALF_PAIR.sub(lambda escape: "\ufffd" if escape[1] else escape[0], text)


class _LimitedBody(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        # This second response decompresses the body, so that the limit applies to the decompressed size.
        self._source = httpx2.Response(response.status_code, headers=response.headers, stream=response.stream)
        # An event stream may be endless, and `mcp` limits each event. Any other body is one message.
        kind = response.headers.get("content-type", "").lower()
        self._is_one_message = not (response.is_success and kind.startswith("text/event-stream"))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        lines = _LineDecoder()
        size = 0
        async for chunk in self._source.aiter_bytes():
            size += len(chunk)
            if self._is_one_message and size > MAX_MESSAGE_BYTES:
                raise TooLong
            yield lines.decode(chunk).encode()
        yield lines.decode(b"", final=True).encode()

    async def aclose(self) -> None:
        await self._source.aclose()


async def _limit_body(response: httpx2.Response) -> None:
    """A response hook for the HTTP client."""
    response.stream = _LimitedBody(response)
    response.headers.pop("content-encoding", None)


_CODEC = codecs.CodecInfo(
    codecs.utf_8_encode, codecs.lookup("utf-8").decode, incrementaldecoder=_LineDecoder, name=_ENCODING
)
codecs.register({_ENCODING: _CODEC}.get)
