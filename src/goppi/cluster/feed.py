"""Carries the live feed from the workers to the services, over PostgreSQL's NOTIFY.

News may be lost, because followers make up for that from the journal. So nothing here delays a run. Each end has a
thread, because psycopg's coroutines do not work on the default event loop of Windows.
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

from goppi.core.values import digest
from goppi.runtime import threads
from goppi.service.feed import Committed, Delta, News
from goppi.store.postgres.store import PostgresStore

log = logging.getLogger("goppi")
_GATHER_SECONDS = 0.05  # A worker sends one statement in this time, however many runs it streams.
_CHECK_SECONDS = 0.5  # How often a thread checks whether it should stop, or tries to connect again.
_MAX_CHARACTERS = 1000  # This much text and a run's id fit in the 8,000 bytes of a notification.
_MAX_UNSENT = 100_000
_decode = msgspec.msgpack.Decoder(tuple[str, News]).decode


@contextmanager
def sending(store: PostgresStore) -> Iterator[Callable[[str, News], None]]:
    """Gives a function that sends news of a run to all services."""
    unsent: deque[tuple[str, News]] = deque(maxlen=_MAX_UNSENT)
    has_news = threading.Event()
    channel = _channel(store)

    def send(run_id: str, news: News) -> None:
        if isinstance(news, Committed):  # Entries may not fit in a notification, so followers read them from the store.
            news = Committed(news.seq, released=news.released)
        unsent.append((run_id, news))
        if not has_news.is_set():
            has_news.set()

    def keep_sending(connection: Connection[Any], stop: threading.Event) -> None:
        while not stop.is_set():
            if has_news.wait(_CHECK_SECONDS):
                has_news.clear()
                batch = [unsent.popleft() for _ in range(len(unsent))]
                payloads = [base64.b64encode(msgspec.msgpack.encode(item)).decode() for item in _join_deltas(batch)]
                connection.execute("SELECT pg_notify(%s, p) FROM unnest(%s::text[]) p", (channel, payloads))
                time.sleep(_GATHER_SECONDS)

    with _connection_thread(store, keep_sending):
        yield send


@contextmanager
def receiving(store: PostgresStore, on_news: Callable[[str, News], object]) -> Iterator[None]:
    """Inside this block, `on_news` is called on the current event loop."""
    loop = asyncio.get_running_loop()

    def keep_listening(connection: Connection[Any], stop: threading.Event) -> None:
        connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(_channel(store))))
        while not stop.is_set():
            for notification in connection.notifies(timeout=_CHECK_SECONDS):
                with suppress(ValueError, RuntimeError):  # The sender has another version, or the loop has closed.
                    loop.call_soon_threadsafe(on_news, *_decode(base64.b64decode(notification.payload)))

    with _connection_thread(store, keep_listening):
        yield


def _channel(store: PostgresStore) -> str:
    """Any role in the database may listen to any channel. So the name is a secret that comes from the store."""
    return f"goppi_{digest([store.identity, 'news'])[:32]}"


def _join_deltas(batch: list[tuple[str, News]]) -> Iterator[tuple[str, News]]:
    """Keep each run's news in order, and join neighbouring deltas into as few notifications as possible."""

    def key(item: tuple[str, News]) -> tuple[object, ...]:
        run_id, news = item
        return (run_id, news.asked, news.kind) if isinstance(news, Delta) else (run_id, news.seq)

    for _, group in groupby(sorted(batch, key=lambda item: item[0]), key):
        items = list(group)
        run_id, first = items[0]
        if isinstance(first, Committed):
            yield run_id, first
            continue
        text = "".join(news.text for _, news in items if isinstance(news, Delta))
        for start in range(0, len(text), _MAX_CHARACTERS):
            piece = text[start : start + _MAX_CHARACTERS]
            yield run_id, msgspec.structs.replace(first, text=piece, offset=first.offset + start)


@contextmanager
def _connection_thread(
    store: PostgresStore, work: Callable[[Connection[Any], threading.Event], None]
) -> Iterator[None]:
    """Inside this block, a thread runs `work`. After a lost connection it runs it again with a new one."""
    stop = threading.Event()

    def stay_connected() -> None:
        while not stop.is_set():
            try:
                with store.server.connect_outside_pool() as connection:
                    work(connection, stop)
            except Error as error:
                log.debug("The live feed is interrupted: %s", error)
                stop.wait(_CHECK_SECONDS)

    threads.submit(stay_connected)
    try:
        yield
    finally:
        stop.set()
