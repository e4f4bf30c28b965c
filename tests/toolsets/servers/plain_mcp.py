"""An MCP server on the standard library alone: quick to start, and free to misbehave.

It speaks over stdio, or over HTTP through `http_server`. It notes each call in calls.log.
"""

import gzip
import json
import os
import sys
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EVENTS = "text/event-stream"
ANYTHING = {"type": "object"}
TOOLS = [
    {"name": "tickets.get", "annotations": {"readOnlyHint": True}},
    {"name": "tickets/get", "annotations": {"destructiveHint": True}},
    {"name": "tickets_get", "annotations": {"idempotentHint": True, "destructiveHint": False}},
    {"name": "조회", "annotations": {"readOnlyHint": False}},
    *({"name": name} for name in ["x" * 200, "reply", "about", "die", "ignore", "freeze", "refuse", "cut", "flood"]),
    {"name": "sloppy", "inputSchema": {"properties": [], "required": None}, "outputSchema": []},
    {
        "name": "either",
        "inputSchema": {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "oneOf": [
                {"properties": {"$top": {"type": "integer"}}, "required": ["$top"]},
                {"properties": {"주문": {"type": "string", "required": True}}},
            ],
        },
    },
]


class Flood(Exception):
    """Holds what to send again and again, in place of an answer."""


def page(paging, cursor):
    """Three ways to use an empty cursor."""
    if cursor is not None and paging == "refuses":
        return {"error": {"code": -32602, "message": "Invalid cursor"}}
    if cursor is not None and paging == "goes on":
        return {"result": {"tools": [{"name": "second", "inputSchema": ANYTHING}]}}
    return {"result": {"tools": [{"name": "first", "inputSchema": ANYTHING}], "nextCursor": ""}}


def answer(message):
    method, params = message["method"], message.get("params", {})
    if method == "initialize":
        info = {"name": "plain", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list" and (paging := os.environ.get("PAGING")):
        return page(paging, params.get("cursor"))
    if method == "tools/list":
        start = int(params.get("cursor", 0))
        more = {"nextCursor": str(start + 5)} if start + 5 < len(TOOLS) or "--endless" in sys.argv else {}
        return {"result": {"tools": [{"inputSchema": ANYTHING} | tool for tool in TOOLS[start : start + 5]], **more}}
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "Method not found"}}
    name, arguments = params["name"], params.get("arguments", {})
    with open("calls.log", "a", encoding="utf-8") as log:
        print(name, file=log)
    if name == "die":
        raise SystemExit
    if name == "freeze":
        time.sleep(600)
    if name == "ignore":
        return None
    if name == "refuse":
        return {"error": {"code": -32000, "message": "권한 없음"}}
    if name == "cut":  # Half an emoji as JavaScript leaves it, a whole one, an escape's look-alike, and cut bytes.
        return {"result": {"content": [{"type": "text", "text": "앞 \ud83d 😀 \\ud83d CUT_BYTES"}]}}
    if name == "flood":
        raise Flood(arguments["piece"].encode() * 2**16)
    if name == "reply":
        return {"result": {"content": [], **arguments}}
    data = {"pid": os.getpid(), "env": dict(os.environ)} if name == "about" else [name, arguments]
    return {"result": {"content": [{"type": "text", "text": json.dumps(data)}]}}


def respond(message):
    if "id" in message and (reply := answer(message)):
        return json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}).encode().replace(b"CUT_BYTES", b"\xf0\x9f")
    return None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        session = self.headers["mcp-session-id"]
        if self.headers["authorization"] != "Bearer dummy":
            return self.send(401)
        if message["method"] == "initialize":
            self.server.sessions.add(session := uuid.uuid4().hex)
        elif session not in self.server.sessions:
            return self.send(404 if session else 400)
        try:
            body = respond(message)
        except SystemExit:  # Hang up.
            return None
        except Flood as flood:
            self.send(200, b"data: ", session)
            with suppress(OSError):
                while True:
                    self.wfile.write(flood.args[0])
            return None
        if self.server.gateway_gives_up:
            return self.send(504)
        if body and self.server.kind == EVENTS:
            body = b"event: message\ndata: " + body + b"\n\n"
        return self.send(200, body, session) if body else self.send(202)

    def do_GET(self):
        self.send(405)

    do_DELETE = do_GET

    def send(self, status, body=b"", session=None):
        self.send_response(status)
        self.send_header("content-type", self.server.kind)
        if self.server.compresses:
            self.send_header("content-encoding", "gzip")
            body = gzip.compress(body)
        if session:
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def http_server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.sessions, server.gateway_gives_up = set(), False
    server.kind, server.compresses = EVENTS, False
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        try:
            if response := respond(json.loads(line)):
                sys.stdout.buffer.write(response + b"\n")
                sys.stdout.buffer.flush()
        except Flood as flood:
            for _ in range(2000):  # Twice the limit, and no end of the line.
                sys.stdout.buffer.write(flood.args[0])
    if "--stubborn" in sys.argv:
        time.sleep(600)
