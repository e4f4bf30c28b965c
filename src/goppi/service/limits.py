"""The service's default limits, and the bound on the bytes that it has in memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from goppi.core.errors import SetupError

CONCURRENCY = 1000
MAX_QUEUE = 1000
MAX_BODY_BYTES = 4 * 2**20
MAX_ACTIVE_BYTES = 128 * 2**20
DRAIN_SECONDS = 20.0
SMALL_BYTES = 64 * 1024  # Nothing up to this size is counted, so that ordinary work never waits behind large work.


def check_count(option: str, value: int) -> int:
    if type(value) is not int or value < 1:
        raise SetupError(f"{option}={value!r}: give a whole number above zero")
    return value


class ByteLimit:
    """A semaphore that counts bytes, and serves tasks in the order of their arrival. It belongs to one event loop."""

    def __init__(self, limit: int) -> None:
        self.waiting = 0  # How many tasks wait for room.
        self._limit = limit
        self._free = limit
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def using(self, size: int) -> AsyncIterator[None]:
        """Wait until there is room. A size above the whole limit waits until nothing else is counted."""
        size = min(size, self._limit) if size > SMALL_BYTES else 0
        if size:
            await self._take(size)
        try:
            yield
        finally:
            if size:
                self._free += size
                self._freed.set()

    async def _take(self, size: int) -> None:
        self.waiting += 1
        try:
            async with self._first_in_line:
                while self._free < size:
                    self._freed.clear()
                    await self._freed.wait()
                self._free -= size
        finally:
            self.waiting -= 1
