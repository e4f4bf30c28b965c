"""News of the runs that this process advances, for whoever listens. Nothing here waits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from goppi.core.events import Event
from goppi.runtime.writer import Writer
from goppi.service.scheduling import Committed, Delta, News, OnNews
from goppi.store.base import Append, Store


class Broadcast:
    """One advance of one run. It keeps the reply in progress, for listeners who come in the middle of it."""

    def __init__(self, feed: "Feed", run_id: str) -> None:
        self._feed, self._run_id = feed, run_id
        self.length = 0  # Of the journal, once this advance has added to it.
        self._pieces: list[Delta] = []
        self._offsets = {"text": 0, "thinking": 0}

    def on_event(self, event: Event) -> None:
        if event.type == "text" or event.type == "thinking":
            # A request is sent straight after the commit that ends with it.
            delta = Delta(event.type, event.text, self.length - 1, self._offsets[event.type])
            self._offsets[event.type] += len(event.text)
            self._pieces.append(delta)
            self._feed.announce(self._run_id, delta)

    def on_commit(self, append: Append) -> None:
        self.length = append.seq + len(append.entries)
        if self._pieces:
            self._pieces, self._offsets = [], {"text": 0, "thinking": 0}

    def so_far(self) -> list[News]:
        return [Committed(self.length - 1), *self._pieces]


class Feed:
    def __init__(self) -> None:
        self.relay: Callable[[str, News], object] | None = None  # Takes this process's news to others.
        self._listeners: dict[str, list[OnNews]] = {}
        self._broadcasts: dict[str, Broadcast] = {}

    @contextmanager
    def listening(self, run_id: str, on_news: OnNews) -> Iterator[None]:
        listeners = self._listeners.setdefault(run_id, [])
        listeners.append(on_news)
        try:
            if broadcast := self._broadcasts.get(run_id):
                for news in broadcast.so_far():
                    on_news(news)
            yield
        finally:
            listeners.remove(on_news)
            if not listeners:
                del self._listeners[run_id]

    @contextmanager
    def broadcasting(self, run_id: str) -> Iterator[Broadcast]:
        broadcast = self._broadcasts[run_id] = Broadcast(self, run_id)
        try:
            yield broadcast
        finally:
            if self._broadcasts.get(run_id) is broadcast:
                del self._broadcasts[run_id]

    def publish(self, run_id: str, news: News) -> None:
        """To this process's listeners."""
        for on_news in self._listeners.get(run_id, ()):
            on_news(news)

    def announce(self, run_id: str, news: News) -> None:
        self.publish(run_id, news)
        if self.relay:
            self.relay(run_id, news)

    def on_commit(self, append: Append) -> None:
        if broadcast := self._broadcasts.get(append.run_id):
            broadcast.on_commit(append)
        self.announce(append.run_id, Committed(append.seq, append.entries, append.releases))


class FeedingWriter(Writer):
    """Listeners hear of an entry only once it is stored, so that no crash can take back what they were told."""

    def __init__(self, store: Store, feed: Feed) -> None:
        super().__init__(store)
        self._feed = feed

    async def write(self, append: Append) -> bool:
        cancel_waits = await super().write(append)
        self._feed.on_commit(append)
        return cancel_waits
