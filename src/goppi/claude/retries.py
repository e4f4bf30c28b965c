"""How long to wait before a failed request is made again, and when to give up."""

import random
from dataclasses import dataclass

from goppi.claude.errors import LONGEST_RETRY_AFTER, Failure
from goppi.core.errors import SetupError

_LONGEST_DELAY = 15
_FEWEST_ATTEMPTS = 3


@dataclass(frozen=True)
class Retries:
    """Retry for `seconds` after a turn's first failure. With `seconds=0`, never retry.

    A response counts as a failure after `stall` seconds of silence, or after `longest` seconds in all.
    """

    seconds: float = 120
    first_delay: float = 0.5
    stall: float = 300
    longest: float = 7200  # The API itself ends a reply after an hour, and this is twice that.

    def __post_init__(self) -> None:
        if not (self.seconds >= 0 and self.first_delay > 0 and self.stall > 0 and self.longest > 0):
            raise SetupError(f"{self}: seconds may not be negative, and the others must be above zero")

    def delay(self, failure: Failure, attempts: int, elapsed: float) -> float | None:
        """How long to wait after `attempts` failures in `elapsed` seconds. None means to give up."""
        # One stall can last longer than `seconds`, so a few attempts are always made.
        is_out_of_time = not self.seconds or (elapsed >= self.seconds and attempts >= _FEWEST_ATTEMPTS)
        if is_out_of_time or not failure.retryable or failure.retry_after > LONGEST_RETRY_AFTER:
            return None
        longest = max(_LONGEST_DELAY, self.first_delay)
        backoff = min(self.first_delay * 2.0 ** min(attempts - 1, 30), longest) * random.uniform(0.5, 1)
        return max(backoff, failure.retry_after + backoff / 4)

    def shared_delay(self, failure: Failure) -> float:
        """How long every request to the same model should wait.

        This delay does not double, because a long queue would then still be waiting hours after an outage.
        """
        is_busy = failure.status in (429, 529) or failure.kind in ("rate_limit_error", "overloaded_error")
        if not (is_busy and failure.retryable) or failure.retry_after > LONGEST_RETRY_AFTER:
            return 0
        return failure.retry_after or self.first_delay / 2
