"""Money is set aside before a request is sent, and settled afterwards."""

import asyncio

from goppi.claude.request import Quote


class Purse:
    """Requests that share a purse never reserve more, together, than its cap has left."""

    def __init__(self, cap: float | None, spent: float = 0) -> None:
        self.cap, self.spent = cap, spent
        self._open: list[float] = []
        self._settled: asyncio.Event | None = None

    def available(self) -> float:
        return float("inf") if self.cap is None else self.cap - self.spent - sum(self._open)

    async def reserve(self, quote: Quote, max_tokens: int) -> int:
        """The `max_tokens` for which money is now set aside, or zero if there is too little."""
        # Most of a reservation comes back, so waiting beats cutting the reply short.
        while quote.total(max_tokens) > self.available() and self._open:
            self._settled = self._settled or asyncio.Event()
            await self._settled.wait()
        if quote.total(max_tokens) > self.available():
            max_tokens = min(max_tokens, quote.fit(self.available()))
        if max_tokens:
            self._open.append(quote.total(max_tokens))
        return max_tokens

    def settle(self, reserved: float, cost: float) -> None:
        self._open.remove(reserved)
        self.spent += cost
        if self._settled:
            self._settled.set()
            self._settled = None
