"""The webhook, which is told of each run that waits or ends. Its messages are signed as Standard Webhooks describes."""

import asyncio
import base64
import binascii
import hmac
import logging
import random
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp

from goppi.claude.transports.http import proxy_for, web_address
from goppi.core.errors import NotFound, SetupError, StoreError
from goppi.core.values import digest, encode
from goppi.runtime.threads import in_thread
from goppi.store import trees
from goppi.store.base import Ending, Store

log = logging.getLogger("goppi")
RETRY_SECONDS = (1, 5, 30, 120, 600, 1800, 7200, 18_000, 28_800, 28_800)
POLL_SECONDS = 1.0
_TIMEOUT = aiohttp.ClientTimeout(total=15)
# Other processes do not see a message for this long after it is taken. This is longer than one delivery's timeout.
_HIDDEN_SECONDS = 20.0
_CLOSE_SECONDS = 3
_DELIVERIES_AT_ONCE = 32


class Webhook:
    """Where to announce runs. A secret that begins with `whsec_` is base64, and any other is used as it is."""

    def __init__(self, url: str, secret: str, *, retry_seconds: Sequence[float] = RETRY_SECONDS) -> None:
        if not (address := web_address(url)):
            raise SetupError("The webhook's address must look like https://host[:port][/path].")
        self.url = address
        self.retry_seconds = retry_seconds
        self._key = secret.encode()
        if secret.startswith("whsec_"):
            try:
                self._key = base64.b64decode(self._key.removeprefix(b"whsec_"), validate=True)
            except binascii.Error:
                raise SetupError("The webhook's secret begins with whsec_, so the rest must be base64.") from None
        if not self._key:
            raise SetupError("The webhook's secret is empty.")

    def headers(self, message_id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        signature = hmac.digest(self._key, f"{message_id}.{now}.".encode() + body, "sha256")
        return {
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
            "content-type": "application/json",
            "user-agent": "goppi",
        }


class WebhookSender:
    """Sends each ending in the store's outbox at least once, whichever process put it there."""

    def __init__(self, webhook: Webhook, store: Store, agents: Collection[str]) -> None:
        self.lost = 0  # How many messages were dropped after their last try.
        self._webhook = webhook
        self._proxy = proxy_for(webhook.url)
        self._store = store
        self._agents = agents
        self._session = aiohttp.ClientSession(timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar())
        self._deliveries: set[asyncio.Task[None]] = set()
        self._woken = asyncio.Event()
        self._is_closing = False
        self._poll_task = asyncio.create_task(self._keep_polling())

    def wake(self) -> None:
        self._woken.set()

    async def close(self) -> None:
        """Messages whose time has come get a few seconds to go out. The others stay in the store."""
        self._is_closing = True
        self.wake()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._poll_task
                await asyncio.gather(*self._deliveries)
        for delivery in self._deliveries:
            delivery.cancel()
        await asyncio.gather(*self._deliveries, return_exceptions=True)
        await self._session.close()

    async def _keep_polling(self) -> None:
        while not self._is_closing:
            await self._start_deliveries()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._woken.wait()
            self._woken.clear()
        await self._start_deliveries()

    async def _start_deliveries(self) -> None:
        room = _DELIVERIES_AT_ONCE - len(self._deliveries)
        now = time.time()
        with suppress(StoreError):  # The messages stay in the outbox, and the scheduler's sweep logs the failure.
            for ending in await in_thread(self._store.outbox.take, self._agents, room, now, now + _HIDDEN_SECONDS):
                delivery = asyncio.create_task(self._deliver(ending))
                self._deliveries.add(delivery)
                delivery.add_done_callback(self._on_delivery_done)

    def _on_delivery_done(self, delivery: asyncio.Task[None]) -> None:
        self._deliveries.discard(delivery)
        self.wake()

    async def _deliver(self, ending: Ending) -> None:
        outbox = self._store.outbox
        delays_left = self._webhook.retry_seconds[ending.tries - 1 :]
        try:
            message_id, body = await in_thread(_message, self._store, ending)
            failure = await self._post(message_id, body)
            if failure and delays_left:
                await in_thread(outbox.put_off, ending, time.time() + delays_left[0] * random.uniform(0.75, 1.25))
                return
            await in_thread(outbox.remove, ending)
            if failure:
                self.lost += 1
                log.warning("The webhook was not told of run %s: %s", ending.run_id, failure)
        except NotFound:
            pass  # The run has been pruned.
        except StoreError as error:
            log.warning("The webhook for run %s will be sent when the store works again: %s", ending.run_id, error)

    async def _post(self, message_id: str, body: bytes) -> str | None:
        """Returns what went wrong, if anything did. That text leaves out the address, which may contain a secret."""
        headers = self._webhook.headers(message_id, body)
        try:
            async with self._session.post(
                self._webhook.url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                return None if 200 <= response.status < 300 else f"status {response.status}"
        except (aiohttp.ClientError, OSError) as error:
            return type(error).__name__


def _message(store: Store, ending: Ending) -> tuple[str, bytes]:
    """The id and body of a message. It shows the run as it was at that ending, and its children as they are now."""
    stored = store.load(ending.run_id)
    state = stored.fold(stored.entries[: ending.seq + 1])
    ended_at = state.last_at
    run = state.snapshot(below=trees.catch_up(store, state))
    data = {name: getattr(run, name) for name in ("id", "agent", "owner", "status", "reason", "cost")}
    data["pending"] = [{"id": call.id, "name": call.name, "needs": call.needs} for call in run.pending]
    body = {"type": f"run.{run.status}", "timestamp": datetime.fromtimestamp(ended_at, UTC), "data": data}
    return f"msg_{digest([run.id, ending.seq, ended_at])}", encode(body)
