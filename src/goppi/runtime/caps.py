"""Dollar caps. A request reserves its highest possible cost before it is sent, and then counts what it did cost."""

import asyncio
import threading

from goppi.claude.quotes import Quote
from goppi.core.steps import Finish
from goppi.runtime.threads import deliver


class Cap:
    """The cap of one run. What is reserved or spent under it also counts against each cap above it.

    Any thread may use it. All the caps of one tree share a lock.
    """

    def __init__(self, usd: float | None, spent: float = 0, parent: Cap | None = None) -> None:
        self.usd = usd
        self.spent = spent
        self._reserved = 0.0
        self._reservations = 0
        self._ancestors: tuple[Cap, ...] = (parent, *parent._ancestors) if parent else ()
        self._lock: threading.Lock = parent._lock if parent else threading.Lock()
        self._waiting: list[asyncio.Future[None]] = []

    def available(self) -> float:
        return float("inf") if self.usd is None else self.usd - self.spent - self._reserved

    def tightest(self) -> Cap:
        """Of this cap and those above it, the one that has the least left."""
        return min((self, *self._ancestors), key=Cap.available) if self._ancestors else self

    async def reserve(self, quote: Quote, max_tokens: int, *, wait: bool = True) -> int | None:
        """Returns the `max_tokens` for which money is now reserved, which may be fewer. None if too little is left."""
        while True:
            with self._lock:
                tightest = self.tightest()
                if quote.total(max_tokens) <= tightest.available():
                    return self._add_reservation(quote, max_tokens)
                if not wait:
                    return None
                if not tightest._reservations:
                    fewer = min(max_tokens, quote.fit(tightest.available()))
                    return self._add_reservation(quote, fewer) if fewer else None
                # Most of a reservation comes back, so waiting is better than cutting the reply short.
                has_ended = asyncio.get_running_loop().create_future()
                tightest._waiting.append(has_ended)
            await has_ended

    def end_reservation(self, reserved: float, spent: float) -> None:
        """Replace a reservation by what the request has really cost."""
        with self._lock:
            for cap in (self, *self._ancestors):
                cap._reservations -= 1
                # Going back to exactly zero keeps rounding errors from adding up.
                cap._reserved = cap._reserved - reserved if cap._reservations else 0
                cap.spent += spent
                waiting, cap._waiting = cap._waiting, []
                for future in waiting:
                    deliver(future, None)

    def _add_reservation(self, quote: Quote, max_tokens: int) -> int:
        for cap in (self, *self._ancestors):
            cap._reservations += 1
            cap._reserved += quote.total(max_tokens)
        return max_tokens


class SharedCap(Cap):
    """A cap over unrelated runs, which is in no journal. `finish` is how a run ends when too little is left for it."""

    usd: float

    def __init__(self, usd: float, finish: Finish) -> None:
        super().__init__(usd)
        self.finish = finish
