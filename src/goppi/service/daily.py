"""A cap on what all runs in the store spend in a UTC day.

Within a process it is as hard as a run's own: each request reserves its worst case first. What other processes
spend is read from the store, a moment late, and what they have reserved is not seen at all.
"""

import asyncio
import logging
import math
import time
from itertools import islice

from goppi.core.errors import SetupError, StoreError
from goppi.core.steps import Finish
from goppi.core.values import DAY
from goppi.runtime.caps import SharedCap
from goppi.runtime.threads import in_thread
from goppi.store.base import Store

log = logging.getLogger("goppi")
REFRESH_SECONDS = 2.0
_SLOWEST_REFRESH_SECONDS = 15
_A_LARGE_REQUEST_USD = 0.1


class DailyCap(SharedCap):
    def __init__(self, store: Store, usd: float) -> None:
        if isinstance(usd, bool) or not isinstance(usd, int | float) or not 0 < usd < math.inf:
            raise SetupError(f"The daily cap is {usd!r}; give a number of dollars above zero.")
        detail = f"the next request might pass the service's cap of ${usd:g} a day, which starts afresh at 00:00 UTC."
        super().__init__(usd, Finish("stopped", "daily_usd", detail))
        self._store, self._day = store, -1
        self.has_stopped_a_run = False

    @property
    def is_reached(self) -> bool:
        """Spending stops short of a hard cap, so the sign is a run that did not fit. One huge prompt is no sign."""
        return self.spent >= self.usd or (self.has_stopped_a_run and self._is_near())

    def seconds_left(self) -> int:
        return math.ceil(DAY - time.time() % DAY)

    async def refresh(self) -> None:
        day, before = int(time.time() // DAY), self.spent
        stored = sum(spend.cost for spend in await in_thread(self._store.spending, since=day * DAY))
        with self._lock:
            if day == self._day:  # Our own count has what is not committed yet, and what broken attempts may cost.
                self.spent = max(self.spent, stored)
            else:
                self._day, self.spent, self.has_stopped_a_run = day, stored + self.spent - before, False
        if self._is_near() and not self.is_reached:
            self.has_stopped_a_run |= await in_thread(self._has_stopped_one_elsewhere, day * DAY)

    async def keep_fresh(self) -> None:
        took = 0.0
        while True:
            # A look reads the journal of every run in progress, and must stay a small part of the work.
            await asyncio.sleep(min(max(REFRESH_SECONDS, 20 * took), _SLOWEST_REFRESH_SECONDS, self.seconds_left()))
            began = time.monotonic()
            try:
                await self.refresh()
            except StoreError as error:
                log.warning("The daily cap cannot see what other processes spend: %s", error)
            took = time.monotonic() - began

    def _is_near(self) -> bool:
        return self.usd - self.spent < max(_A_LARGE_REQUEST_USD, self.usd / 50)

    def _has_stopped_one_elsewhere(self, since: float) -> bool:
        """On a worker, or before a restart."""
        newest = islice(self._store.runs(), 200)
        return any(run.reason == self.finish.reason and run.updated_at >= since for run in newest)
