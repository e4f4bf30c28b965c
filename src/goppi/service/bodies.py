"""Reading a request's JSON, within limits."""

import asyncio
import codecs
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from typing import Any, TypeVar

import msgspec
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from goppi.core.values import decode
from goppi.service.budget import SMALL_BYTES, ByteBudget

T = TypeVar("T")
MAX_BODY_BYTES = 4 * 2**20
BYTES_AT_ONCE = 32 * 2**20
MOST_WAITING = 200  # The server has buffered a few hundred kilobytes of each.
READ_SECONDS: float = 120  # Or a sender that stalls would keep its room for ever.
MAX_DEPTH = 64
MAX_VALUES = 100_000
_TOO_DEEP = f"The body is nested more than {MAX_DEPTH} deep."


class Bodies:
    """Large bodies take turns. One that waits is left unread, so its sender waits too."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._memory = ByteBudget(BYTES_AT_ONCE)

    @asynccontextmanager
    async def reading(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts as in memory until the block ends, and is emptied then."""
        declared = request.headers.get("content-length", "")
        size = int(declared[:30]) if declared.isdecimal() else None
        if size and size > self._limit:
            raise self._too_large()
        data, is_counted = bytearray(), False
        async with AsyncExitStack() as counted:
            counted.callback(data.clear)
            try:
                async with aclosing(request.stream()) as chunks, asyncio.timeout(READ_SECONDS) as deadline:
                    async for chunk in chunks:
                        if len(data) + len(chunk) > self._limit:
                            raise self._too_large()
                        data += chunk
                        # Counted only once it has really sent this much, so that a header alone takes no room.
                        if len(data) > SMALL_BYTES and not is_counted:
                            deadline.reschedule(None)
                            await counted.enter_async_context(self._turn(size or self._limit))
                            deadline.reschedule(asyncio.get_running_loop().time() + READ_SECONDS)
                            is_counted = True
            except ClientDisconnect:
                raise HTTPException(400, "The body was cut off.") from None
            except TimeoutError:
                raise HTTPException(408, f"The body did not arrive within {READ_SECONDS:g} s.") from None
            yield data

    def _turn(self, size: int) -> AbstractAsyncContextManager[None]:
        if self._memory.waiting >= MOST_WAITING:
            raise HTTPException(429, "Too many large requests are arriving at once.", {"retry-after": "1"})
        return self._memory.using(size)

    def _too_large(self) -> HTTPException:
        return HTTPException(413, f"The body is over the limit of {self._limit:,} bytes.")


def parse(data: bytearray, kind: type[T]) -> T:
    """Whatever the content type says, since `curl -d` calls everything a form. No body is an empty object."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        value = decode(data.strip() or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}.") from None
    except RecursionError:
        raise HTTPException(422, _TOO_DEEP) from None
    _check_plain(value)
    try:
        return msgspec.convert({} if value is None else value, kind)
    except msgspec.ValidationError as error:
        raise HTTPException(
            422, str(error).replace(r"`str` matching regex '\\S'", "text that is not blank")[:300]
        ) from None


def _check_plain(value: Any) -> None:
    level, seen = [value], 0
    for _ in range(MAX_DEPTH + 1):
        if (seen := seen + len(level)) > MAX_VALUES:
            raise HTTPException(422, f"The body has over {MAX_VALUES:,} values.")
        below: list[Any] = []
        for item in level:
            if isinstance(item, str) and "\0" in item:
                raise HTTPException(422, "The body has a NUL character, which is not text.")
            if isinstance(item, list | dict):
                below += [*item, *item.values()] if isinstance(item, dict) else item
        if not (level := below):
            return
    raise HTTPException(422, _TOO_DEEP)
