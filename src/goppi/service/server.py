"""The app on uvicorn, with a drain that comes before the connections are closed."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn

from goppi.core.errors import SetupError
from goppi.service.app import App

if sys.platform == "win32":
    from asyncio import run as run
else:
    from uvloop import run as run  # A stream is many small reads and writes, which it makes for less.

_BACKLOG = 4096
_CLOSING_SECONDS = 2


class _Server(uvicorn.Server):
    def __init__(self, app: App, on_draining: Callable[[], object]) -> None:
        # Idle connections must outlast a load balancer's, or it sends requests into ones that are closing.
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, server_header=False,
            backlog=_BACKLOG, timeout_keep_alive=75, timeout_graceful_shutdown=_CLOSING_SECONDS,
        )  # fmt: skip
        super().__init__(config)
        self._app, self._on_draining = app, on_draining

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A drain is a clean end. Only a second Ctrl-C cuts it short, since supervisors repeat SIGTERM."""
        self.force_exit = self.force_exit or (self.should_exit and sig == signal.SIGINT)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_draining()
        draining = asyncio.create_task(self._app.service.drain(self._app.drain_seconds))
        while not (draining.done() or self.force_exit):
            await asyncio.wait([draining], timeout=0.1)
        draining.cancel()
        with suppress(asyncio.CancelledError):
            await draining
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=_BACKLOG
        )
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host}:{port} ({error.strerror}); choose another --port or --host."
        ) from None


async def serve(
    app: App, listener: socket.socket, on_ready: Callable[[], object], on_draining: Callable[[], object]
) -> None:
    async with app.lifespan():
        _collect_garbage_less_often()
        on_ready()
        await _Server(app, on_draining).serve([listener])


def _collect_garbage_less_often() -> None:
    """With many runs in progress, going through their objects and those of the imports takes a fifth of the CPU."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000)
