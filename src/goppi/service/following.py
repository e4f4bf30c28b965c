"""Following a run: its entries in order and without a gap, wherever it is advanced, with live text between them."""

import asyncio
from typing import TypeAlias

from goppi.core.entries import Entry, decode_entry
from goppi.runtime.threads import in_thread
from goppi.service.scheduling import Committed, Delta, News
from goppi.store.base import Store

MAX_BUFFERED_BYTES = 256 * 1024
_BYTES_A_PIECE = 128  # Besides its text.
_SHORTEST_PAUSE = 0.02
_MOST_WRITES_A_SECOND = 2000  # With many readers each gets larger pieces, and the runs keep their share of the CPU.
Step: TypeAlias = Entry | Delta


class Audience:
    """All followers in this process. They are woken together, so text that comes fast shares a write."""

    def __init__(self) -> None:
        self.followers: set[Follower] = set()
        self._with_news: list[Follower] = []

    def wake_soon(self, follower: "Follower") -> None:
        if not self._with_news:
            pause = max(_SHORTEST_PAUSE, len(self.followers) / _MOST_WRITES_A_SECOND)
            asyncio.get_running_loop().call_later(pause, self._wake)
        self._with_news.append(follower)

    def _wake(self) -> None:
        followers, self._with_news = self._with_news, []
        for follower in followers:
            follower.wake()


class Follower:
    """Give `hear` to the scheduler. One who falls behind loses news, and then reads the store instead."""

    def __init__(self, audience: Audience, store: Store, run_id: str, *, only_releases: bool = False) -> None:
        self._audience, self._store, self._run_id, self._only_releases = audience, store, run_id, only_releases
        self.position = 0
        self._news: list[News] = []
        self._size = 0
        self._woken: asyncio.Future[None] | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._until = self._rings_at = 0.0

    def hear(self, news: News) -> None:
        if isinstance(news, Committed) and news.released:
            self.wake()
        elif self._only_releases:
            return
        elif not self._size:
            self._audience.wake_soon(self)
        self._size += _BYTES_A_PIECE + (len(news.text) if isinstance(news, Delta) else sum(map(len, news.entries)))
        if self._size > MAX_BUFFERED_BYTES:
            self._news.clear()
        else:
            self._news.append(news)

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    async def wait(self, seconds: float) -> bool:
        """For at most that long. Whether there is news."""
        if not self._size:
            loop = asyncio.get_running_loop()
            self._until = loop.time() + seconds
            # An earlier alarm is left to move itself on, which costs less than a new one for each piece of text.
            if not self._alarm or self._rings_at > self._until:
                self._set_alarm()
            self._woken = loop.create_future()
            await self._woken
        return self._size > 0

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def _set_alarm(self) -> None:
        self.close()
        self._rings_at, self._alarm = self._until, asyncio.get_running_loop().call_at(self._until, self._ring)

    def _ring(self) -> None:
        self._alarm = None
        if self._rings_at < self._until:
            self._set_alarm()
        else:
            self.wake()

    async def take(self) -> list[Step]:
        heard, is_behind = self._news, self._size > MAX_BUFFERED_BYTES
        self._news, self._size = [], 0
        steps: list[Step] = list(await self.read()) if is_behind else []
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
