"""The scripted model: it checks a request as the API would, plays the script's next step and keeps a bill."""

import asyncio
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass
from typing import Self

import msgspec

from goppi.claude.failures import Failure
from goppi.claude.models import is_retired, lookup
from goppi.claude.prices import Pricer
from goppi.claude.stream import Reader
from goppi.claude.transport import Transport
from goppi.core.entries import Usage
from goppi.core.values import Json, decode, encode
from goppi.testing import rules, tokens
from goppi.testing.cache import Lookup, PromptCache
from goppi.testing.rules import Refused
from goppi.testing.script import Content, Disconnect, Fault, Head, Reply, Request, Step, as_reply, thinking
from goppi.testing.signatures import Signer
from goppi.testing.sse import frame, stream_events


@dataclass(frozen=True)
class _Accepted:
    request: Request
    signer: Signer
    cache: Lookup
    at: float


class ScriptedModel(Transport):
    """Give it to an agent as `client=`, or `serve()` it and give its URL as `base_url=`.

    `script` is a list with one step for each request, or a function of the `Request`. Leaving
    `with ScriptedModel(...)` fails if a request was refused or a step was left over.

    Args:
        latency: Seconds before a response begins.
        pace: Seconds between the events of a stream.
        thinks: Begin each reply with signed thinking, on the models that bind it.
        clock: The cache's clock, for tests that move it.
        keeps_requests: Off for long runs, whose requests add up.
    """

    def __init__(
        self,
        script: Iterable[Step] | Callable[[Request], Content | Fault],
        *,
        latency: float = 0,
        pace: float = 0,
        thinks: bool = True,
        clock: Callable[[], float] = time.time,
        keeps_requests: bool = True,
    ) -> None:
        if isinstance(script, str | dict):
            raise TypeError("A script is a list of steps, or a function of the request")
        self._function = script if callable(script) else None
        self._steps: deque[Step] = deque(() if callable(script) else script)
        self.latency, self.pace, self.thinks, self.clock = latency, pace, thinks, clock
        self.requests: list[Request] = []
        self.request_count = 0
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
            self.request_count += 1
            try:
                accepted = self._accept(data, headers)
            except Refused as refusal:
                self.refusals.append(str(refusal))
                step: Content | Fault = Fault.status(refusal.status, str(refusal))
        if accepted:
            step = self._next_step(accepted.request)
        fault = step if isinstance(step, Fault) else None
        reply = as_reply((step.after or Reply()) if isinstance(step, Fault) else step)
        await asyncio.sleep(self.latency if reply.latency is None else reply.latency)

        if fault and fault.kind == "status":
            yield Head(fault.code, {"request-id": request_id, "content-type": "application/json", **fault.headers})
            yield encode({"type": "error", "error": fault.error, "request_id": request_id})
            return
        assert accepted
        if not fault or fault.after is not None:
            streams = accepted.request.body.get("stream")
            with self._lock:
                self.cache.store(accepted.cache, accepted.at)
                message = self._message(accepted, reply)
            yield Head(
                200, {"request-id": request_id, "content-type": "text/event-stream" if streams else "application/json"}
            )
            events = stream_events(message)[: -2 if fault else None]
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
                output = message["usage"]["output_tokens"] * sent // len(events)
                self._charge(message["model"], message["usage"] | {"output_tokens": output})
        if fault and fault.kind == "error_event":
            yield frame({"type": "error", "error": fault.error})
        elif fault and fault.kind == "disconnect":
            raise Disconnect
        elif fault and fault.kind == "stall":
            await asyncio.Event().wait()

    def _accept(self, data: bytes, headers: Mapping[str, str]) -> _Accepted:
        try:
            request = Request(decode(data), headers)
            if self._keeps_requests:
                self.requests.append(request)
            body, now = request.body, self.clock()
            if is_retired(body["model"]):
                raise Refused(f"model: {body['model']}", 404)
            model = lookup(body["model"])
            rules.check_parameters(body, request.betas, model)
            rules.check_tools(body, model)
            rules.check_history(body, model)
            positions = tokens.positions(body)
            size = sum(position.tokens for position in positions)
            rules.require(size <= model.window, f"prompt is too long: {size} tokens > {model.window} maximum")
            signer = Signer(positions, binds=model.binds_thinking)
            return _Accepted(request, signer, self.cache.look_up(body, positions, model.min_cached, now), now)
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Refused(f"The request body is malformed: {type(error).__name__}: {error}") from None

    def _next_step(self, request: Request) -> Content | Fault:
        try:
            if not self._function and not self._steps:
                raise AssertionError("the script has no step left")
            step = self._function or self._steps.popleft()
            return step(request) if callable(step) else step
        except Exception as error:  # Such as a failed assertion in a step, which must reach the test.
            self.refusals.append(message := f"The script failed: {type(error).__name__}: {error}")
            return Fault.status(400, message)

    def _message(self, accepted: _Accepted, reply: Reply) -> Json:
        body = accepted.request.body
        content, stop_reason = [dict(block) for block in reply.content], reply.stop_reason
        thinks = self.thinks and lookup(body["model"]).binds_thinking and "thinking" not in [b["type"] for b in content]
        if thinks and content and body.get("thinking", {}).get("type", "adaptive") == "adaptive":
            content.insert(0, thinking())
        output = reply.usage.get("output_tokens", max(1, sum(map(tokens.block_tokens, content))))
        if output > body["max_tokens"]:
            content = _cut(content, body["max_tokens"] / output)
            output, stop_reason = body["max_tokens"], "max_tokens"
        for block in content:
            if block["type"] in ("tool_use", "server_tool_use"):
                block.setdefault("id", f"{'toolu' if block['type'] == 'tool_use' else 'srvtoolu'}_{next(self._ids)}")
            if block["type"] == "thinking":
                block["signature"] = accepted.signer.sign(block["thinking"])
            else:
                accepted.signer.add(tokens.position("assistant", block))
        return {
            "id": f"msg_{next(self._ids)}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "stop_details": reply.stop_details,
            "usage": accepted.cache.usage | reply.usage | {"output_tokens": output},
        }

    def _charge(self, model: str, usage: Json) -> None:
        bill = Pricer(model).bill(usage)
        with self._lock:
            self.usage += bill.usage
            self.bill += bill.cost


def _cut(content: list[Json], share: float) -> list[Json]:
    """The first `share` of a reply, with its last block cut short."""
    room = share * sum(map(tokens.block_tokens, content))
    for index, block in enumerate(content):
        if (size := tokens.block_tokens(block)) > room:
            field = {"text": "text", "thinking": "thinking", "tool_use": "input"}.get(block["type"])
            if field is None:
                return content[:index]
            whole = block[field] if isinstance(block[field], str) else encode(block[field]).decode()
            return [*content[:index], block | {field: whole[: int(len(whole) * room / size)]}]
        room -= size
    return content
