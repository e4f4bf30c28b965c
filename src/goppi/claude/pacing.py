"""Holding requests back before the server would refuse them. One pacer serves an account and a model.

It only delays: whether to try again is decided elsewhere. Any thread and any event loop may use it, and none of them
waits for another, since each loop that has a request in the queue keeps a timer of its own.
"""

import asyncio
import concurrent.futures
import heapq
import itertools
import os
import random
import threading
import time
from collections.abc import Hashable

from goppi.claude.allowance import Allowance, Bucket, Reading
from goppi.claude.prices import read_usage
from goppi.claude.stream import Reader

# A refusal comes back sooner than a reply. So past its first few requests a burst is staggered, at a rate that starts
# from the lowest tier's and grows, and the first 429 stops it with most of it unsent.
_FIRST_FEW, _FIRST_RATE = 8, 4_000 / 60
_WARY_SECONDS = 60  # After a wait, requests stay staggered; after a 429, they keep to each second's share.
_FIRST_OUTPUT_GUESS, _NEWEST_REPLY_WEIGHT = 300, 0.1
_MOST_PACERS = 1_000


class Ticket:
    """Leave to send one request. Leaving the block settles it by what `reader` then holds."""

    def __init__(self, pacer: "Pacer", reader: Reader, input_tokens: int) -> None:
        self._pacer, self.reader, self.input_tokens = pacer, reader, input_tokens
        self.granted_at = 0.0
        self.charged: list[float] = []  # By allowance, as far as is known.
        self.taken_before: list[float] = []
        self.answered = False

    def __enter__(self) -> None:
        self.reader.on_start.append(lambda: self._pacer.settle(self, ended=False))

    def __exit__(self, *_: object) -> None:
        self._pacer.settle(self, ended=True)


class Pacer:
    def __init__(self) -> None:
        self.is_needed = True  # Until the server has accepted a request and named no limit.
        self._lock = threading.Lock()
        self._allowances = [Allowance(name) for name in ("requests", "input-tokens", "output-tokens")]
        self._stagger = Bucket(_FIRST_RATE, _FIRST_FEW, _FIRST_FEW, 0)
        self._held_until = self._wary_until = 0.0
        self._usual_output: float | None = None
        self._queue: list[tuple[float, int, Ticket, concurrent.futures.Future[None]]] = []
        self._order = itertools.count()
        self._timers: dict[asyncio.AbstractEventLoop, asyncio.TimerHandle | None] = {}

    async def admit(self, reader: Reader, input_tokens: int, began: float) -> Ticket:
        """`input_tokens` leaves out cache reads. Runs that `began` earlier go first, before their caches expire."""
        ticket = Ticket(self, reader, input_tokens)
        with self._lock:
            now = time.monotonic()
            if not self._queue:
                self._rest(now)
                if self._wait(ticket, now) <= 0:
                    self._grant(ticket, now)
                    return ticket
            granted: concurrent.futures.Future[None] = concurrent.futures.Future()
            heapq.heappush(self._queue, (began, next(self._order), ticket, granted))
            self._timers.setdefault(asyncio.get_running_loop(), None)
        self._look()
        try:
            await asyncio.wrap_future(granted)
        except BaseException:
            granted.cancel()
            self.settle(ticket, ended=True)
            raise
        return ticket

    def hold(self, seconds: float) -> None:
        """The server is crowded: everyone waits, and then one goes ahead of the rest."""
        with self._lock:
            self.is_needed = True
            jitter = random.uniform(0, min(seconds / 4, 1))  # Other processes were told the same.
            self._held_until = max(self._held_until, time.monotonic() + seconds + jitter)
            self._stagger = Bucket(_FIRST_RATE, _FIRST_FEW, 1, self._held_until)
            self._wary_until = self._held_until + _WARY_SECONDS

    def settle(self, ticket: Ticket, *, ended: bool) -> None:
        """Replace estimates by counts: the input's when the response begins, and the output's when it has ended."""
        with self._lock:
            if ticket.charged:
                self._settle(ticket, ended, time.monotonic())
            loops = list(self._timers)
        for loop in loops:
            try:
                loop.call_soon_threadsafe(self._look)
            except RuntimeError:  # It has closed.
                with self._lock:
                    self._timers.pop(loop, None)

    def _settle(self, ticket: Ticket, ended: bool, now: float) -> None:
        reader, costs = ticket.reader, [0.0, 0.0, 0.0]
        if reader.message:
            reported = reader.message["usage"]
            parts = [read_usage(part) for part in reported.get("iterations") or [reported]]
            output = sum(part.output for part in parts) if ended else ticket.charged[-1]
            costs = [1, sum(part.prompt - part.cache_read for part in parts), output]
            if reader.is_whole and ended and output:
                usual = self._usual_output or output
                self._usual_output = usual + (output - usual) * _NEWEST_REPLY_WEIGHT
        for allowance, cost, charged, before in zip(
            self._allowances, costs, ticket.charged, ticket.taken_before, strict=True
        ):
            since = allowance.taken - before - charged
            allowance.take(cost - charged, now)
            if not ticket.answered and (reading := Reading.of(allowance.name, reader.headers)):
                allowance.learn(reading, cost, ticket.granted_at, since, now)
            if reader.status == 429:
                allowance.forbid_bursts(now)
        if reader.message and not ticket.answered and now > self._wary_until:
            self.is_needed = any(allowance.stated for allowance in self._allowances)
        ticket.charged, ticket.answered = costs, True

    def _look(self) -> None:
        """Let go all that may go, whichever loop they are on, and set this loop's timer for the next."""
        loop = asyncio.get_running_loop()
        with self._lock:
            if timer := self._timers.get(loop):
                timer.cancel()
            now = time.monotonic()
            while self._queue:
                _, _, ticket, granted = self._queue[0]
                if not granted.cancelled() and (wait := self._wait(ticket, now)) > 0:
                    self._timers[loop] = loop.call_later(wait, self._look)
                    return
                heapq.heappop(self._queue)
                if granted.set_running_or_notify_cancel():
                    self._grant(ticket, now)
                    self._stagger.rate += 1
                    granted.set_result(None)
            self._timers.clear()

    def _rest(self, now: float) -> None:
        """With nobody waiting, the next burst starts afresh."""
        requests = self._allowances[0].stated
        self._stagger.rate = max(_FIRST_RATE, requests.rate if requests else 0)
        if now > self._wary_until:
            for allowance in self._allowances:
                allowance.allow_bursts()

    def _costs(self, ticket: Ticket) -> list[float]:
        return [1, ticket.input_tokens, self._usual_output or _FIRST_OUTPUT_GUESS]

    def _wait(self, ticket: Ticket, now: float) -> float:
        if not self.is_needed:
            return 0
        waits = (each.wait(cost, now) for each, cost in zip(self._allowances, self._costs(ticket), strict=True))
        return max(self._held_until - now, self._stagger.wait(1, now), *waits)

    def _grant(self, ticket: Ticket, now: float) -> None:
        ticket.granted_at, ticket.charged = now, self._costs(ticket)
        ticket.taken_before = [allowance.taken for allowance in self._allowances]
        self._stagger.add(-self.is_needed, now)
        for allowance, cost in zip(self._allowances, ticket.charged, strict=True):
            allowance.take(cost, now)


_pacers: dict[tuple[Hashable, str], Pacer] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pacers.clear)


def pacer_for(account: Hashable, model: str) -> Pacer:
    if pacer := _pacers.get((account, model)):
        return pacer
    if len(_pacers) >= _MOST_PACERS:
        _pacers.clear()
    return _pacers.setdefault((account, model), Pacer())
