"""A loopback model that plays each conversation, and refuses a request that shows any work left undone.

It answers in JSON or in events, and keeps message threads. A reply's events arrive together, each in its own chunk.
"""

import base64
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from bench.interface import MODEL
from bench.matrix import cells, inputs
from bench.matrix.cells import Work
from bench.matrix.inputs import Json
from goppi.core.values import as_blocks, decode, encode, text_block, text_of
from goppi.tools.large_results import READER

_USAGE = {"input_tokens": 1000, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 80}
_DELTAS = {"text": ("text_delta", "text"), "thinking": ("thinking_delta", "thinking")}


class Undone(Exception):
    """Says what a request lacks."""


@dataclass
class Talk:
    name: str
    work: Work
    replies: list[list[Json]] = field(default_factory=list)

    def check(self, request: Json, *, whole: bool) -> None:
        messages, work, turn = request["messages"], self.work, len(self.replies)
        if whole:
            if len(request.get("tools", ())) < work.tools:
                raise Undone("some tools")
            echoed = [_essence(as_blocks(m["content"])) for m in messages if m["role"] == "assistant"]
            if echoed != list(map(_essence, self.replies)):
                raise Undone("the history")
        if turn % work.turns and not _has_result(work, turn - 1, as_blocks(messages[-1]["content"])):
            raise Undone(f"the result of turn {turn}")

    def reply(self) -> Json:
        work, turn = self.work, len(self.replies)
        content = [text_block(inputs.reply_text(work, turn))]
        if work.thinking:
            thought = inputs.prose(work.thinking, f"thought {turn}")
            content.insert(0, {"type": "thinking", "thinking": thought, "signature": "c2ln" * (work.thinking // 3)})
        if calls := (turn + 1) % work.turns:
            given = {"task": cells.prompts("child", 1)[0]} if work.result == "child" else inputs.arguments(work, turn)
            content.append({"type": "tool_use", "id": f"toolu_{self.name}{turn}", "name": inputs.TOOL, "input": given})
        self.replies.append(content)
        return {
            "id": f"msg_{self.name}",
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": content,
            "stop_reason": "tool_use" if calls else "end_turn",
            "stop_sequence": None,
            "usage": _USAGE,
        }


def _essence(blocks: list[Json]) -> list[Any]:
    return [[block.get(name) for name in ("text", "thinking", "signature", "id", "input")] for block in blocks]


def _has_result(work: Work, turn: int, blocks: list[Json]) -> bool:
    content = as_blocks(blocks[0].get("content", ""))
    text, child = text_of(content), cells.FEATURES["child"]
    expected = inputs.reply_text(child, child.turns - 1) if work.result == "child" else inputs.result(work, turn)
    if work.result == "image":
        return base64.b64encode(expected) in encode(blocks)
    if work.result == "rows":
        expected, text = encode(expected).decode(), text if READER in text else encode(decode(text)).decode()
    if READER in text:  # goppi stores a large result, and sends its two ends.
        return (text[:200], text[-200:]) == (expected[:200], expected[-200:]) and f" {len(expected):,} char" in text
    return text == expected


@cache
def _deltas(index: int, kind: str, name: str, text: str) -> bytes:
    lengths, start, frames = random.Random(text), 0, []
    while start < len(text):
        piece = text[start : (start := start + lengths.randint(4, 40))]
        frames.append(_frame("content_block_delta", index=index, delta={"type": kind, name: piece}))
    return b"".join(frames)


def _frame(kind: str, **fields: Any) -> bytes:
    frame = b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))
    return b"%x\r\n%b\r\n" % (len(frame), frame)


def _events(message: Json) -> Iterator[bytes]:
    yield _frame("message_start", message=message | {"content": [], "stop_reason": None})
    for index, block in enumerate(message["content"]):
        empty = {name: type(block[name])() for name in ("text", "thinking", "signature", "input") if name in block}
        yield _frame("content_block_start", index=index, content_block=block | empty)
        if "input" in block:
            yield _deltas(index, "input_json_delta", "partial_json", encode(block["input"]).decode())
        else:
            yield _deltas(index, *_DELTAS[block["type"]], block[block["type"]])
        if signature := block.get("signature"):
            yield _frame("content_block_delta", index=index, delta={"type": "signature_delta", "signature": signature})
        yield _frame("content_block_stop", index=index)
    yield _frame("message_delta", delta={"stop_reason": message["stop_reason"], "stop_sequence": None}, usage=_USAGE)
    yield _frame("message_stop") + b"0\r\n\r\n"


class _Server(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._talks: dict[str, Talk] = {}

    def answer(self, request: Json) -> Json:
        if previous := (request.get("thread") or {}).get("previous_message_id"):
            talk = self._talks[previous.removeprefix("msg_")]
        else:
            feature, times, name, _ = text_of(as_blocks(request["messages"][0]["content"])).split("|")
            talk = self._talks.setdefault(name, Talk(name, cells.sized(feature, int(times))))
        talk.check(request, whole=not previous)
        return talk.reply()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: _Server

    def do_POST(self) -> None:
        request = decode(self.rfile.read(int(self.headers["content-length"])))
        try:
            status, message = b"200 OK", self.server.answer(request)
        except Undone as lack:
            error = {"type": "invalid_request_error", "message": f"verification: the request lacks {lack}"}
            status, message = b"400 Bad Request", {"type": "error", "error": error}
        if request.get("stream") and "content" in message:
            head, body = b"text/event-stream\r\ntransfer-encoding: chunked", b"".join(_events(message))
        else:
            body = encode(message)
            head = b"application/json\r\ncontent-length: %d" % len(body)
        self.wfile.write(b"HTTP/1.1 %b\r\nrequest-id: req_0\r\ncontent-type: %b\r\n\r\n%b" % (status, head, body))


@contextmanager
def serve() -> Iterator[str]:
    with _Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
