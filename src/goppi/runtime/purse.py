"""Money is set aside before a request is sent, and settled afterwards, in a run's purse and in all above it."""

import asyncio
import threading

from goppi.claude.request import Quote
from goppi.core.steps import Finish
from goppi.runtime.threads import deliver


class Purse:
    """Requests under a purse never reserve more, together, than its cap has left. Any thread may use it."""

    def __init__(self, cap: float | None, spent: float = 0, parent: "Purse | None" = None) -> None:
        self.cap, self.spent = cap, spent
        self._reserved, self._open = 0.0, 0
        self._above: tuple[Purse, ...] = (parent, *parent._above) if parent else ()
        self._lock: threading.Lock = parent._lock if parent else threading.Lock()
        self._waiting: list[asyncio.Future[None]] = []

    def available(self) -> float:
        return float("inf") if self.cap is None else self.cap - self.spent - self._reserved

    def tightest(self) -> "Purse":
        return min((self, *self._above), key=Purse.available) if self._above else self

    async def reserve(self, quote: Quote, max_tokens: int) -> int:
        """The `max_tokens` for which money is now set aside, or zero if there is too little."""
        while True:
            with self._lock:
                tightest = self.tightest()
                fits = quote.total(max_tokens) <= tightest.available()
                if fits or not tightest._open:
                    max_tokens = max_tokens if fits else min(max_tokens, quote.fit(tightest.available()))
                    if max_tokens:
                        self._set_aside(quote.total(max_tokens))
                    return max_tokens
                # Most of a reservation comes back, so waiting beats cutting the reply short.
                tightest._waiting.append(settled := asyncio.get_running_loop().create_future())
            await settled

    def reserve_now(self, dollars: float) -> bool:
        with self._lock:
            if fits := dollars <= self.tightest().available():
                self._set_aside(dollars)
            return fits

    def settle(self, reserved: float, cost: float) -> None:
        with self._lock:
            for purse in (self, *self._above):
                purse._open -= 1
                purse._reserved = purse._reserved - reserved if purse._open else 0
                purse.spent += cost
                waiting, purse._waiting = purse._waiting, []
                for future in waiting:
                    deliver(future, None)

    def _set_aside(self, dollars: float) -> None:
        for purse in (self, *self._above):
            purse._open += 1
            purse._reserved += dollars


class Allowance(Purse):
    """A cap over unrelated runs, which no journal holds. `finish` is how one of them ends when too little is left."""

    def __init__(self, cap: float, finish: Finish) -> None:
        super().__init__(cap)
        self.finish = finish
