"""Rate limits: what is left of each, and the pacer that delays requests before the server would refuse them.

There is one pacer for each account and model. It only delays; `Retries` decides whether to send a request again.
Any thread and any event loop may use it. No loop depends on another, because each loop with a request in the queue
keeps its own timer.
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
from typing import NamedTuple

from goppi.claude.prices import read_usage
from goppi.claude.stream import Reader

_USED_SHARE_OF_RATE = 0.98  # Requests do not arrive as evenly as they leave, so we stay a little below the limit.
_HEADROOM_SECONDS = 0.25
_TOKEN_ROUNDING_ERROR = 500  # The headers round token counts to the nearest thousand.

# Repeated refusals mean that other processes share the limit. Each one cuts our share by a tenth, and each accepted
# request wins a little of it back.
_SHARE_AFTER_REFUSAL = 0.9
_SHARE_REGAINED = 0.001
_SMALLEST_SHARE = 0.05

# A refusal comes back sooner than a reply. So only the first few requests of a burst go at once, and the rest follow
# at a growing rate. The first 429 then stops the burst while most of it is still unsent. Rates are requests a second.
_BURST_AT_ONCE = 8
_BURST_RATE_GROWTH = 0.5
_BURST_RATE_AT_FIRST = 10  # This applies until the server has accepted a request.
_LOWEST_TIER_RATE = 4_000 / 60

_CAUTIOUS_SECONDS = 60  # The reduced rate is kept for this long after a pause.
_WEIGHT_OF_PAST = 0.95
_MOST_PACERS = 1_000


@dataclass(slots=True, kw_only=True)
class _Bucket:
    """A token bucket. It fills at `rate` a second up to `capacity`, and its level may fall below zero."""

    rate: float
    capacity: float
    level: float
    updated_at: float

    def refill(self, now: float) -> None:
        if now > self.updated_at:
            level = self.level + self.rate * (now - self.updated_at)
            self.level = level if level < self.capacity else self.capacity
            self.updated_at = now

    def take(self, amount: float, now: float) -> None:
        """A negative amount is given back."""
        self.refill(now)
        self.level = min(self.capacity, self.level - amount)

    def seconds_until(self, amount: float, now: float) -> float:
        """The time until the bucket has `amount` in it, or is full."""
        self.refill(now)
        if amount <= self.level:
            return 0
        return (min(amount, self.capacity) - self.level) / self.rate


class Reading(NamedTuple):
    """What the headers of one response say about one limit."""

    per_minute: int
    remaining: int


class RateLimit:
    """What is left of one limit, going by the server's headers and by all that we have sent since."""

    def __init__(self, name: str) -> None:
        self.taken = 0.0  # The total so far, including what was sent before the limit was known.
        self.bucket: _Bucket | None = None  # It is None until a response has stated the limit.
        self._second_bucket: _Bucket | None = None  # Some servers enforce a limit by the second, which no header shows.
        self._share = 1.0
        self._rounding_error = 0 if name == "requests" else _TOKEN_ROUNDING_ERROR
        self._limit_header = f"anthropic-ratelimit-{name}-limit"
        self._remaining_header = f"anthropic-ratelimit-{name}-remaining"

    def read(self, headers: Mapping[str, str]) -> Reading | None:
        """None if the headers are missing or make no sense."""
        try:
            per_minute = int(headers[self._limit_header])
            remaining = int(headers[self._remaining_header])
        except KeyError, ValueError:
            return None
        return Reading(per_minute, max(0, min(remaining, per_minute))) if 0 < per_minute < 2**53 else None

    def seconds_until(self, amount: float, now: float) -> float:
        if not self.bucket:
            return 0
        amount += self.bucket.rate * _HEADROOM_SECONDS
        seconds = self.bucket.seconds_until(amount + self._rounding_error, now)
        return max(seconds, self._second_bucket.seconds_until(amount, now)) if self._second_bucket else seconds

    def take(self, amount: float, now: float) -> None:
        self.taken += amount
        if self.bucket:
            self.bucket.take(amount / self._share, now)
        if self._second_bucket:
            self._second_bucket.take(amount / self._share, now)

    def learn(self, reading: Reading, *, amount: float, sent_at: float, taken_since: float, now: float) -> None:
        """Update the bucket from the response to a request that used `amount`."""
        rate = reading.per_minute / 60 * _USED_SHARE_OF_RATE
        # No header gives the capacity, so we use the highest level that the server's bucket has been seen to have.
        level_before = reading.remaining + amount if reading.remaining else 0
        capacity = min(reading.per_minute, max(rate, level_before))
        level = reading.remaining + rate * (now - sent_at) - taken_since
        if (bucket := self.bucket) and bucket.rate == rate and bucket.capacity >= capacity:
            bucket.refill(now)
            bucket.level = min(bucket.level, level)  # Other processes may share the limit, so the lower level wins.
        else:
            self.bucket = _Bucket(rate=rate, capacity=capacity, level=min(capacity, level), updated_at=now)

    def explains_refusal(self, amount: float, headers: Mapping[str, str]) -> bool:
        """Whether the headers of a 429 show that less than `amount` was left of this limit."""
        reading = self.read(headers)
        return reading is not None and reading.remaining < amount + self._rounding_error

    def forbid_bursts(self, now: float) -> None:
        if self.bucket:
            self._second_bucket = _Bucket(rate=self.bucket.rate, capacity=self.bucket.rate, level=0, updated_at=now)

    def slow_down(self) -> None:
        self._share = max(_SMALLEST_SHARE, self._share * _SHARE_AFTER_REFUSAL)

    def speed_up(self) -> None:
        self._share = min(1, self._share + _SHARE_REGAINED)

    def forget_refusals(self) -> None:
        self._second_bucket = None
        self._share = 1


class _RecentRatio:
    """The ratio of two sums in which older terms weigh less. The first two terms are a guess."""

    def __init__(self, numerator: float, denominator: float) -> None:
        self._numerator = numerator
        self._denominator = denominator
        self.ratio = numerator / denominator

    def add(self, numerator: float, denominator: float) -> None:
        self._numerator = self._numerator * _WEIGHT_OF_PAST + numerator
        self._denominator = self._denominator * _WEIGHT_OF_PAST + denominator
        self.ratio = self._numerator / max(1, self._denominator)


class Permit:
    """Permission to send one request. Send it inside `with permit:`, so that real counts replace the estimates."""

    def __init__(self, pacer: Pacer, reader: Reader, input_tokens: int) -> None:
        self._pacer = pacer
        self.reader = reader
        self.input_tokens = input_tokens
        self.granted_at = 0.0
        self.has_response = False
        # Once the permit is granted, each of these lists has one number for each of the pacer's limits.
        self.amounts: list[float] = []  # What this request has taken.
        self.taken_at_grant: list[float] = []  # What all requests had taken, including this one.

    def __enter__(self) -> None:
        self.reader.on_start.append(lambda: self._pacer.correct(self, ended=False))

    def __exit__(self, *_: object) -> None:
        self._pacer.correct(self, ended=True)


class _Waiter(NamedTuple):
    rank: tuple[bool, float]
    arrival: int  # It breaks ties, so that the later fields are never compared.
    permit: Permit
    granted: concurrent.futures.Future[None]


class Pacer:
    def __init__(self) -> None:
        self.is_needed = True  # It turns false when the server accepts a request and states no limit.
        self._lock = threading.Lock()
        self._limits = [RateLimit(name) for name in ("requests", "input-tokens", "output-tokens")]
        self._first_burst_rate: float = _BURST_RATE_AT_FIRST
        self._burst = _Bucket(rate=_BURST_RATE_AT_FIRST, capacity=_BURST_AT_ONCE, level=_BURST_AT_ONCE, updated_at=0)
        self._paused_until = 0.0
        self._cautious_until = 0.0
        self._refused_at = 0.0
        self._input_per_estimate = _RecentRatio(10_000, 10_000)
        self._output_per_reply = _RecentRatio(300, 1)
        self._queue: list[_Waiter] = []
        self._arrivals = itertools.count()
        self._timers: dict[asyncio.AbstractEventLoop, asyncio.TimerHandle | None] = {}

    async def admit(self, reader: Reader, input_tokens: int, rank: tuple[bool, float]) -> Permit:
        """Wait until the limits have room for one request. `input_tokens` leaves out cache reads.

        The lowest `rank` goes first, so that older runs can go on before their caches expire.
        """
        permit = Permit(self, reader, input_tokens)
        with self._lock:
            now = time.monotonic()
            if not self._queue:
                self._end_burst(now)
                amounts = self._estimates(permit)
                if self._delay(amounts, now) <= 0:
                    self._grant(permit, amounts, now)
                    return permit
            granted: concurrent.futures.Future[None] = concurrent.futures.Future()
            heapq.heappush(
                self._queue, _Waiter(rank=rank, arrival=next(self._arrivals), permit=permit, granted=granted)
            )
            self._timers.setdefault(asyncio.get_running_loop(), None)
        self._serve_queue()
        try:
            await asyncio.wrap_future(granted)
        except BaseException:
            granted.cancel()
            self.correct(permit, ended=True)
            raise
        return permit

    def pause(self, seconds: float) -> None:
        """Delay every request, because the server is busy. Afterwards, one request goes ahead of the rest."""
        with self._lock:
            self.is_needed = True
            jitter = random.uniform(0, min(seconds / 4, 1))  # Other processes were told to wait just as long.
            self._paused_until = max(self._paused_until, time.monotonic() + seconds + jitter)
            self._cautious_until = self._paused_until + _CAUTIOUS_SECONDS
            self._burst = _Bucket(
                rate=self._first_burst_rate, capacity=_BURST_AT_ONCE, level=1, updated_at=self._paused_until
            )

    def correct(self, permit: Permit, *, ended: bool) -> None:
        """Replace estimates with real counts: the input's when the response begins, and the output's when it ends."""
        with self._lock:
            if permit.amounts:
                self._correct(permit, ended, time.monotonic())
            loops = list(self._timers)
        for loop in loops:
            try:
                loop.call_soon_threadsafe(self._serve_queue)
            except RuntimeError:  # The loop has closed.
                with self._lock:
                    self._timers.pop(loop, None)

    def _correct(self, permit: Permit, ended: bool, now: float) -> None:
        reader = permit.reader
        counts = self._real_counts(permit, ended)
        for index, limit in enumerate(self._limits):
            taken_since = limit.taken - permit.taken_at_grant[index]
            if error := counts[index] - permit.amounts[index]:
                limit.take(error, now)
            if not permit.has_response and (reading := limit.read(reader.headers)):
                limit.learn(reading, amount=counts[index], sent_at=permit.granted_at, taken_since=taken_since, now=now)
        if reader.status == 429:
            self._note_refusal(permit, now)
        elif reader.message and not permit.has_response:
            self._note_acceptance(now)
        permit.amounts = counts
        permit.has_response = True

    def _real_counts(self, permit: Permit, ended: bool) -> list[float]:
        """What the server has counted toward each limit. A whole reply also improves the next estimates."""
        if not (message := permit.reader.message):
            return [0, 0, 0]
        uncached = 0
        output = 0
        for iteration in message["usage"].get("iterations") or [message["usage"]]:
            usage = read_usage(iteration)
            uncached += usage.input + usage.cache_write
            output += usage.output
        if not ended:
            return [1, uncached, permit.amounts[-1]]
        if output and permit.reader.is_whole:
            self._output_per_reply.add(output, 1)
            self._input_per_estimate.add(uncached, permit.input_tokens)
        return [1, uncached, output]

    def _note_acceptance(self, now: float) -> None:
        requests = self._limits[0].bucket
        self._first_burst_rate = max(_BURST_RATE_AT_FIRST, requests.rate) if requests else _LOWEST_TIER_RATE
        self._burst.rate = max(self._burst.rate, self._first_burst_rate)
        self.is_needed = now < self._cautious_until or any(limit.bucket for limit in self._limits)
        for limit in self._limits:
            limit.speed_up()

    def _note_refusal(self, permit: Permit, now: float) -> None:
        is_explained = any(
            limit.explains_refusal(amount, permit.reader.headers)
            for limit, amount in zip(self._limits, permit.amounts, strict=True)
        )
        is_repeated = 0 < self._refused_at < permit.granted_at
        self._refused_at = now
        for limit in self._limits:
            if is_repeated:
                limit.slow_down()
            if not is_explained:
                limit.forbid_bursts(now)

    def _serve_queue(self) -> None:
        """Grant every permit that is due, on any loop, and set this loop's timer for the next one."""
        loop = asyncio.get_running_loop()
        with self._lock:
            if timer := self._timers.get(loop):
                timer.cancel()
            now = time.monotonic()
            while self._queue:
                waiter = self._queue[0]
                amounts = self._estimates(waiter.permit)
                if not waiter.granted.cancelled() and (delay := self._delay(amounts, now)) > 0:
                    self._timers[loop] = loop.call_later(delay, self._serve_queue)
                    return
                heapq.heappop(self._queue)
                if waiter.granted.set_running_or_notify_cancel():
                    self._grant(waiter.permit, amounts, now)
                    self._burst.rate += _BURST_RATE_GROWTH
                    waiter.granted.set_result(None)
            self._timers.clear()

    def _end_burst(self, now: float) -> None:
        """Nothing is in the queue, so the next burst starts slowly again."""
        self._burst.rate = self._first_burst_rate
        if self._refused_at and now > self._cautious_until:
            self._refused_at = 0
            for limit in self._limits:
                limit.forget_refusals()

    def _estimates(self, permit: Permit) -> list[float]:
        return [1, permit.input_tokens * self._input_per_estimate.ratio, self._output_per_reply.ratio]

    def _delay(self, amounts: list[float], now: float) -> float:
        if not self.is_needed:
            return 0
        delay = max(self._paused_until - now, self._burst.seconds_until(1, now))
        for limit, amount in zip(self._limits, amounts, strict=True):
            delay = max(delay, limit.seconds_until(amount, now))
        return delay

    def _grant(self, permit: Permit, amounts: list[float], now: float) -> None:
        permit.granted_at = now
        permit.amounts = amounts
        if self.is_needed:
            self._burst.take(1, now)
        for limit, amount in zip(self._limits, amounts, strict=True):
            limit.take(amount, now)
            permit.taken_at_grant.append(limit.taken)


_pacers: dict[tuple[Hashable, str], Pacer] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pacers.clear)


def pacer_for(account: Hashable, model: str) -> Pacer:
    if pacer := _pacers.get((account, model)):
        return pacer
    if len(_pacers) >= _MOST_PACERS:
        _pacers.clear()
    return _pacers.setdefault((account, model), Pacer())
