"""The scripted model behind a loopback HTTP port, on a thread of its own."""

import asyncio
import socket
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from weakref import WeakSet

from aiohttp import web
from aiohttp.typedefs import Handler

from goppi.testing.script import ERROR_TYPES, Disconnect, Head

_MAX_REQUEST_BYTES = 128 * 2**20
_STEPS_TO_ACCEPT = 3  # Of the event loop, until aiohttp knows of an accepted connection and so will close it.


def messages_handler(respond: Callable[[bytes, Mapping[str, str]], AsyncGenerator[Head | bytes, None]]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        if "authorization" not in request.headers and "x-api-key" not in request.headers:
            return _error(401, "An API key is required")
        if "anthropic-version" not in request.headers:
            return _error(400, "anthropic-version: header is required")
        response = web.StreamResponse()
        headers = {name.lower(): value for name, value in request.headers.items()}
        try:
            async with aclosing(respond(await request.read(), headers)) as parts:
                async for part in parts:
                    if isinstance(part, Head):
                        response = web.StreamResponse(status=part.status, headers=part.headers)
                        await response.prepare(request)
                    else:
                        await response.write(part)
        except (Disconnect, ConnectionError):
            if request.transport:
                request.transport.close()
        return response

    return handle


def _error(status: int, message: str) -> web.Response:
    return web.json_response(
        {"type": "error", "error": {"type": ERROR_TYPES[status], "message": message}}, status=status
    )


@contextmanager
def serve_handler(handler: Handler, path: str = "/v1/messages") -> Iterator[str]:
    answered: WeakSet[asyncio.Transport] = WeakSet()  # aiohttp lets go of a connection once it has begun to close it.

    async def handle(request: web.Request) -> web.StreamResponse:
        if request.transport:
            answered.add(request.transport)
        return await handler(request)

    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    app.router.add_route("*", path, handle)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    loop, stop = asyncio.SelectorEventLoop(), asyncio.Event()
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
        for transport in list(answered):
            if transport.get_write_buffer_size():  # Closing waits for a reader, who may have gone.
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
        started.wait()  # Until its loop runs, a `Clock` would take a waiting request for one that is ignored.
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(stop.set)
        thread.join(5)
