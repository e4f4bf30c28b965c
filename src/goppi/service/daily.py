"""A cap on what all runs in the store spend in a UTC day.

Within a process it is as hard as a run's own: each request reserves its worst case first. What other processes
spend is read from the store, a moment late.
"""

import asyncio
import logging
import math
import time

from goppi.core.errors import SetupError, StoreError
from goppi.core.steps import Finish
from goppi.runtime.purse import Allowance
from goppi.runtime.threads import in_thread
from goppi.store.base import Store

log = logging.getLogger("goppi")
DAY = 86_400
REFRESH_SECONDS = 2.0
_SLOWEST_REFRESH_SECONDS = 15


class DailyCap(Allowance):
    def __init__(self, store: Store, usd: float) -> None:
        if isinstance(usd, bool) or not isinstance(usd, int | float) or not 0 < usd < math.inf:
            raise SetupError(f"The daily cap is {usd!r}; give a number of dollars above zero.")
        detail = f"the next request might pass the service's cap of ${usd:g} a day, which starts afresh at 00:00 UTC."
        super().__init__(usd, Finish("stopped", "daily_usd", detail))
        self._store, self._day = store, -1
        self.has_stopped_a_run = False

    @property
    def is_reached(self) -> bool:
        """Spending stops short of a hard cap, so the sign that it has been reached is a run that did not fit."""
        assert self.cap
        return self.has_stopped_a_run or self.spent >= self.cap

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
