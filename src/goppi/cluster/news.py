"""Live news of runs, from the workers to the services, over PostgreSQL's NOTIFY.

Any of it may be lost, since listeners make up for that from the journal. So nothing here holds up a run. Each end
has a thread, because psycopg's coroutines do not work on the event loop that Windows has by default.
"""

import asyncio
import base64
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

import msgspec
from psycopg import Connection, Error, sql

from goppi.cluster.places import news_channel
from goppi.runtime import threads
from goppi.service.scheduling import Committed, Delta, News
from goppi.store.postgres.store import PostgresStore

log = logging.getLogger("goppi")
_GATHER_SECONDS = 0.05  # Between a worker's statements, however many runs it streams.
_PATIENCE_SECONDS = 0.5
_PIECE = 1000  # Characters. With the run's id they fit the 8,000 bytes of a notification.
_MOST_UNSENT = 100_000
_decode = msgspec.msgpack.Decoder(tuple[str, News]).decode


@contextmanager
def sending(store: PostgresStore) -> Iterator[Callable[[str, News], None]]:
    unsent: deque[tuple[str, News]] = deque(maxlen=_MOST_UNSENT)
    has_news, channel = threading.Event(), news_channel(store)

    def send(run_id: str, news: News) -> None:
        unsent.append((run_id, msgspec.structs.replace(news, entries=[]) if isinstance(news, Committed) else news))
        if not has_news.is_set():
            has_news.set()

    def keep_sending(connection: Connection[Any], stop: threading.Event) -> None:
        while not stop.is_set():
            if has_news.wait(_PATIENCE_SECONDS):
                has_news.clear()
                batch = [unsent.popleft() for _ in range(len(unsent))]
                payloads = [base64.b64encode(msgspec.msgpack.encode(item)).decode() for item in _joined(batch)]
                connection.execute("SELECT pg_notify(%s, p) FROM unnest(%s::text[]) p", (channel, payloads))
                time.sleep(_GATHER_SECONDS)

    with _connected(store, keep_sending):
        yield send


@contextmanager
def receiving(store: PostgresStore, publish: Callable[[str, News], object]) -> Iterator[None]:
    """`publish` is called on this event loop."""
    loop = asyncio.get_running_loop()

    def keep_listening(connection: Connection[Any], stop: threading.Event) -> None:
        connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(news_channel(store))))
        while not stop.is_set():
            for notification in connection.notifies(timeout=_PATIENCE_SECONDS):
                with suppress(ValueError, RuntimeError):  # It is from another version, or the loop has closed.
                    loop.call_soon_threadsafe(publish, *_decode(base64.b64decode(notification.payload)))

    with _connected(store, keep_listening):
        yield


def _joined(batch: list[tuple[str, News]]) -> Iterator[tuple[str, News]]:
    """Each run's news in its order, with neighbouring deltas as few pieces as fit."""

    def reply_part(item: tuple[str, News]) -> tuple[object, ...]:
        run_id, news = item
        return (run_id, news.asked, news.kind) if isinstance(news, Delta) else (run_id, news.seq)

    for _, group in groupby(sorted(batch, key=lambda item: item[0]), reply_part):
        run_id, first = (items := list(group))[0]
        if isinstance(first, Committed):
            yield run_id, first
            continue
        text = "".join(news.text for _, news in items if isinstance(news, Delta))
        for start in range(0, len(text), _PIECE):
            yield run_id, Delta(first.kind, text[start : start + _PIECE], first.asked, first.offset + start)


@contextmanager
def _connected(store: PostgresStore, use: Callable[[Connection[Any], threading.Event], None]) -> Iterator[None]:
    stop = threading.Event()

    def stay_connected() -> None:
        while not stop.is_set():
            try:
                with Connection.connect(autocommit=True, **store.server._options) as connection:
                    use(connection, stop)
            except Error as error:
                log.debug("Live news is interrupted: %s", error)
                stop.wait(_PATIENCE_SECONDS)

    threads.submit(stay_connected)
    try:
        yield
    finally:
        stop.set()
