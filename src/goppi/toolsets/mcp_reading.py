"""Bounds and mends a server's bytes. The `mcp` package would hold a message of any size, and drop ill-formed text."""

import codecs
import re
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any

import httpx2

MAX_MESSAGE_BYTES = 64 * 2**20
# The package lets us into a process's output at one point only: the name of its encoding.
ENCODING = "goppi_mcp"
# Since the package makes the decoder, this is how a connection learns why it was closed.
on_too_long: ContextVar[Callable[[Exception], None]] = ContextVar("on_too_long")
# JavaScript cuts text in the middle of an emoji, and then writes the half that is left as an escape.
_HALF_PAIR = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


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
