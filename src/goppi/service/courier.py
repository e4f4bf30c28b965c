"""Telling the webhook of each ending in the store's outbox, at least once, whichever process put it there."""

import asyncio
import logging
import random
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp

from goppi.claude.transports.http import proxy_for
from goppi.core.errors import NotFound, StoreError
from goppi.core.state import INTERRUPTED
from goppi.core.values import digest, encode
from goppi.runtime.threads import in_thread
from goppi.service.feed import FeedingWriter
from goppi.service.webhooks import Webhook
from goppi.store import trees
from goppi.store.base import Append, Ending, Store

log = logging.getLogger("goppi")
POLL_SECONDS = 1.0
TAKEN_SECONDS = 20.0  # Longer than a try. After that its process counts as gone.
_AT_ONCE = 32
_TIMEOUT = aiohttp.ClientTimeout(total=15)


class AnnouncingWriter(FeedingWriter):
    async def write(self, append: Append) -> bool:
        if append.releases and append.totals:
            append.announces = append.totals.status != "running" and append.totals.reason != INTERRUPTED.reason
        return await super().write(append)


class Courier:
    def __init__(self, webhook: Webhook, store: Store, agents: Collection[str]) -> None:
        self._webhook, self._proxy, self._store, self._agents = webhook, proxy_for(webhook.url), store, agents
        self._session = aiohttp.ClientSession(timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar())
        self._deliveries: set[asyncio.Task[None]] = set()
        self._woken, self._closing = asyncio.Event(), False
        self._looking = asyncio.create_task(self._keep_looking())
        self.given_up = 0

    def wake(self) -> None:
        self._woken.set()

    async def close(self, seconds: float) -> None:
        """What is due has this long to go out. The rest stays in the store."""
        self._closing = True
        self.wake()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._looking
                await asyncio.gather(*self._deliveries)
        for delivery in self._deliveries:
            delivery.cancel()
        await asyncio.gather(*self._deliveries, return_exceptions=True)
        await self._session.close()

    async def _keep_looking(self) -> None:
        while not self._closing:
            await self._look()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._woken.wait()
            self._woken.clear()
        await self._look()

    async def _look(self) -> None:
        room, now = _AT_ONCE - len(self._deliveries), time.time()
        with suppress(StoreError):  # The sweep says so, and the rows stay.
            for ending in await in_thread(self._store.outbox.take, self._agents, room, now, now + TAKEN_SECONDS):
                self._deliveries.add(delivery := asyncio.create_task(self._deliver(ending)))
                delivery.add_done_callback(self._make_room)

    def _make_room(self, delivery: asyncio.Task[None]) -> None:
        self._deliveries.discard(delivery)
        self.wake()

    async def _deliver(self, ending: Ending) -> None:
        outbox, pauses = self._store.outbox, self._webhook.retry_seconds[ending.tries - 1 :]
        try:
            problem = await self._post(*await in_thread(_message, self._store, ending))
            if problem and pauses:
                await in_thread(outbox.put_off, ending, time.time() + pauses[0] * random.uniform(0.75, 1.25))
                return
            await in_thread(outbox.remove, ending)
            if problem:
                self.given_up += 1
                log.warning("The webhook was not told of run %s: %s", ending.run_id, problem)
        except NotFound:
            pass  # It has been pruned.
        except StoreError as error:
            log.warning("The webhook is told of run %s once the store works again: %s", ending.run_id, error)

    async def _post(self, message_id: str, body: bytes) -> str | None:
        """What went wrong, in words that leave out the address, which may hold a secret."""
        url, headers = self._webhook.url, self._webhook.headers(message_id, body)
        try:
            async with self._session.post(
                url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                return None if 200 <= response.status < 300 else f"status {response.status}"
        except (aiohttp.ClientError, OSError) as error:
            return type(error).__name__


def _message(store: Store, ending: Ending) -> tuple[str, bytes]:
    """Its id and body. The run is as it was at that ending, and its children as they are now."""
    stored = store.load(ending.run_id)
    state = stored.fold(stored.entries[: ending.seq + 1])
    at, run = state.last_at, state.snapshot(below=trees.catch_up(store, state))
    data = {name: getattr(run, name) for name in ("id", "agent", "owner", "status", "reason", "cost")}
    data["pending"] = [{"id": call.id, "name": call.name, "needs": call.needs} for call in run.pending]
    body = {"type": f"run.{run.status}", "timestamp": datetime.fromtimestamp(at, UTC), "data": data}
    return f"msg_{digest([run.id, ending.seq, at])}", encode(body)
