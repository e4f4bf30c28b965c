"""A cap on what all runs in the store spend in a UTC day.

Within one process it is as exact as a run's own cap, because each request first reserves its highest possible cost.
What other processes spend is read from the store a moment later, and what they have reserved is not seen at all.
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
_MAX_REFRESH_SECONDS = 15
_LARGE_REQUEST_USD = 0.1


class DailyCap(SharedCap):
    def __init__(self, store: Store, usd: float) -> None:
        if isinstance(usd, bool) or not isinstance(usd, int | float) or not 0 < usd < math.inf:
            raise SetupError(f"The daily cap is {usd!r}; give a number of dollars above zero.")
        detail = f"the next request might pass the service's cap of ${usd:g} a day, which resets at 00:00 UTC."
        super().__init__(usd, Finish("stopped", "daily_usd", detail))
        self._store = store
        self._day = -1  # The UTC day that `spent` is for, counted from the epoch.
        self.has_stopped_a_run = False

    @property
    def is_reached(self) -> bool:
        """Whether new runs should be refused.

        Spending stops a little before the cap, so it also counts as reached once it has stopped a run. That applies
        only near the cap, because one huge prompt may not fit while ordinary ones still do.
        """
        return self.spent >= self.usd or (self.has_stopped_a_run and self._is_near())

    def seconds_left(self) -> int:
        return math.ceil(DAY - time.time() % DAY)

    async def refresh(self) -> None:
        day = int(time.time() // DAY)
        spent_before = self.spent
        stored = sum(spend.cost for spend in await in_thread(self._store.spending, since=day * DAY))
        with self._lock:
            if day == self._day:
                # This process's count may be higher: it includes unconfirmed costs, and those not committed yet.
                self.spent = max(self.spent, stored)
            else:
                spent_meanwhile = self.spent - spent_before
                self._day = day
                self.spent = stored + spent_meanwhile
                self.has_stopped_a_run = False
        if self._is_near() and not self.is_reached:
            self.has_stopped_a_run |= await in_thread(self._has_stopped_one_elsewhere, day * DAY)

    async def keep_fresh(self) -> None:
        took = 0.0
        while True:
            # A refresh reads the journal of every run in progress, so a slow one is repeated less often.
            await asyncio.sleep(min(max(REFRESH_SECONDS, 20 * took), _MAX_REFRESH_SECONDS, self.seconds_left()))
            began = time.monotonic()
            try:
                await self.refresh()
            except StoreError as error:
                log.warning("The daily cap cannot see what other processes spend: %s", error)
            took = time.monotonic() - began

    def _is_near(self) -> bool:
        return self.usd - self.spent < max(_LARGE_REQUEST_USD, self.usd / 50)

    def _has_stopped_one_elsewhere(self, since: float) -> bool:
        """Whether the cap has stopped a run in another process, such as a worker or this service before a restart."""
        newest = islice(self._store.runs(), 200)
        return any(run.reason == self.finish.reason and run.updated_at >= since for run in newest)
