"""An MCP server on the standard library alone: quick to start, and free to misbehave.

It speaks over stdio, or over HTTP through `http_server`. It notes each call in calls.log.
"""

import json
import os
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANYTHING = {"type": "object"}
TOOLS = [
    {"name": "tickets.get", "annotations": {"readOnlyHint": True}},
    {"name": "tickets/get", "annotations": {"destructiveHint": True}},
    {"name": "tickets_get", "annotations": {"idempotentHint": True, "destructiveHint": False}},
    {"name": "조회", "annotations": {"readOnlyHint": False}},
    *({"name": name} for name in ["x" * 200, "reply", "about", "die", "ignore", "freeze", "refuse"]),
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


def answer(message):
    method, params = message["method"], message.get("params", {})
    if method == "initialize":
        info = {"name": "plain", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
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
    if name == "reply":
        return {"result": {"content": [], **arguments}}
    data = {"pid": os.getpid(), "env": dict(os.environ)} if name == "about" else [name, arguments]
    return {"result": {"content": [{"type": "text", "text": json.dumps(data)}]}}


def respond(message):
    if "id" in message and (reply := answer(message)):
        return json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply})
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
        if self.server.gateway_gives_up:
            return self.send(504)
        return self.send(200, f"event: message\ndata: {body}\n\n", session) if body else self.send(202)

    def do_GET(self):
        self.send(405)

    do_DELETE = do_GET

    def send(self, status, body="", session=None):
        self.send_response(status)
        self.send_header("content-type", "text/event-stream")
        if session:
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def http_server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.sessions, server.gateway_gives_up = set(), False
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        if response := respond(json.loads(line)):
            print(response, flush=True)
    if "--stubborn" in sys.argv:
        time.sleep(600)
