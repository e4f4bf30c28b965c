"""Why a request gave no reply, and whether and when to send it again."""

import math
import random
import re
import string
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

from goppi.claude.models import DEFAULT_MODEL, is_retired
from goppi.core.errors import SetupError
from goppi.core.values import Json

_PERMANENT_TYPES = {
    *("invalid_request_error", "authentication_error", "billing_error", "permission_error"),
    *("not_found_error", "request_too_large", "validationException", "accessDeniedException"),
}
_TYPES_BY_STATUS = {  # For the clouds and gateways, whose errors name none.
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_TOO_LONG = re.compile("(prompt|input) is too long", re.IGNORECASE)
_IN_CREDENTIALS = string.ascii_letters + string.digits + "-_.~+/="
_LONGEST_DELAY = 15
_LONGEST_RETRY_AFTER = 600  # Past this a run fails, and can be resumed, rather than seem to hang.
_FEWEST_ATTEMPTS = 3


@dataclass(frozen=True)
class Retries:
    """Retry for `seconds` after a turn's first failure (0: never), and take `stall` seconds of silence for one."""

    seconds: float = 120
    first_delay: float = 0.5
    stall: float = 300

    def __post_init__(self) -> None:
        if not (self.seconds >= 0 and self.first_delay > 0 and self.stall > 0):
            raise SetupError(f"{self}: seconds may not be negative, and the others must be above zero")

    def delay(self, failure: "Failure", attempts: int, elapsed: float) -> float | None:
        """How long to wait after `attempts` failures in `elapsed` seconds; None to give up."""
        # One stall can outlast `seconds` by itself, hence the fewest attempts.
        spent = not self.seconds or (elapsed >= self.seconds and attempts >= _FEWEST_ATTEMPTS)
        if spent or not failure.retryable or failure.retry_after > _LONGEST_RETRY_AFTER:
            return None
        longest = max(_LONGEST_DELAY, self.first_delay)
        backoff = min(self.first_delay * 2.0 ** min(attempts - 1, 30), longest) * random.uniform(0.5, 1)
        return max(backoff, failure.retry_after + backoff / 4)

    def shared_delay(self, failure: "Failure") -> float:
        """How long all requests to that model wait. It does not double, or a queue would outlast an outage by hours."""
        crowded = failure.status in (429, 529) or failure.kind in ("rate_limit_error", "overloaded_error")
        if not (crowded and failure.retryable) or failure.retry_after > _LONGEST_RETRY_AFTER:
            return 0
        return failure.retry_after or self.first_delay / 2


class Failure(Exception):
    """`kind` is the API's error type, or `connection`, `stall` or `broken_stream`."""

    def __init__(
        self,
        kind: str,
        message: str,
        *,
        retryable: bool = True,
        status: int | None = None,
        retry_after: float = 0,
        sent: bool = True,
    ) -> None:
        super().__init__(message)
        self.kind, self.message, self.status = kind, message, status
        self.retryable, self.retry_after = retryable, retry_after
        self.billable = sent and status in (None, 200)

    @property
    def is_too_long(self) -> bool:
        return self.kind in ("request_too_large", "exceed_context_size_error") or bool(_TOO_LONG.search(self.message))

    def explain(self, model: str) -> str:
        """One line, with what to do where that is known."""
        advice = ""
        if self.status == 404 and is_retired(model):
            advice = f"{model} is retired; use a current model such as {DEFAULT_MODEL}"
        elif self.status == 404:
            advice = f"check the model id ({model}) and the base URL"
        elif self.status == 401:
            advice = "check ANTHROPIC_API_KEY, api_key= or the client's credentials"
        elif self.kind == "spend_limit":
            advice = "raise the limit or add credit in the Claude Console"
        elif self.status and 300 <= self.status < 400:
            advice = "a redirect is never followed with a key, so give the final address as the base URL"
        elif self.retry_after > _LONGEST_RETRY_AFTER:
            advice = f"the server asks for a wait of {self.retry_after:.0f} seconds"
        status = f"HTTP {self.status} " if self.status not in (None, 200) else ""
        message = shorten(" ".join(self.message.split()), 1000).rstrip(".")
        return f"{status}{self.kind}: {message}" + (f"; {advice}" if advice else "")


def shorten(text: str, length: int) -> str:
    """Never cut inside a word: half of an echoed key would escape redaction."""
    return text if len(text) <= length else text[:length].rstrip(_IN_CREDENTIALS) + "…"


def api_failure(status: int, headers: Mapping[str, str], body: Json) -> Failure:
    """From an error response, or from an error event under status 200."""
    error = body["error"] if isinstance(body.get("error"), dict) else body
    kind, message = error.get("type"), str(error.get("message") or body)
    if not (isinstance(kind, str) and re.fullmatch(r"[A-Za-z_]{1,60}", kind)):  # It becomes a run's `reason`.
        kind = _TYPES_BY_STATUS.get(status, "api_error")
    details = error.get("details")
    code = str(details.get("error_code")) if isinstance(details, dict) else ""
    if code.endswith("spend_limit_reached") or "API usage limits" in message or "credit balance is too low" in message:
        return Failure("spend_limit", message, retryable=False, status=status)
    if status == 200:
        return Failure(kind, message, retryable=kind not in _PERMANENT_TYPES, status=status)
    retryable = status in (408, 409, 429) or status >= 500
    if status not in (400, 401):
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    return Failure(kind, message, retryable=retryable, status=status, retry_after=_retry_after(headers))


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "0")
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        else:
            seconds = parsedate_to_datetime(value).timestamp() - time.time() if "," in value else float(value)
    except (ValueError, OverflowError):
        return 0
    return max(0, seconds) if math.isfinite(seconds) else 0
