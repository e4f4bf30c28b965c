"""A bound on the bytes that tasks have in memory at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

SMALL_BYTES = 64 * 1024  # Up to this size nothing is counted, so that ordinary work never waits behind large work.


class ByteBudget:
    """First come, first served. What is larger than the whole budget goes alone."""

    def __init__(self, limit: int) -> None:
        self._limit = self._free = limit
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()
        self.waiting = 0

    @asynccontextmanager
    async def using(self, size: int) -> AsyncIterator[None]:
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
            async with self._line:
                while self._free < size:
                    self._freed.clear()
                    await self._freed.wait()
                self._free -= size
        finally:
            self.waiting -= 1
