"""Runs the app in a process of its own, for `goppi serve`. It drains before uvicorn closes the connections."""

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
    from uvloop import run as run  # A stream is many small reads and writes, and uvloop makes them cheaper.

_BACKLOG = 4096
_CLOSING_SECONDS = 2
# A load balancer must close an idle connection first. Otherwise it may send a request into one that is closing.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def __init__(self, app: App, on_draining: Callable[[], object]) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        super().__init__(config)
        self._app = app
        self._on_draining = on_draining

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """After a drain the process exits normally. Supervisors repeat SIGTERM, so only Ctrl-C cuts a drain short."""
        self.force_exit = self.force_exit or (self.should_exit and sig == signal.SIGINT)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_draining()
        draining = asyncio.create_task(self._app.service.drain())
        while not (draining.done() or self.force_exit):
            await asyncio.wait([draining], timeout=0.1)
        draining.cancel()
        with suppress(asyncio.CancelledError):
            await draining
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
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
    """With many runs in progress, the collector would spend a fifth of the CPU on them and on imported modules."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000)
