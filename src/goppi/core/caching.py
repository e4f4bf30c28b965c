"""What a conversation has in the API's cache, as far as its journal shows."""

from goppi.core.entries import Usage

FIVE_MINUTES = 300
ONE_HOUR = 3600


class CacheState:
    def __init__(self) -> None:
        self.tokens = 0
        self.used_at = 0.0  # When the request that last read or wrote them began.
        self.one_hour = False
        # Tokens that lay idle for longer than the short lifetime and less than the long one,
        self.lapsed_while_parked = 0  # with no process there to renew them,
        self.lapsed_while_running = 0  # or during a tool call.
        self._parked = False

    @property
    def lifetime(self) -> int:
        return ONE_HOUR if self.one_hour else FIVE_MINUTES

    def is_alive(self, now: float) -> bool:
        return self.tokens > 0 and now < self.used_at + self.lifetime

    def wants_one_hour(self, now: float) -> bool:
        """A lapsed entry must be written again anyway. Slow tools recur; one slow approval proves less."""
        return self.one_hour or (self._lapses(now) and (not self._parked or self.lapsed_while_parked > 0))

    def use(self, at: float, usage: Usage, *, one_hour: bool) -> None:
        if not usage.prompt:  # Only code on the server has run.
            return
        if self._lapses(at):
            self.lapsed_while_parked += self.tokens * self._parked
            self.lapsed_while_running += self.tokens * (not self._parked)
        self.tokens, self.used_at, self._parked = usage.cache_read + usage.cache_write, at, False
        self.one_hour = one_hour or 0 < usage.cache_write_1h == usage.cache_write  # Not only the system prompt.

    def renew(self, at: float) -> None:
        self.used_at = at

    def pause(self) -> None:
        self._parked = True

    def forget(self) -> None:
        """The prefix has changed on purpose."""
        self.tokens = 0

    def _lapses(self, now: float) -> bool:
        return self.tokens > 0 and FIVE_MINUTES < now - self.used_at < ONE_HOUR
