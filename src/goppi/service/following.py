"""Following a run: its entries in order and without a gap, wherever it is advanced, with live text between them."""

import asyncio
from typing import TypeAlias

from goppi.core.entries import Entry, decode_entry
from goppi.runtime.threads import in_thread
from goppi.service.scheduling import Committed, Delta, News
from goppi.store.base import Store

MAX_BUFFERED_BYTES = 256 * 1024
_BYTES_A_PIECE = 128  # Besides its text.
Step: TypeAlias = Entry | Delta


class Follower:
    """Give `hear` to the scheduler. One who falls behind loses news, and then reads the store instead."""

    def __init__(self, store: Store, run_id: str, *, only_releases: bool = False) -> None:
        self._store, self._run_id, self._only_releases = store, run_id, only_releases
        self.position = 0
        self._news: list[News] = []
        self._size = 0
        self._behind = False
        self._woken: asyncio.Future[None] | None = None

    def hear(self, news: News) -> None:
        if self._only_releases and not (isinstance(news, Committed) and news.released):
            return
        self._size += _BYTES_A_PIECE + (len(news.text) if isinstance(news, Delta) else sum(map(len, news.entries)))
        if self._size > MAX_BUFFERED_BYTES:
            self._news, self._size, self._behind = [], 0, True
        else:
            self._news.append(news)
        self.wake()

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    async def wait(self, seconds: float) -> bool:
        """Whether there is news."""
        if not (self._news or self._behind):
            loop = asyncio.get_running_loop()
            self._woken, timer = loop.create_future(), loop.call_later(seconds, self.wake)
            try:
                await self._woken
            finally:
                timer.cancel()
        return bool(self._news or self._behind)

    async def take(self) -> list[Step]:
        heard, self._news, self._size = self._news, [], 0
        steps: list[Step] = []
        if self._behind:
            self._behind = False
            steps += await self.read()
        for news in heard:
            if isinstance(news, Delta):
                if news.asked >= self.position:
                    steps += await self.read()
                if news.asked == self.position - 1:
                    steps.append(news)
            elif news.seq == self.position and news.entries:
                self.position += len(news.entries)
                steps += map(decode_entry, news.entries)
            elif news.seq >= self.position:
                steps += await self.read()
        return steps

    async def read(self) -> list[Entry]:
        entries = await in_thread(self._store.entries, self._run_id, self.position)
        self.position += len(entries)
        return entries
