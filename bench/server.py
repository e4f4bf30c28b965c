"""A cheap loopback stand-in for POST /v1/messages (JSON, SSE and message threads).

Prints its port, serves until stdin closes, then prints a JSON report. Each run is scripted by
its own prompt (`interface.Plan`). Replies are pre-encoded and requests are only searched, not
parsed, while the clock runs; conversations are parsed and checked in full for the report.
"""

import asyncio
import json
import re
import sys
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

from bench.interface import MODEL, TEXT, TOOL_COUNT, Plan, tool_result

STAMP = "rRRRRtTTT"  # Replaced by a run and turn of the same width, so lengths stay right.
PROMPT = re.compile(rb"RUN:(\d+):(\d+):(\d+):(\d+):(\d+):")
PREVIOUS = re.compile(rb'"previous_message_id": ?"msg_r(\d+)t(\d+)"')
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
HEAD = b"HTTP/1.1 %b\r\nrequest-id: req_0\r\ncontent-type: %b\r\n%b\r\n\r\n"
Json = dict[str, Any]


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def stamp(run: int, turn: int) -> str:
    return f"r{run:04}t{turn:03}"


def message(calls: int, tool: int) -> Json:
    uses = [
        {
            "type": "tool_use",
            "id": f"toolu_{STAMP}c{i}",
            "name": f"lookup_{tool}",
            "input": {"key": f"{STAMP}c{i}", "query": "open orders for the account", "limit": 5},
        }
        for i in range(calls)
    ]
    return {
        "id": f"msg_{STAMP}",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": [{"type": "text", "text": TEXT}, *uses],
        "stop_reason": "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": 1000,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
            "output_tokens": 80,
        },
    }


def block_events(index: int, block: Json) -> list[Json]:
    if block["type"] == "text":
        start = {**block, "text": ""}
        deltas = [{"type": "text_delta", "text": t} for t in re.findall(".{1,12}", block["text"])]
    else:
        start = {**block, "input": {}}
        parts = re.findall(STAMP + "|.{1,9}", json.dumps(block["input"]))
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in ["", *parts]]
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def chunks(events: list[Json]) -> list[bytes]:
    frames = (b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e)) for e in events)
    return [b"%x\r\n%b\r\n" % (len(f), f) for f in frames]


def json_response(status: bytes, value: object) -> bytes:
    body = encode(value)
    return HEAD % (status, b"application/json", b"content-length: %d" % len(body)) + body


@cache
def reply(calls: int, tool: int, stream: bool, paced: bool) -> list[bytes]:
    """The response as a list of writes, to be spread evenly over the turn."""
    whole = message(calls, tool)
    if not stream:
        return [json_response(b"200 OK", whole)]
    text, *uses = (block_events(i, b) for i, b in enumerate(whole["content"]))
    start = {"type": "message_start", "message": {**whole, "content": [], "stop_reason": None}}
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    delta = {"type": "message_delta", "delta": stop, "usage": whole["usage"]}
    opening = chunks([start, text[0], {"type": "ping"}, *text[1:]])
    opening[0] = HEAD % (b"200 OK", b"text/event-stream", b"transfer-encoding: chunked") + opening[0]
    if calls > 1:  # Text at once, so that the calls complete at even intervals.
        opening = [b"".join(opening)]
    writes = opening + chunks([event for use in uses for event in use])
    writes[-1] += b"".join(chunks([delta, {"type": "message_stop"}])) + b"0\r\n\r\n"
    return writes if paced else [b"".join(writes)]


@dataclass
class Conversation:
    plan: Plan
    bodies: list[bytes] = field(default_factory=list)  # The last full request, then thread deltas.
    turn: int = 0
    streamed: int = 0
    received: int = 0
    ended_at: list[float] = field(default_factory=list)

    def complete(self) -> bool:
        """Whether the client declared every tool and its history holds every step, in order."""
        plan, requests = self.plan, [json.loads(body) for body in self.bodies]
        keys = [[f"{stamp(plan.run, t)}c{i}" for i in range(plan.calls)] for t in range(plan.turns - 1)]
        blocks = [b for m in requests[0]["messages"] if m["role"] == "assistant" for b in m["content"]]
        uses = [b["input"]["key"] for b in blocks if b["type"] == "tool_use"]
        texts = [b["text"] for b in blocks if b["type"] == "text"]
        results = [
            (b["tool_use_id"], c if isinstance(c := b["content"], str) else c[0]["text"])
            for request in requests
            for m in request["messages"]
            if isinstance(m["content"], list)
            for b in m["content"]
            if b["type"] == "tool_result"
        ]
        echoed = keys[: plan.turns - len(requests)]  # A thread holds the later replies itself.
        return (
            self.turn == plan.turns
            and len(requests[0]["tools"]) >= TOOL_COUNT  # A runtime may add tools of its own.
            and texts == [TEXT] * len(echoed)
            and uses == [k for turn in echoed for k in turn]
            and results == [(f"toolu_{k}", tool_result(k)) for turn in keys for k in turn]
        )


@dataclass
class State:
    runs: dict[int, Conversation] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    first_request_at: float | None = None
    connections: int = 0

    def accept(self, body: bytes) -> Conversation:
        self.first_request_at = self.first_request_at or time.monotonic()
        if prompt := PROMPT.search(body):
            plan = Plan(*map(int, prompt.groups()))
            run = self.runs.setdefault(plan.run, Conversation(plan))
            run.bodies = [body]
        elif previous := PREVIOUS.search(body):
            run = self.runs[int(previous[1])]
            if int(previous[2]) != run.turn - 1:
                raise ValueError("thread continued from the wrong message")
            run.bodies.append(body)
        else:
            raise ValueError("request has neither the prompt nor a thread")
        if run.turn >= run.plan.turns:
            raise ValueError("request after the last turn")
        run.received += len(body)
        return run


class Connection(asyncio.Protocol):
    def __init__(self, state: State) -> None:
        self.state = state
        self.buffer = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.state.connections += 1

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        if (end := self.buffer.find(b"\r\n\r\n")) < 0:
            return
        length = LENGTH.search(self.buffer, 0, end)
        if length and len(self.buffer) < end + 4 + int(length[1]):
            return
        request, self.buffer = self.buffer, bytearray()
        try:
            if not request.startswith((b"POST /v1/messages ", b"POST /v1/messages?")):
                raise ValueError(f"unexpected request {bytes(request[:60])!r}")
            self.respond(bytes(memoryview(request)[end + 4 :]))
        except (KeyError, ValueError) as error:
            self.state.errors.append(str(error))
            detail = {"type": "invalid_request_error", "message": str(error)}
            self.transport.write(json_response(b"400 Bad Request", {"type": "error", "error": detail}))

    def respond(self, body: bytes) -> None:
        run = self.state.accept(body)
        plan, turn = run.plan, run.turn
        stream = b'"stream":true' in body or b'"stream": true' in body
        run.turn += 1
        run.streamed += stream
        calls = plan.calls if run.turn < plan.turns else 0
        duration = plan.stream_ms / 1000 if calls or plan.calls == 1 else 0
        writes = reply(calls, turn % TOOL_COUNT, stream, duration > 0)
        here = stamp(plan.run, turn).encode()
        loop = asyncio.get_running_loop()
        start = loop.time() + plan.latency_ms / 1000

        def send(i: int) -> None:
            if self.transport.is_closing():
                return
            if i + 1 == len(writes):
                run.ended_at.append(time.monotonic())
            else:
                loop.call_at(start + duration * (i + 1) / (len(writes) - 1), send, i + 1)
            self.transport.write(writes[i].replace(STAMP.encode(), here))

        loop.call_at(start, send, 0)


async def main() -> None:
    state, loop = State(), asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(state), "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    before = time.process_time()
    await asyncio.to_thread(sys.stdin.read)
    cpu = time.process_time() - before
    runs = {
        n: {"complete": r.complete(), "streamed": r.streamed, "bytes": r.received, "ended_at": r.ended_at}
        for n, r in state.runs.items()
    }
    print(json.dumps({**vars(state), "runs": runs, "cpu_s": cpu}))


if __name__ == "__main__":
    asyncio.run(main())
