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

from goppi.claude.errors import Failure
from goppi.claude.headers import WORKSPACE
from goppi.claude.models import BEDROCK, CLAUDE, PLATFORMS
from goppi.claude.prices import Pricer
from goppi.claude.stream import Reader
from goppi.claude.transports.base import Transport
from goppi.core.entries import PlatformName, Usage
from goppi.core.values import Json, decode, encode
from goppi.testing import rules
from goppi.testing.history import Signer, check_history
from goppi.testing.media import MediaRules
from goppi.testing.replies import Accepted, error_body, frame, generate, stream_events
from goppi.testing.rules import Containers, Refused, TooLong, Unforeseen
from goppi.testing.script import Content, Disconnect, Fault, Head, Reply, Request, Step, as_reply
from goppi.testing.usage import PromptCache, positions_of
lazy from goppi.testing.server import serve_platform

SUMMARY = "The work so far went well, and the task is not finished yet."
_PING = frame({"type": "ping"})
_BILLED_REFUSALS = (
    "bio",
    "frontier_llm",
    "reasoning_extraction",
)  # Other refusals are free if they come before any output.


class RateLimiter(Protocol):
    """What `rate_limits=` takes. `RateLimits` is one, and a test may write its own."""

    def admit(self, body: Json, usage: Json, now: float, /) -> Mapping[str, str]:
        """Return the response's headers, or raise `Refused` with status 429. `usage` has the input counts."""

    def spent(self, output_tokens: int, now: float, /) -> None: ...


class ScriptedModel(Transport):
    """Give it to an agent as `client=`, or `serve()` it and give its URL as `base_url=`.

    `script` is a list with one step for each request, or a function of the `Request`. Leaving
    `with ScriptedModel(...)` fails if a step was left over, or if `refusals` has a request that the
    client should not have sent. Refusals that no client could foresee go in `unforeseen`, and fail no test.

    Args:
        platform: The platform whose limits, policies and error bodies apply.
        account: Thinking that was signed under another account is refused.
        needs_workspace: The key is not scoped to a workspace, so each request must name one in a header.
        structured_outputs: Whether `strict` and an output format are allowed; by default, as on the platform.
        largest_grammar: Strict schemas with more parts than this, all together, cannot be compiled.
        refuses: Gives a `Fault` for each further request that is to be refused. Such a request takes no step.
        latency: Seconds before a response begins.
        pace: Seconds between the events of a stream.
        thinks: Begin each reply with signed thinking, on the models that bind it.
        summary: The step that is played for every request for a compaction. Those take no step from `script`.
        window: A smaller context window than the model's. Requests past it count in `overflows` and fail no test.
        rate_limits: Decides which requests get a 429. These count in `rate_limited` and take no step.
        keeps_requests: Keep each request in `requests`. Turn this off to save memory in long runs.
    """

    def __init__(
        self,
        script: Iterable[Step] | Callable[[Request], Content | Fault],
        *,
        platform: PlatformName = "claude",
        account: str | None = None,
        needs_workspace: bool = False,
        structured_outputs: bool | None = None,
        largest_grammar: int | None = None,
        refuses: Callable[[Request], Fault | None] | None = None,
        latency: float = 0,
        pace: float = 0,
        thinks: bool = True,
        summary: Step = SUMMARY,
        window: int | None = None,
        rate_limits: RateLimiter | None = None,
        keeps_requests: bool = True,
    ) -> None:
        if isinstance(script, str | dict):
            raise TypeError("A script is a list of steps, or a function of the request")
        if platform not in PLATFORMS:
            raise ValueError(f"platform={platform!r}: choose one of {', '.join(PLATFORMS)}")
        self.platform = PLATFORMS[platform]
        self.first_party = self.platform is CLAUDE
        self.needs_workspace = needs_workspace
        self.structured_outputs = structured_outputs
        self.largest_grammar = largest_grammar
        self.refuses = refuses
        self._account_name = account
        self._media = MediaRules(self.platform)
        self._containers = Containers()
        self._function = script if callable(script) else None
        self._steps: deque[Step] = deque(() if callable(script) else script)
        self.latency = latency
        self.pace = pace
        self.thinks = thinks
        self.summary = summary
        self.window = window
        self.rate_limits = rate_limits
        self.requests: list[Request] = []
        self.request_count = 0
        self.overflows = 0
        self.rate_limited = 0
        self.refusals: list[str] = []
        self.unforeseen: list[str] = []
        self.usage = Usage()
        self.bill = 0.0  # US dollars, simulated.
        self.cache = PromptCache(collapses_runs=self.platform is not BEDROCK)
        self._keeps_requests = keeps_requests
        tag = os.urandom(3).hex()  # Two stand-ins must not give the same id to calls of one conversation.
        self._ids = (f"{tag}{number:06}" for number in itertools.count(1))
        self._lock = threading.Lock()

    def serve(self) -> AbstractContextManager[str]:
        """Listen on a loopback port, and give the base URL. The platform's own client of the SDK can use it too."""
        return serve_platform(self.respond, self.platform)

    def expire_containers(self) -> None:
        """From now on, a request that names any of the containers so far gets a 404."""
        with self._lock:
            self._containers.expire()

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
                    elif not (part is _PING and self.platform is BEDROCK):  # The SDK drops Bedrock's pings.
                        reader.feed(part)
        except Disconnect:
            raise Failure("connection", "the stand-in dropped the connection") from None

    async def respond(self, data: bytes, headers: Mapping[str, str]) -> AsyncGenerator[Head | bytes]:
        """The head of the response, and then its body in pieces."""
        with self._lock:
            request_id = f"req_{next(self._ids)}"
            head = {"request-id": request_id, "content-type": "application/json"}
            self.request_count += 1
            try:
                accepted = self._accept(data, headers)
                own_refusal = self._own_refusal(accepted.request)
                if self.rate_limits and not own_refusal:
                    head |= self.rate_limits.admit(accepted.request.body, accepted.cache.usage, accepted.at)
            except Refused as refusal:
                head |= refusal.headers
                accepted = None
                step: Content | Fault = self._count_refusal(refusal)
        if accepted:
            step = own_refusal or self._next_step(accepted.request)
        fault = step if isinstance(step, Fault) else None
        reply = as_reply((step.after or Reply()) if isinstance(step, Fault) else step)
        latency = self.latency if reply.latency is None else reply.latency
        await asyncio.sleep(latency if accepted else 0)

        if fault and fault.kind == "status":
            yield Head(fault.code, head | dict(fault.headers))
            yield encode(error_body(self.platform, fault.code, fault.error, request_id))
            return
        assert accepted
        if not fault or fault.after is not None:
            streams = accepted.request.body.get("stream")
            message = self._generate(accepted, reply)
            yield Head(200, head | ({"content-type": "text/event-stream"} if streams else {}))
            first_pass = None if "compaction" in accepted.request.body else accepted.cache.usage | reply.usage
            events = stream_events(message, first_pass)
            if fault:
                events = events[:-2]  # The stream breaks before message_delta and message_stop.
            pace = self.pace if reply.pace is None else reply.pace
            sent = 0
            try:
                if pace and streams:
                    for event in events:
                        sent += 1
                        yield frame(event)
                        await asyncio.sleep(pace)
                else:
                    sent = len(events)
                    yield b"".join(map(frame, events)) if streams else encode(message)
            finally:  # A client that disconnects pays for what was generated until then.
                self._charge(message, sent / len(events))
        match fault:
            case Fault(kind="error_event"):
                yield frame({"type": "error", "error": fault.error})
            case Fault(kind="disconnect"):
                raise Disconnect
            case Fault(kind="stall"):
                await asyncio.Event().wait()
            case Fault(kind="pings"):
                if fault.after is None:
                    yield Head(200, head | {"content-type": "text/event-stream"})
                while True:
                    yield _PING
                    await asyncio.sleep(fault.every)

    def _count_refusal(self, refusal: Refused) -> Fault:
        if refusal.status == 429:
            self.rate_limited += 1
        elif self.window and isinstance(refusal, TooLong):
            self.overflows += 1
        elif isinstance(refusal, Unforeseen):
            self.unforeseen.append(str(refusal))
        else:
            self.refusals.append(str(refusal))
        return Fault.status(refusal.status, str(refusal))

    def _generate(self, accepted: Accepted, reply: Reply) -> Json:
        body = accepted.request.body
        with self._lock:
            self.cache.store(accepted.cache, accepted.at)
            message = generate(accepted, reply, self._ids, thinks=self.thinks)
            message |= self.cache.diagnose(body, accepted.cache, message["id"])
            if reply.container:
                message["container"] = self._containers.give(reply.container, body, accepted.at)
        return message

    def _accept(self, data: bytes, headers: Mapping[str, str]) -> Accepted:
        try:
            request = Request(decode(data), headers)
            if self._keeps_requests:
                self.requests.append(request)
            body = request.body
            now = time.time()
            if len(data) > self.platform.request_bytes:
                raise Refused("Request exceeds the maximum size", 413)
            model = rules.listed_model(self.platform, body["model"])
            rules.check_parameters(body, request.betas, model)
            rules.check_tools(body, model)
            sources = check_history(body, model)
            rules.check_compaction(body, request.betas, model)
            positions = positions_of(body)
            size = sum(position.tokens for position in positions)
            window = self.window or model.window
            if size > window:
                raise TooLong(f"prompt is too long: {size} tokens > {window} maximum")
            cites = any((block.get("citations") or {}).get("enabled") for _, block in sources)
            cached = self.cache.look_up(body, positions, model.min_cached, now, cites=cites)
            # The checks that may raise `Unforeseen` come last, so that they never hide a mistake of the client.
            signer = Signer(body, positions, binds=model.binds_thinking, account=self._account_name)
            self._media.check(body, sources, model)
            self._containers.check(body, now)
            self._check_policies(request)
            return Accepted(request=request, model=model, signer=signer, cache=cached, room=window - size, at=now)
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Refused(f"The request body is malformed: {type(error).__name__}: {error}") from None

    def _check_policies(self, request: Request) -> None:
        if self.needs_workspace and not request.headers.get(WORKSPACE):
            raise Unforeseen(
                f"{WORKSPACE} is required when authenticating with an identity-linked API key; "
                "send the id of the workspace this request acts in."
            )
        rules.check_policy(self.platform, request.body, self.structured_outputs)
        if self.largest_grammar is not None and len(list(rules.strict_nodes(request.body))) > self.largest_grammar:
            raise Unforeseen(
                "The compiled grammar is too large, which would cause performance issues. "
                "Simplify your tool schemas or reduce the number of strict tools."
            )

    def _own_refusal(self, request: Request) -> Fault | None:
        try:
            fault = self.refuses(request) if self.refuses else None
            if not isinstance(fault, Fault | None):
                raise TypeError(f"it must return a Fault or None, not {type(fault).__name__}")
        except Exception as error:  # A failed assertion in the function must reach the test.
            raise Refused(f"refuses= failed: {type(error).__name__}: {error}") from None
        if fault:
            self.unforeseen.append(fault.error.get("message", fault.kind))
        return fault

    def _next_step(self, request: Request) -> Content | Fault:
        try:
            if request.is_renewal:
                return Reply()
            if not (request.wants_summary or self._function or self._steps):
                raise AssertionError("the script has no step left")
            step = self.summary if request.wants_summary else self._function or self._steps.popleft()
            return step(request) if callable(step) else step
        except Exception as error:  # A failed assertion in a step must reach the test.
            message = f"The script failed: {type(error).__name__}: {error}"
            self.refusals.append(message)
            return Fault.status(400, f"model: {message}")  # goppi tries no repair for an error that names a setting.

    def _charge(self, message: Json, share_sent: float) -> None:
        usage = message["usage"]
        parts = [dict(part) for part in usage.get("iterations") or [usage]]
        parts[-1]["output_tokens"] = int(parts[-1].get("output_tokens", 0) * share_sent)
        bill = Pricer(message["model"]).bill(usage | {"iterations": parts})
        with self._lock:
            self.usage += bill.usage
            self.bill += 0 if _is_free(message) else bill.cost
            if self.rate_limits:
                self.rate_limits.spent(bill.usage.output, time.time())


def _is_free(message: Json) -> bool:
    """The stand-in decides this for itself, so that its bill is a check on goppi's."""
    category = (message["stop_details"] or {}).get("category")
    if any(part.get("type") == "compaction" for part in message["usage"].get("iterations", ())):
        return False
    return message["stop_reason"] == "refusal" and not message["content"] and category not in _BILLED_REFUSALS
