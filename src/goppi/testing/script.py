"""The steps of a script: replies, their blocks and faults, and the `Request` that a step can look at."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from goppi.core import model_texts
from goppi.core.values import Json, as_blocks, describe

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def call(name: str, input: Json | str | None = None, /, **arguments: Any) -> Json:
    """A tool call. A string is streamed as the arguments just as it is, valid JSON or not."""
    return {"type": "tool_use", "name": name, "input": input if isinstance(input, str) else (input or {}) | arguments}


def thinking(text: str = "") -> Json:
    """A thinking block, which the stand-in signs."""
    return {"type": "thinking", "thinking": text}


def fallback(to: str) -> Json:
    """The point in a reply where the model declined, and the server let the model `to` take over."""
    return {"type": "fallback", "to": {"model": to}, "trigger": {"type": "refusal", "category": None}}


class Reply:
    """Text and blocks. The stop reason is `tool_use` if there is a call, else `end_turn`, unless it is given.

    `usage` replaces counts that the stand-in would work out. `latency` is the seconds before the first
    byte, and `pace` those between events. `container` is the id of the container in which the server
    ran code. `model` is the model that replies, if it is not the one that was asked for.
    """

    def __init__(
        self,
        *content: str | Json,
        stop_reason: str | None = None,
        stop_details: Json | None = None,
        usage: Json | None = None,
        latency: float | None = None,
        pace: float | None = None,
        container: str | None = None,
        model: str | None = None,
    ) -> None:
        self.content = [as_blocks(part)[0] if isinstance(part, str) else part for part in content]
        after_fallback = takewhile(lambda block: block["type"] != "fallback", reversed(self.content))
        has_calls = any(block["type"] == "tool_use" for block in after_fallback)
        self.stop_reason = stop_reason or ("tool_use" if has_calls else "end_turn")
        self.stop_details = stop_details
        self.usage = usage or {}
        self.latency = latency
        self.pace = pace
        self.container = container
        self.model = model


@dataclass(frozen=True)
class Fault:
    """An attempt that fails. Make one with a static method, such as `Fault.status`."""

    kind: Literal["status", "error_event", "cut", "disconnect", "stall", "pings"]
    code: int = 200
    error: Json = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    after: Content | None = None  # What is streamed before the failure.
    every: float = 0  # Seconds between pings.

    @staticmethod
    def status(
        code: int, message: str | None = None, *, retry_after: float | None = None, error_code: str | None = None
    ) -> Fault:
        """With no message, a 400 names one of the user's settings. So it ends the run, and no repair is tried."""
        if message is None:
            message = "model: Scripted error" if code == 400 else "Scripted error"
        details = {"details": {"error_code": error_code}} if error_code else {}
        error = {"type": ERROR_TYPES.get(code, "api_error"), "message": message, **details}
        headers = {} if retry_after is None else {"retry-after": f"{retry_after:g}"}
        return Fault("status", code=code, error=error, headers=headers)

    @staticmethod
    def error_event(type: str = "overloaded_error", *, after: Content = "Let me") -> Fault:
        """Status 200, some content, and then an error in the stream."""
        return Fault("error_event", error={"type": type, "message": "Scripted error"}, after=after)

    @staticmethod
    def cut(*, after: Content = "Let me") -> Fault:
        """A body that ends cleanly, but before `message_stop`."""
        return Fault("cut", after=after)

    @staticmethod
    def disconnect(*, after: Content | None = None) -> Fault:
        return Fault("disconnect", after=after)

    @staticmethod
    def stall(*, after: Content | None = None) -> Fault:
        """Silence, until the client gives up."""
        return Fault("stall", after=after)

    @staticmethod
    def pings(*, every: float = 10, after: Content | None = None) -> Fault:
        """A stream that never ends, and sends nothing but a ping `every` so many seconds."""
        return Fault("pings", after=after, every=every)


@dataclass(frozen=True)
class Request:
    """A request as the stand-in received it."""

    body: Json
    headers: Mapping[str, str]

    @property
    def messages(self) -> list[Json]:
        messages: list[Json] = self.body["messages"]
        return messages

    @property
    def betas(self) -> list[str]:
        return [beta.strip() for beta in self.headers.get("anthropic-beta", "").split(",") if beta]

    @property
    def turn(self) -> int:
        """The number of replies in the history, plus one. It stays right after a restart, but not a compaction."""
        return 1 + sum(message["role"] == "assistant" for message in self.messages)

    @property
    def is_renewal(self) -> bool:
        """Whether the request only keeps the cache alive."""
        return bool(self.body["max_tokens"] == 0)

    @property
    def wants_summary(self) -> bool:
        """Whether the request asks for a compaction, either the server's or goppi's own."""
        last = as_blocks(self.messages[-1].get("content") or "")[-1]
        return "compaction" in self.body or last.get("text") == model_texts.COMPACT

    @property
    def prompt(self) -> str:
        return describe(self.messages[0]["content"])

    @property
    def results(self) -> list[Json]:
        """The tool results in the last message."""
        return [block for block in as_blocks(self.messages[-1]["content"]) if block["type"] == "tool_result"]


class Disconnect(Exception):
    """The script drops the connection here."""


@dataclass(frozen=True)
class Head:
    """The start of a response."""

    status: int
    headers: Mapping[str, str]


type Content = str | Json | Sequence[str | Json] | Reply
type Step = Content | Fault | Callable[[Request], "Content | Fault"]


def as_reply(content: Content) -> Reply:
    if isinstance(content, Reply):
        return content
    return Reply(content) if isinstance(content, str | dict) else Reply(*content)
