"""Announcing runs that wait or have ended, signed as Standard Webhooks describes."""

import asyncio
import base64
import binascii
import hmac
import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import aiohttp

from goppi.claude.http import proxy_for, web_address
from goppi.core.errors import SetupError
from goppi.core.run import Run
from goppi.core.values import digest, encode

log = logging.getLogger("goppi")
RETRY_SECONDS = (1, 5, 30, 120, 600, 1800)
MAX_UNDELIVERED = 10_000
_AT_ONCE = 32
_TIMEOUT = aiohttp.ClientTimeout(total=15)


class Webhook:
    """Where to announce runs. A secret that begins with `whsec_` is base64; any other is used as it is."""

    def __init__(self, url: str, secret: str, *, retry_seconds: Sequence[float] = RETRY_SECONDS) -> None:
        if not (address := web_address(url)):
            raise SetupError("The webhook's address must look like https://host[:port][/path].")
        self.url, self.retry_seconds = address, retry_seconds
        encoded = secret.removeprefix("whsec_")
        try:
            self._key = secret.encode() if encoded == secret else base64.b64decode(encoded.encode(), validate=True)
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


class Courier:
    """Delivers in the background. A message names the run and says little else, so many fit in little memory."""

    def __init__(self, webhook: Webhook) -> None:
        self._webhook, self._proxy = webhook, proxy_for(webhook.url)
        self._session = aiohttp.ClientSession(timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar())
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._deliveries: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()
        self.given_up = 0

    def announce(self, run: Run[Any], journal_length: int) -> None:
        if len(self._deliveries) >= MAX_UNDELIVERED:
            self._give_up(run.id, f"{MAX_UNDELIVERED:,} others are undelivered")
            return
        data = {name: getattr(run, name) for name in ("id", "agent", "owner", "status", "reason", "cost")}
        data["pending"] = [{"id": call.id, "name": call.name, "needs": call.needs} for call in run.pending]
        body = encode({"type": f"run.{run.status}", "timestamp": datetime.now(UTC), "data": data})
        delivery = asyncio.create_task(self._deliver(run.id, f"msg_{digest([run.id, journal_length])}", body))
        self._deliveries.add(delivery)
        delivery.add_done_callback(self._deliveries.discard)

    async def close(self, seconds: float) -> None:
        """Messages that wait to be tried again are tried now, and the log names each run that stays untold."""
        self._closing.set()
        if self._deliveries and (late := (await asyncio.wait(self._deliveries, timeout=seconds))[1]):
            for delivery in late:
                delivery.cancel()
            await asyncio.wait(late)
        await self._session.close()

    async def _deliver(self, run_id: str, message_id: str, body: bytes) -> None:
        problem: str | None = "no answer before shutdown"
        try:
            for pause in (*self._webhook.retry_seconds, None):
                is_last = self._closing.is_set()
                async with self._slots:
                    problem = await self._post(message_id, body)
                if not problem or pause is None or is_last:
                    return
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), pause * random.uniform(0.75, 1.25))
        finally:
            if problem:
                self._give_up(run_id, problem)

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

    def _give_up(self, run_id: str, why: str) -> None:
        self.given_up += 1
        log.warning("The webhook was not told of run %s: %s", run_id, why)
