"""The scripted model behind a loopback HTTP port, on a thread of its own."""

import asyncio
import base64
import re
import socket
import struct
import threading
import zlib
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, aclosing, contextmanager, suppress
from weakref import WeakSet

from aiohttp import web
from aiohttp.typedefs import Handler

from goppi.claude.models import BEDROCK, VERTEX, Platform
from goppi.core.values import Json, decode, encode
from goppi.testing.script import ERROR_TYPES, Disconnect, Head

type Respond = Callable[[bytes, Mapping[str, str]], AsyncGenerator[Head | bytes]]

_MAX_REQUEST_BYTES = 256 * 2**20  # This is above every platform's limit, so the stand-in gives the 413 itself.
# aiohttp closes only the connections that it knows of, and it learns of a new one after this many steps of the loop.
_STEPS_TO_ACCEPT = 3
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_CLOUD_PATHS = {
    BEDROCK: re.compile(r"/model/(?P<model>.+)/invoke(?P<streams>-with-response-stream)?$"),
    VERTEX: re.compile(r"/publishers/anthropic/models/(?P<model>[^/]+):(streamRawPredict|rawPredict)$"),
}
_AWS_EXCEPTIONS = {
    "invalid_request_error": "validationException",
    "overloaded_error": "serviceUnavailableException",
    "rate_limit_error": "throttlingException",
}


def serve_platform(respond: Respond, platform: Platform) -> AbstractContextManager[str]:
    """Every platform is served at `/v1/messages`, as through a gateway. Bedrock and Vertex have their own paths too."""
    messages = messages_handler(respond)
    cloud_path = _CLOUD_PATHS.get(platform)

    async def handle(request: web.Request) -> web.StreamResponse:
        if request.path in ("/v1/messages", "/anthropic/v1/messages"):
            return await messages(request)
        if not (cloud_path and (found := cloud_path.search(request.path))):
            return _error(404, "Not found")
        body = decode(await request.read())
        headers = _headers(request)
        if not body.pop("anthropic_version", None):
            return _error(400, "anthropic_version: Field required")
        body["model"] = found["model"]
        if platform is VERTEX:
            return await _relay(request, respond(encode(body), headers))
        body["stream"] = bool(found["streams"])
        headers["anthropic-beta"] = ",".join(body.pop("anthropic_beta", ()))
        return await _relay(request, _as_bedrock(respond(encode(body), headers)))

    return serve_handler(handle, "/{path:.*}")


def messages_handler(respond: Respond) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        if not any(name in request.headers for name in _KEY_HEADERS):
            return _error(401, "An API key is required")
        if "anthropic-version" not in request.headers:
            return _error(400, "anthropic-version: header is required")
        with suppress(ConnectionError):
            return await _relay(request, respond(await request.read(), _headers(request)))
        return web.StreamResponse()  # The client left before its request was whole.

    return handle


def _headers(request: web.Request) -> dict[str, str]:
    return {name.lower(): value for name, value in request.headers.items()}


async def _relay(request: web.Request, parts: AsyncGenerator[Head | bytes]) -> web.StreamResponse:
    response = web.StreamResponse()
    try:
        async with aclosing(parts):
            async for part in parts:
                if isinstance(part, Head):
                    response = web.StreamResponse(status=part.status, headers=part.headers)
                    await response.prepare(request)
                else:
                    await response.write(part)
    except Disconnect, ConnectionError:
        if request.transport:
            request.transport.close()
    return response


async def _as_bedrock(parts: AsyncGenerator[Head | bytes]) -> AsyncGenerator[Head | bytes]:
    """Bedrock has its own name for a request's id, and streams AWS's binary frames in place of SSE."""
    streams = False
    async with aclosing(parts):
        async for part in parts:
            if isinstance(part, Head):
                headers = dict(part.headers)
                headers["x-amzn-requestid"] = headers.pop("request-id")
                if streams := headers["content-type"] == "text/event-stream":
                    headers["content-type"] = "application/vnd.amazon.eventstream"
                yield Head(part.status, headers)
            elif streams:
                events = (line.removeprefix(b"data:") for line in part.split(b"\n") if line.startswith(b"data:"))
                yield b"".join(aws_frame(decode(event)) for event in events)
            else:
                yield part


def aws_frame(event: Json) -> bytes:
    if event["type"] == "error":
        exception = _AWS_EXCEPTIONS.get(event["error"]["type"], "internalServerException")
        headers = {":message-type": "exception", ":exception-type": exception}
        payload = encode({"message": event["error"]["message"]})
    else:
        headers = {":message-type": "event", ":event-type": "chunk"}
        payload = encode({"bytes": base64.b64encode(encode(event)).decode()})
    string_type = 7
    head = b"".join(
        struct.pack(f"!B{len(name)}sBH", len(name), name.encode(), string_type, len(value)) + value.encode()
        for name, value in (headers | {":content-type": "application/json"}).items()
    )
    lengths = struct.pack("!II", len(head) + len(payload) + 16, len(head))  # Lengths and checksums take 16 bytes.
    message = lengths + struct.pack("!I", zlib.crc32(lengths)) + head + payload
    return message + struct.pack("!I", zlib.crc32(message))


def _error(status: int, message: str) -> web.Response:
    return web.json_response(
        {"type": "error", "error": {"type": ERROR_TYPES[status], "message": message}}, status=status
    )


@contextmanager
def serve_handler(handler: Handler, path: str = "/v1/messages") -> Iterator[str]:
    """Serve `handler` on a loopback port, and give the base URL."""
    connections: WeakSet[asyncio.Transport] = WeakSet()  # aiohttp forgets a connection once it begins to close it.

    async def handle(request: web.Request) -> web.StreamResponse:
        if request.transport:
            connections.add(request.transport)
        return await handler(request)

    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    app.router.add_route("*", path, handle)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    loop = asyncio.SelectorEventLoop()
    stop = asyncio.Event()
    started = threading.Event()

    async def listen() -> None:
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        started.set()
        await stop.wait()
        loop.remove_reader(listener)
        for _ in range(_STEPS_TO_ACCEPT):
            await asyncio.sleep(0)
        await runner.cleanup()
        for transport in list(connections):
            if transport.get_write_buffer_size():  # A normal close would wait for a client that may have gone.
                transport.abort()
        await asyncio.sleep(0)

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(listen())
        finally:
            started.set()

    thread = threading.Thread(target=run, name="goppi-stand-in", daemon=True)
    thread.start()
    try:
        started.wait()  # A `Clock` cannot see the loop until it runs, and would skip time while a request waits.
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(stop.set)
        thread.join(5)
