"""The API's rate limits: token buckets that refill all the time, and the headers that report them."""

import math
from datetime import UTC, datetime

from goppi.core.values import Json
from goppi.testing.rules import Refused

_TOKENS_ROUNDED_TO = 1_000


class _Bucket:
    def __init__(self, per_minute: int, seconds: int) -> None:
        self.rate = per_minute / 60
        self.capacity = max(1, self.rate * seconds)
        self.level = self.capacity
        self._at = 0.0

    def take(self, amount: float, now: float) -> None:
        self.level = min(self.capacity, self.level + self.rate * max(0, now - self._at)) - amount
        self._at = now

    def seconds_until(self, amount: float) -> float:
        """A full bucket admits a request of any size, and its level then falls below zero."""
        return max(0, min(amount, self.capacity) - self.level) / self.rate


class RateLimits:
    """For `ScriptedModel(rate_limits=)`. Each limit is for a minute. Cache reads and `max_tokens` do not count.

    Args:
        per_second: Also enforce a sixtieth of each limit every second. As on the API, the headers do not show this.
    """

    def __init__(
        self,
        *,
        requests: int | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        per_second: bool = False,
    ) -> None:
        given = {"requests": requests, "input-tokens": input_tokens, "output-tokens": output_tokens}
        self._limits = {name: limit for name, limit in given.items() if limit is not None}
        if not all(type(limit) is int and limit > 0 for limit in self._limits.values()):
            raise ValueError("A rate limit is a whole number above zero")
        spans = (60, 1) if per_second else (60,)
        self._buckets = {name: [_Bucket(limit, span) for span in spans] for name, limit in self._limits.items()}

    def admit(self, body: Json, usage: Json, now: float, /) -> dict[str, str]:
        costs = {"requests": 1, "input-tokens": usage["input_tokens"] + usage["cache_creation_input_tokens"]}
        waits = {}
        for name, buckets in self._buckets.items():
            self._take(name, 0, now)
            waits[name] = max(bucket.seconds_until(costs.get(name, 1)) for bucket in buckets)
        if wait := max(waits.values(), default=0):
            name = max(waits, key=waits.__getitem__)
            limit = f"{self._limits[name]:,} {name.replace('-', ' ')} per minute"
            headers = self._headers(now) | {"retry-after": str(math.ceil(wait))}
            raise Refused(f"This request would exceed your organization's rate limit of {limit}.", 429, headers)
        for name, cost in costs.items():
            self._take(name, cost, now)
        return self._headers(now)

    def spent(self, output_tokens: int, now: float, /) -> None:
        self._take("output-tokens", output_tokens, now)

    def _take(self, name: str, amount: int, now: float) -> None:
        for bucket in self._buckets.get(name, ()):
            bucket.take(amount, now)

    def _headers(self, now: float) -> dict[str, str]:
        headers: dict[str, str] = {}
        for name, (minute, *_) in self._buckets.items():
            left = max(0, minute.level)
            full_at = datetime.fromtimestamp(math.ceil(now + minute.seconds_until(minute.capacity)), UTC)
            fields = {
                "limit": self._limits[name],
                "remaining": int(left) if name == "requests" else round(left / _TOKENS_ROUNDED_TO) * _TOKENS_ROUNDED_TO,
                "reset": f"{full_at:%Y-%m-%dT%H:%M:%SZ}",
            }
            headers |= {f"anthropic-ratelimit-{name}-{field}": str(value) for field, value in fields.items()}
        return headers
