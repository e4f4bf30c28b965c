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
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Self

from goppi.claude.prices import read_usage
from goppi.claude.stream import Reader

_TRUSTED = 0.98  # Of a stated rate: requests do not arrive as evenly as they leave.
_HEADROOM_SECONDS = 0.25
_TOKENS_ROUNDED_BY = 500
# Refusals that recur mean that others share the limit: give up a tenth of it for each, and win that back slowly.
_KEPT_SHARE, _LEAST_SHARE, _REGAINED_SHARE = 0.9, 0.05, 0.001


@dataclass(slots=True)
class Bucket:
    """It fills at `rate` a second, up to `capacity`, and may go into debt."""

    rate: float
    capacity: float
    level: float
    at: float

    def add(self, amount: float, now: float) -> None:
        self.level = min(self.capacity, self._level(now) + amount)
        self.at = max(self.at, now)

    def wait(self, amount: float, now: float) -> float:
        """Seconds until it holds `amount`, or is full."""
        return max(0, min(amount, self.capacity) - self._level(now)) / self.rate

    def _level(self, now: float) -> float:
        return min(self.capacity, self.level + self.rate * max(0, now - self.at))


@dataclass(frozen=True, slots=True)
class Reading:
    limit: int  # For a minute.
    remaining: int

    @classmethod
    def of(cls, name: str, headers: Mapping[str, str]) -> Self | None:
        try:
            limit, remaining = (int(headers[f"anthropic-ratelimit-{name}-{part}"]) for part in ("limit", "remaining"))
        except (KeyError, ValueError):
            return None
        return cls(limit, max(0, min(remaining, limit))) if 0 < limit < 2**53 else None


class Allowance:
    def __init__(self, name: str) -> None:
        self.name = name
        self.taken = 0.0  # So far, also from before the limit was known.
        self.stated: Bucket | None = None
        self._short: Bucket | None = None  # For a server that enforces by the second, which no header shows.
        self._share = 1.0
        self._rounding = 0 if name == "requests" else _TOKENS_ROUNDED_BY

    def wait(self, amount: float, now: float) -> float:
        if not self.stated:
            return 0
        amount += self.stated.rate * _HEADROOM_SECONDS
        return max(self.stated.wait(amount + self._rounding, now), self._short.wait(amount, now) if self._short else 0)

    def take(self, amount: float, now: float) -> None:
        self.taken += amount
        for bucket in filter(None, (self.stated, self._short)):
            bucket.add(-amount / self._share, now)

    def learn(self, reading: Reading, cost: float, sent_at: float, taken_since: float, now: float) -> None:
        """From the response to a request that cost `cost`. Others may share the limit, so the lower level stands."""
        rate = reading.limit / 60 * _TRUSTED
        # No header gives the largest burst, so it is the most that the bucket has been seen to hold.
        capacity = min(reading.limit, max(rate, reading.remaining and reading.remaining + cost))
        level = reading.remaining + rate * (now - sent_at) - taken_since
        if (known := self.stated) and known.rate == rate and known.capacity >= capacity:
            known.add(0, now)
            known.level = min(known.level, level)
        else:
            self.stated = Bucket(rate, capacity, min(capacity, level), now)

    def lacked(self, amount: float, reading: Reading | None) -> bool:
        return reading is not None and reading.remaining < amount + self._rounding

    def forbid_bursts(self, now: float) -> None:
        if self.stated:
            self._short = Bucket(self.stated.rate, self.stated.rate, 0, now)

    def slow_down(self) -> None:
        self._share = max(_LEAST_SHARE, self._share * _KEPT_SHARE)

    def speed_up(self) -> None:
        self._share = min(1, self._share + _REGAINED_SHARE)

    def forget_refusals(self) -> None:
        self._short, self._share = None, 1


# A refusal comes back sooner than a reply. So past its first few requests a burst is staggered, at a rate that grows
# with each one, and the first 429 stops it with most of it unsent.
_FIRST_FEW, _GROWTH = 8, 0.5
_COLD_RATE, _LOWEST_TIER = 10, 4_000 / 60  # Requests a second.
_WARY_SECONDS = 60  # For so long after a wait, what it taught is kept.
_FADING = 0.95
_MOST_PACERS = 1_000


class _Recent:
    """The ratio of two sums in which older terms fade. It begins with a guess."""

    def __init__(self, above: float, below: float) -> None:
        self._above, self._below = above, below
        self.ratio = above / below

    def add(self, above: float, below: float) -> None:
        self._above, self._below = self._above * _FADING + above, self._below * _FADING + below
        self.ratio = self._above / max(1, self._below)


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
        self._first_rate: float = _COLD_RATE
        self._stagger = Bucket(_COLD_RATE, _FIRST_FEW, _FIRST_FEW, 0)
        self._held_until = self._wary_until = self._refused_at = 0.0
        # Tokens counted for each one estimated, and tokens generated for each reply.
        self._inputs, self._outputs = _Recent(10_000, 10_000), _Recent(300, 1)
        self._queue: list[tuple[tuple[bool, float], int, Ticket, concurrent.futures.Future[None]]] = []
        self._order = itertools.count()
        self._timers: dict[asyncio.AbstractEventLoop, asyncio.TimerHandle | None] = {}

    async def admit(self, reader: Reader, input_tokens: int, rank: tuple[bool, float]) -> Ticket:
        """`input_tokens` leaves out cache reads. The lowest `rank` goes first: old runs, before their caches expire."""
        ticket = Ticket(self, reader, input_tokens)
        with self._lock:
            now = time.monotonic()
            if not self._queue:
                self._rest(now)
                if self._wait(ticket, now) <= 0:
                    self._grant(ticket, now)
                    return ticket
            granted: concurrent.futures.Future[None] = concurrent.futures.Future()
            heapq.heappush(self._queue, (rank, next(self._order), ticket, granted))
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
            self._stagger = Bucket(self._first_rate, _FIRST_FEW, 1, self._held_until)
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
        reader, costs = ticket.reader, self._counted(ticket, ended)
        readings = [None if ticket.answered else Reading.of(each.name, reader.headers) for each in self._allowances]
        for allowance, reading, cost, charged, before in zip(
            self._allowances, readings, costs, ticket.charged, ticket.taken_before, strict=True
        ):
            since = allowance.taken - before - charged
            allowance.take(cost - charged, now)
            if reading:
                allowance.learn(reading, cost, ticket.granted_at, since, now)
        if reader.status == 429:
            self._refused(ticket, readings, now)
        elif reader.message and not ticket.answered:
            self._accepted(now)
        ticket.charged, ticket.answered = costs, True

    def _counted(self, ticket: Ticket, ended: bool) -> list[float]:
        """What the server has counted, which also improves the next estimates."""
        if not (message := ticket.reader.message):
            return [0, 0, 0]
        parts = [read_usage(part) for part in message["usage"].get("iterations") or [message["usage"]]]
        uncached, output = sum(part.prompt - part.cache_read for part in parts), sum(part.output for part in parts)
        if ended and output and ticket.reader.is_whole:
            self._outputs.add(output, 1)
            self._inputs.add(uncached, ticket.input_tokens)
        return [1, uncached, output if ended else ticket.charged[-1]]

    def _accepted(self, now: float) -> None:
        requests = self._allowances[0].stated
        self._first_rate = max(_COLD_RATE, requests.rate) if requests else _LOWEST_TIER
        self._stagger.rate = max(self._stagger.rate, self._first_rate)
        self.is_needed = now < self._wary_until or any(allowance.stated for allowance in self._allowances)
        for allowance in self._allowances:
            allowance.speed_up()

    def _refused(self, ticket: Ticket, readings: list[Reading | None], now: float) -> None:
        explained = any(map(Allowance.lacked, self._allowances, ticket.charged, readings))
        again = 0 < self._refused_at < ticket.granted_at
        self._refused_at = now
        for allowance in self._allowances:
            if again:
                allowance.slow_down()
            if not explained:
                allowance.forbid_bursts(now)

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
                    self._stagger.rate += _GROWTH
                    granted.set_result(None)
            self._timers.clear()

    def _rest(self, now: float) -> None:
        """With nobody waiting, the next burst starts afresh."""
        self._stagger.rate = self._first_rate
        if now > self._wary_until:
            self._refused_at = 0
            for allowance in self._allowances:
                allowance.forget_refusals()

    def _costs(self, ticket: Ticket) -> list[float]:
        return [1, ticket.input_tokens * self._inputs.ratio, self._outputs.ratio]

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
