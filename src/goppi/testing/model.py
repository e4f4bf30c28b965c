"""The scripted model: it checks a request as the API would, plays the script's next step and keeps a bill."""

import asyncio
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, aclosing
from typing import Protocol, Self

import msgspec

from goppi.claude.failures import Failure
from goppi.claude.models import is_retired, lookup
from goppi.claude.prices import Pricer
from goppi.claude.stream import Reader
from goppi.claude.transport import Transport
from goppi.core.entries import Usage
from goppi.core.values import Json, decode, encode
from goppi.testing import rules, tokens
from goppi.testing.cache import PromptCache
from goppi.testing.generation import Accepted, generate
from goppi.testing.rules import Refused, TooLong
from goppi.testing.script import Content, Disconnect, Fault, Head, Reply, Request, Step, as_reply
from goppi.testing.signatures import Signer
from goppi.testing.sse import frame, stream_events

SUMMARY = "The work so far went well, and the task is not finished yet."


class Gatekeeper(Protocol):
    def admit(self, body: Json, usage: Json, now: float, /) -> Mapping[str, str]:
        """The response's headers; or raise `Refused` with status 429. `usage` has the input counts."""

    def spent(self, output_tokens: int, now: float, /) -> None: ...


class ScriptedModel(Transport):
    """Give it to an agent as `client=`, or `serve()` it and give its URL as `base_url=`.

    `script` is a list with one step for each request, or a function of the `Request`. Leaving
    `with ScriptedModel(...)` fails if a request was refused or a step was left over.

    Args:
        latency: Seconds before a response begins.
        pace: Seconds between the events of a stream.
        thinks: Begin each reply with signed thinking, on the models that bind it.
        summary: The step that answers every request for a compaction, which takes none from `script`.
        window: A smaller context window than the model's. Requests past it count in `overflows` and fail no test.
        rate_limits: Decides which requests get a 429. These count in `rate_limited` and take no step.
        keeps_requests: Off for long runs, whose requests add up.
    """

    def __init__(
        self,
        script: Iterable[Step] | Callable[[Request], Content | Fault],
        *,
        latency: float = 0,
        pace: float = 0,
        thinks: bool = True,
        summary: Step = SUMMARY,
        window: int | None = None,
        rate_limits: Gatekeeper | None = None,
        keeps_requests: bool = True,
    ) -> None:
        if isinstance(script, str | dict):
            raise TypeError("A script is a list of steps, or a function of the request")
        self._function = script if callable(script) else None
        self._steps: deque[Step] = deque(() if callable(script) else script)
        self.latency, self.pace, self.thinks = latency, pace, thinks
        self.summary, self.window, self.rate_limits = summary, window, rate_limits
        self.requests: list[Request] = []
        self.request_count = self.overflows = self.rate_limited = 0
        self.refusals: list[str] = []
        self.usage = Usage()
        self.bill = 0.0  # US dollars, simulated.
        self.cache = PromptCache()
        self._keeps_requests = keeps_requests
        self._ids = (f"{tag}{number:06}" for tag in [os.urandom(3).hex()] for number in itertools.count(1))
        self._lock = threading.Lock()

    def serve(self) -> AbstractContextManager[str]:
        """Listen on a loopback port, and give the base URL."""
        from goppi.testing.server import messages_handler, serve_handler

        return serve_handler(messages_handler(self.respond))

    def verify(self) -> None:
        if self.refusals:
            raise AssertionError(f"The stand-in refused {len(self.refusals)} request(s): {self.refusals[0]}")
        if self._steps:
            raise AssertionError(f"{len(self._steps)} step(s) of the script were never asked for")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.verify()

    async def send(self, body: list[bytes], betas: str, reader: Reader) -> None:
        try:
            async with aclosing(self.respond(b"".join(body), {"anthropic-beta": betas})) as response:
                async for part in response:
                    if isinstance(part, Head):
                        reader.begin(part.status, part.headers)
                    else:
                        reader.feed(part)
        except Disconnect:
            raise Failure("connection", "the stand-in dropped the connection") from None

    async def respond(self, data: bytes, headers: Mapping[str, str]) -> AsyncGenerator[Head | bytes, None]:
        """The head of the response, and then its body in pieces."""
        with self._lock:
            request_id, accepted = f"req_{next(self._ids)}", None
            head = {"request-id": request_id, "content-type": "application/json"}
            self.request_count += 1
            try:
                valid = self._accept(data, headers)
                if self.rate_limits:
                    head |= self.rate_limits.admit(valid.request.body, valid.cache.usage, valid.at)
                accepted = valid
            except Refused as refusal:
                head |= refusal.headers
                if refusal.status == 429:
                    self.rate_limited += 1
                elif self.window and isinstance(refusal, TooLong):
                    self.overflows += 1
                else:
                    self.refusals.append(str(refusal))
                step: Content | Fault = Fault.status(refusal.status, str(refusal))
        if accepted:
            step = self._next_step(accepted.request)
        fault = step if isinstance(step, Fault) else None
        reply = as_reply((step.after or Reply()) if isinstance(step, Fault) else step)
        await asyncio.sleep(0 if not accepted else self.latency if reply.latency is None else reply.latency)

        if fault and fault.kind == "status":
            yield Head(fault.code, head | dict(fault.headers))
            yield encode({"type": "error", "error": fault.error, "request_id": request_id})
            return
        assert accepted
        if not fault or fault.after is not None:
            streams = accepted.request.body.get("stream")
            with self._lock:
                self.cache.store(accepted.cache, accepted.at)
                message = generate(accepted, reply, self._ids, thinks=self.thinks)
                message |= self.cache.diagnose(accepted.request.body, accepted.cache, message["id"])
            yield Head(200, head | ({"content-type": "text/event-stream"} if streams else {}))
            first_pass = None if "compaction" in accepted.request.body else accepted.cache.usage | reply.usage
            events = stream_events(message, first_pass)[: -2 if fault else None]
            pace, sent = self.pace if reply.pace is None else reply.pace, 0
            try:
                if pace and streams:
                    for sent, event in enumerate(events, 1):  # noqa: B007
                        yield frame(event)
                        await asyncio.sleep(pace)
                else:
                    sent = len(events)
                    yield b"".join(map(frame, events)) if streams else encode(message)
            finally:  # A client that hangs up pays for what was generated until then.
                self._charge(message, sent / len(events))
        if fault and fault.kind == "error_event":
            yield frame({"type": "error", "error": fault.error})
        elif fault and fault.kind == "disconnect":
            raise Disconnect
        elif fault and fault.kind == "stall":
            await asyncio.Event().wait()

    def _accept(self, data: bytes, headers: Mapping[str, str]) -> Accepted:
        try:
            request = Request(decode(data), headers)
            if self._keeps_requests:
                self.requests.append(request)
            body, now = request.body, time.time()
            if is_retired(body["model"]):
                raise Refused(f"model: {body['model']}", 404)
            model = lookup(body["model"])
            rules.check_parameters(body, request.betas, model)
            rules.check_tools(body, model)
            rules.check_history(body, model)
            rules.check_compaction(body, request.betas, model)
            positions = tokens.positions(body)
            size, window = sum(position.tokens for position in positions), self.window or model.window
            if size > window:
                raise TooLong(f"prompt is too long: {size} tokens > {window} maximum")
            signer = Signer(positions, binds=model.binds_thinking)
            cached = self.cache.look_up(body, positions, model.min_cached, now)
            return Accepted(request, signer, cached, window - size, now)
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Refused(f"The request body is malformed: {type(error).__name__}: {error}") from None

    def _next_step(self, request: Request) -> Content | Fault:
        try:
            if request.is_renewal:
                return Reply()
            if not (request.wants_summary or self._function or self._steps):
                raise AssertionError("the script has no step left")
            step = self.summary if request.wants_summary else self._function or self._steps.popleft()
            return step(request) if callable(step) else step
        except Exception as error:  # Such as a failed assertion in a step, which must reach the test.
            self.refusals.append(message := f"The script failed: {type(error).__name__}: {error}")
            return Fault.status(400, message)

    def _charge(self, message: Json, share_sent: float) -> None:
        usage = dict(message["usage"])
        parts = usage["iterations"] = [dict(part) for part in usage.get("iterations") or [message["usage"]]]
        parts[-1]["output_tokens"] = int(parts[-1].get("output_tokens", 0) * share_sent)
        bill = Pricer(message["model"]).bill(usage)
        with self._lock:
            self.usage += bill.usage
            self.bill += bill.cost
            if self.rate_limits:
                self.rate_limits.spent(bill.usage.output, time.time())
