"""The live feed: how a stream or a wait learns that a run has new entries or new text.

The process that advances a run publishes news to the `Feed`, and each reader has a `Follower`. News only saves time:
a follower reads the store to make up for any that is lost, late or repeated. So publishing never waits.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

from goppi.core.entries import Entry, decode_entry
from goppi.core.events import Text, Thinking
from goppi.runtime.threads import in_thread
from goppi.store.base import Append, Store

POLL_SECONDS = 0.5  # How often a follower reads the store when another process has the run.
_LOCAL_POLL_FACTOR = 10  # A local run is polled too, but less often: another process may cancel it while it is queued.
MAX_BUFFERED_BYTES = 256 * 1024
_BYTES_PER_NEWS = 128  # The memory that an item of news takes, besides its text.
_MIN_GATHER_SECONDS = 0.02
_MAX_WAKES_PER_SECOND = 2000  # With many readers each gets larger pieces, so that runs keep their share of the CPU.


class Delta(Struct, frozen=True, tag=True, gc=False):
    """A piece of a reply that is being written."""

    kind: Literal["text", "thinking"]
    text: str
    asked: int  # The position of the request's `Asked` entry in the journal.
    offset: int  # How many characters of this kind come before the piece.


class Committed(Struct, frozen=True, tag=True, gc=False):
    """The journal has `entries` from position `seq` on. If the list is empty, this only says that `seq` exists."""

    seq: int
    entries: list[bytes] = []
    released: bool = False  # Whether the commit released the run.


type News = Delta | Committed
type Update = Entry | Delta  # What a follower gives its reader.


class Progress:
    """How far one advance of a run has come. It keeps the reply in progress, for followers who join in the middle."""

    def __init__(self) -> None:
        self.length = 0  # The length of the journal. It is zero until this advance has committed something.
        self.deltas: list[Delta] = []
        self._offsets = {"text": 0, "thinking": 0}

    def add_text(self, event: Text | Thinking) -> Delta:
        # A request is sent straight after the commit of its `Asked`, so that is the last entry.
        delta = Delta(kind=event.type, text=event.text, asked=self.length - 1, offset=self._offsets[event.type])
        self._offsets[event.type] += len(event.text)
        self.deltas.append(delta)
        return delta

    def add_commit(self, append: Append) -> None:
        self.length = append.seq + len(append.entries)
        self.deltas = []
        self._offsets = {"text": 0, "thinking": 0}


class Feed:
    """The news of all runs in one process."""

    def __init__(self, store: Store) -> None:
        self.relay: Callable[[str, News], object] | None = None  # A worker sets this to send its news to the services.
        self._store = store
        self._progress: dict[str, Progress] = {}
        self._followers: dict[str, list[Follower]] = {}
        self._follower_count = 0
        self._to_wake: list[Follower] = []

    @contextmanager
    def advancing(self, run_id: str) -> Iterator[Progress]:
        progress = self._progress[run_id] = Progress()
        try:
            yield progress
        finally:
            if self._progress.get(run_id) is progress:  # A later attempt may have replaced it.
                del self._progress[run_id]

    def publish_commit(self, append: Append) -> None:
        if progress := self._progress.get(append.run_id):
            progress.add_commit(append)
        self.publish(append.run_id, Committed(append.seq, append.entries, released=append.releases))

    def publish(self, run_id: str, news: News) -> None:
        self.deliver(run_id, news)
        if self.relay:
            self.relay(run_id, news)

    def deliver(self, run_id: str, news: News) -> None:
        """Give news to the followers in this process only."""
        for follower in self._followers.get(run_id, ()):
            follower.receive(news)

    @contextmanager
    def following(self, run_id: str, *, only_releases: bool = False) -> Iterator[Follower]:
        """With `only_releases`, the follower is woken only when the run's holder releases it."""
        follower = Follower(self._store, run_id, self._wake_soon, only_releases=only_releases)
        followers = self._followers.setdefault(run_id, [])
        followers.append(follower)
        self._follower_count += 1
        try:
            if progress := self._progress.get(run_id):
                follower.receive(Committed(progress.length - 1))
                for delta in progress.deltas:
                    follower.receive(delta)
            yield follower
        finally:
            self._follower_count -= 1
            followers.remove(follower)
            if not followers:
                del self._followers[run_id]

    def wake_all(self) -> None:
        self._to_wake = []
        for followers in self._followers.values():
            for follower in followers:
                follower.wake()

    def _wake_soon(self, follower: Follower) -> None:
        """Followers are woken together after a short delay, so that pieces of text that come fast share a write."""
        if not self._to_wake:
            delay = max(_MIN_GATHER_SECONDS, self._follower_count / _MAX_WAKES_PER_SECOND)
            asyncio.get_running_loop().call_later(delay, self._wake_gathered)
        self._to_wake.append(follower)

    def _wake_gathered(self) -> None:
        for follower in self._to_wake:
            follower.wake()
        self._to_wake = []


class Follower:
    """Gives one reader a run's entries in order and without a gap, with live text between them.

    If the reader falls behind, the follower drops its news and reads the store instead.
    """

    def __init__(
        self, store: Store, run_id: str, wake_soon: Callable[[Follower], None], *, only_releases: bool
    ) -> None:
        self.position = 0  # How many entries the reader has.
        self._store = store
        self._run_id = run_id
        self._wake_soon = wake_soon
        self._only_releases = only_releases
        self._news: list[News] = []
        self._size = 0  # The bytes of news since the reader last took any, with those that were dropped.
        self._woken = asyncio.Event()

    def receive(self, news: News) -> None:
        if isinstance(news, Committed) and news.released:
            self.wake()
        elif self._only_releases:
            return
        elif not self._size:
            self._wake_soon(self)
        self._size += _BYTES_PER_NEWS + (len(news.text) if isinstance(news, Delta) else sum(map(len, news.entries)))
        if self._size > MAX_BUFFERED_BYTES:
            self._news.clear()
        else:
            self._news.append(news)

    def wake(self) -> None:
        self._woken.set()

    async def next(self, max_seconds: float, *, is_local: bool) -> list[Update]:
        """Wait for news, and read the store if none comes. `is_local` says that this process has the run."""
        if not self._size:
            poll_seconds = POLL_SECONDS * _LOCAL_POLL_FACTOR if is_local else POLL_SECONDS
            self._woken.clear()
            timer = asyncio.get_running_loop().call_later(min(max_seconds, poll_seconds), self.wake)
            try:
                await self._woken.wait()
            finally:
                timer.cancel()
        return await self._take_news() if self._size else await self.read()

    async def read(self) -> list[Update]:
        """The stored entries that the reader does not have yet."""
        entries = await in_thread(self._store.entries, self._run_id, self.position)
        self.position += len(entries)
        return list(entries)

    async def _take_news(self) -> list[Update]:
        received = self._news
        has_dropped_some = self._size > MAX_BUFFERED_BYTES
        self._news = []
        self._size = 0
        updates = await self.read() if has_dropped_some else []
        for news in received:
            if isinstance(news, Delta):
                if news.asked >= self.position:
                    updates += await self.read()
                if news.asked == self.position - 1:  # If the journal is longer, the request has ended already.
                    updates.append(news)
            elif news.seq == self.position and news.entries:
                self.position += len(news.entries)
                updates += map(decode_entry, news.entries)
            elif news.seq >= self.position:
                updates += await self.read()
        return updates
