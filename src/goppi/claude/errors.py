"""The API's errors: why a request gave no reply, and whether a retry can help."""

import json
import math
import re
import string
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from goppi.claude.headers import WORKSPACE
from goppi.claude.models import DEFAULT_MODEL, is_retired
from goppi.core.values import Json, well_formed

_TYPES_BY_STATUS = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_PERMANENT_TYPES = set(_TYPES_BY_STATUS.values()) - {"rate_limit_error"}
# An error inside a stream has no HTTP status of its own. These are the statuses that Bedrock's names stand for.
_BEDROCK_STATUSES = {"validationException": 400, "accessDeniedException": 403, "throttlingException": 429}
_BEDROCK_PREFIX = "The model returned the following errors: "
# A gateway may quote the JSON of the server behind it, either as the whole message or after LiteLLM's prefix.
_QUOTED_JSON = re.compile(r"(litellm\.[^{\[]{0,200})?(?=[{\[])")
_DEEPEST_WRAPPING = 8
_TOO_LONG_CODES = {"request_too_large", "context_length_exceeded", "exceed_context_size_error"}
_TOO_LONG_WORDS = (
    r"(prompt|input) (is )?too long",  # The Claude API, Bedrock and Ollama.
    r"maximum (context|prompt|model) length",  # OpenRouter and vLLM.
    r"context.?(window|length).?exceeded",  # LiteLLM.
    r"(exceeds?|longer than|greater than) (the |this )?(model's |available )?context (window|length|size|limit)",
    r"input token count .{0,20}exceeds the maximum",  # Google.
    r"request payload size exceeds the limit",  # Vertex.
    r"too many total text bytes",  # Bedrock.
)
_TOO_LONG = re.compile("|".join(_TOO_LONG_WORDS), re.IGNORECASE)
_ABOUT_ONE_PART = re.compile(r"(messages|tools|system)[.\[]\d")
_IN_CREDENTIALS = string.ascii_letters + string.digits + "-_.~+/="
LONGEST_RETRY_AFTER = 600  # A longer wait would look like a hang, so the run fails and can be resumed later.


class Failure(Exception):
    """A request gave no reply. `kind` is the API's error type, or `connection`, `stall` or `broken_stream`.

    `codes` are the other names that the server, or a gateway on the way, gave to the error.
    """

    def __init__(
        self,
        kind: str,
        message: str,
        *,
        retryable: bool = True,
        status: int | None = None,
        retry_after: float = 0,
        sent: bool = True,
        codes: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after
        self.codes = codes
        self.billable = sent and status in (None, 200)

    @property
    def is_too_long(self) -> bool:
        """Whether the request as a whole is too large, so that a shorter conversation would be accepted."""
        if self.kind == "rate_limit_error" or _ABOUT_ONE_PART.match(self.message):
            return False
        return bool(_TOO_LONG_CODES & {self.kind, *self.codes} or _TOO_LONG.search(self.message))

    def explain(self, model: str) -> str:
        """The error on one line, with advice if we have any."""
        advice = ""
        if self.status == 404 and is_retired(model):
            advice = f"{model} is retired; use a current model such as {DEFAULT_MODEL}"
        elif WORKSPACE in self.message:
            advice = (
                f'give the id of your workspace with Agent(headers={{"{WORKSPACE}": "wrkspc_..."}}), '
                f'or set ANTHROPIC_CUSTOM_HEADERS="{WORKSPACE}: wrkspc_..."'
            )
        elif self.status == 404:
            advice = f"check the model id ({model}) and the base URL"
        elif self.status == 401:
            advice = "check ANTHROPIC_API_KEY, api_key= or the client's credentials"
        elif self.kind == "spend_limit":
            advice = "raise the limit or add credit in the Claude Console"
        elif self.status and 300 <= self.status < 400:
            advice = "a redirect is never followed with a key, so give the final address as the base URL"
        elif self.retry_after > LONGEST_RETRY_AFTER:
            advice = f"the server asks for a wait of {self.retry_after:.0f} seconds"
        status = f"HTTP {self.status} " if self.status not in (None, 200) else ""
        message = shorten(" ".join(self.message.split()), 1000).rstrip(".")
        return f"{status}{self.kind}: {message}" + (f"; {advice}" if advice else "")


def shorten(text: str, length: int) -> str:
    """Never cut inside a word. If a server echoes the key, half of it would escape redaction."""
    return text if len(text) <= length else text[:length].rstrip(_IN_CREDENTIALS) + "…"


def api_failure(status: int, headers: Mapping[str, str], body: object) -> Failure:
    """`body` is the JSON of an error response, or of an error event in a stream with status 200."""
    layers = _layers(body)
    message = next(filter(None, map(_message, reversed(layers))), None) or str(body)
    message = message.removeprefix(_BEDROCK_PREFIX)
    kind = _kind(status, layers)
    codes = frozenset(str(layer.get(name)) for layer in layers for name in ("type", "code", "error_code"))
    if any("ContextWindowExceededError" in _message(layer) for layer in layers):  # This is LiteLLM's prefix.
        codes |= {"context_length_exceeded"}
    is_over_limit = any(code.endswith("spend_limit_reached") for code in codes)
    if is_over_limit or "API usage limits" in message or "credit balance is too low" in message:
        return Failure("spend_limit", message, retryable=False, status=status)
    if status == 200:
        return Failure(kind, message, retryable=kind not in _PERMANENT_TYPES, status=status, codes=codes)
    retryable = status in (408, 409, 429) or status >= 500
    if status not in (400, 401):
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    return Failure(kind, message, retryable=retryable, status=status, retry_after=_retry_after(headers), codes=codes)


def _layers(body: object) -> list[Json]:
    """The objects that make up an error, from the outermost inward. Each cloud and gateway wraps it in its own way."""
    layers: list[Json] = []
    for _ in range(_DEEPEST_WRAPPING):
        if isinstance(body, dict):
            layers.append(body)
        match body:
            case [inner, *_] | {"error": dict() as inner} | {"detail": dict() as inner}:
                body = inner
            case {"metadata": {"raw": str(quoted)}}:  # OpenRouter.
                body = {"message": quoted}
            case {"details": {"error_code": code}}:
                body = {"error_code": code}
            case dict():
                body = _quoted_json(_message(body))
            case _:
                break
    return layers


def _message(layer: Json) -> str:
    values = (layer.get(name) for name in ("message", "Message", "detail", "error"))
    return next((value for value in values if value and isinstance(value, str)), "")


def _quoted_json(message: str) -> object:
    with suppress(ValueError, RecursionError):
        if start := _QUOTED_JSON.match(message):
            return well_formed(json.JSONDecoder().raw_decode(message, start.end())[0])
    return None


def _kind(status: int, layers: list[Json]) -> str:
    """The API's own name for the error, whatever a cloud or a gateway calls it. It becomes a run's `reason`."""
    names = [str(layer["type"]) for layer in layers if layer.get("type") not in (None, "error", "None")]
    name = names[-1] if names and re.fullmatch(r"[A-Za-z_]{1,60}", names[-1]) else "api_error"
    if status == 200:
        numbers = (layer["code"] for layer in layers if isinstance(layer.get("code"), int))
        status = _BEDROCK_STATUSES.get(name) or next(numbers, status)
    return _TYPES_BY_STATUS.get(status, name)


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "0")
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif "," in value:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        else:
            seconds = float(value)
    except ValueError, OverflowError:
        return 0
    return max(0, seconds) if math.isfinite(seconds) else 0
