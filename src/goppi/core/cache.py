"""What a conversation has in the API's prompt cache, as far as its journal shows."""

from goppi.core.entries import Usage

FIVE_MINUTES = 300
ONE_HOUR = 3600


class CacheState:
    def __init__(self) -> None:
        self.tokens = 0
        self.used_at = 0.0  # The start of the request that last read or wrote these tokens.
        self.one_hour = False
        # These count the tokens that the one-hour cache would have kept and the five-minute cache would have lost.
        self.expired_while_parked = 0
        self.expired_while_running = 0
        self._parked = False  # No process has been there to renew the cache since it was last used.

    @property
    def lifetime(self) -> int:
        return ONE_HOUR if self.one_hour else FIVE_MINUTES

    def is_alive(self, now: float) -> bool:
        return self.tokens > 0 and now < self.used_at + self.lifetime

    def wants_one_hour(self, now: float) -> bool:
        """Use the one-hour cache after one expiry during a tool call, or two during approvals.

        The change costs little at that moment, because the expired tokens must be written again anyway.
        """
        return self.one_hour or (self._needed_one_hour(now) and (not self._parked or self.expired_while_parked > 0))

    def use(self, at: float, usage: Usage, *, one_hour: bool) -> None:
        if not usage.prompt:  # Only code on the server has run, and no model has read the prompt.
            return
        if self._needed_one_hour(at):
            if self._parked:
                self.expired_while_parked += self.tokens
            else:
                self.expired_while_running += self.tokens
        self.tokens = usage.cache_read + usage.cache_write
        self.used_at = at
        self._parked = False
        # The user's own markers may keep only the system prompt for an hour. That does not count here.
        self.one_hour = one_hour or 0 < usage.cache_write_1h == usage.cache_write

    def renew(self, at: float) -> None:
        self.used_at = at

    def pause(self) -> None:
        self._parked = True

    def forget(self) -> None:
        """Call this when the prefix has changed on purpose, so that the next request does not count as a miss."""
        self.tokens = 0

    def _needed_one_hour(self, now: float) -> bool:
        return self.tokens > 0 and FIVE_MINUTES < now - self.used_at < ONE_HOUR
