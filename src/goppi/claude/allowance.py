"""What is left of one rate limit, going by the server's headers and by all that was sent since."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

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
