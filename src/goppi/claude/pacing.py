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
