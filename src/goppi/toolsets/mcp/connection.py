"""Connecting to an MCP server, calling its tools, and connecting again after a failure."""

import asyncio
import atexit
import concurrent.futures
import logging
import os
import threading
import weakref
from contextlib import nullcontext, suppress
from typing import Any

import anyio
import httpx2
import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from goppi.core.errors import SetupError
from goppi.core.values import Json
from goppi.tools.context import OutcomeUnknown, ToolError
from goppi.toolsets.mcp.server import Server
from goppi.toolsets.mcp.transport import BadStatus, ServerLog, on_too_long, open_transport

log = logging.getLogger("goppi")
_MAX_PAGES = 1000
_PROBE_SECONDS = 5
_CLOSE_SECONDS = 10
_live: set[Connection] = set()


class NotSent(Exception):
    """The server has not started the call, so it is safe to send it on a new connection."""


class Link:
    """Reaches one server, and opens a new `Connection` whenever the last one is unusable."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._current: Connection | None = None
        self._all: weakref.WeakSet[Connection] = weakref.WeakSet()  # This includes those that are closing.
        self._lock = threading.Lock()

    def _connection(self) -> Connection:
        with self._lock:
            if self._current is None or not self._current.is_usable:
                self._current = Connection(self.server, link=self)
                self._all.add(self._current)
            return self._current

    def list_tools(self) -> list[types.Tool]:
        try:
            return self._connection().tools.result()
        except NotSent as error:
            raise SetupError(" ".join([f"Cannot use the MCP server {self.server.label}:", *error.args])) from None

    async def call(self, name: str, arguments: Json) -> types.CallToolResult:
        """Raises `OutcomeUnknown` if the call was sent and no response came. Such a call is never sent again."""
        for _ in range(2):
            connection = self._connection()
            was_open = connection.tools.done()
            try:
                return await connection.call(name, arguments)
            except NotSent as error:
                reason = error.args[0]  # Leave out the server's log, which is not for the model.
                if not was_open:
                    break
        raise ToolError(f"Not run: cannot use the MCP server {self.server.label}: {reason}")

    def close(self) -> None:
        with self._lock:
            connections = list(self._all)
            self._current = None
        for connection in connections:
            connection.close()


class Connection:
    """One connection, with its own thread and event loop.

    That lets it serve callers on any loop and outlive them. Also, the `mcp` package reports a broken transport by
    cancelling the current task, and that must not be a caller's task.

    It lasts until the server goes away, `stop` is called, `link` is garbage-collected or the program exits.
    """

    def __init__(self, server: Server, link: Link) -> None:
        self._server = server
        self._pid = os.getpid()
        self.tools: concurrent.futures.Future[list[types.Tool]] = concurrent.futures.Future()
        self.tools.set_running_or_notify_cancel()  # Then one cancelled caller cannot cancel it for the others.
        self._loop = asyncio.new_event_loop()
        self._stopping = False
        self._stop_requested = asyncio.Event()
        self._calls_lock = threading.Lock()
        self._calls: set[concurrent.futures.Future[Any]] = set()
        self._may_be_stuck = False
        self._retired = False  # A retired connection takes no new calls, and stops after its last one.
        self._read_errors: list[Exception] = []  # Why we stopped reading the server's output, if we did.
        self._log = ServerLog(server.label)
        self._finalizer = weakref.finalize(link, self.stop)
        self._thread = threading.Thread(target=self._run, name="goppi-mcp", daemon=True)
        _live.add(self)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        return not (self._stopping or self._retired) and self._pid == os.getpid()

    def stop(self) -> None:
        """Ask the connection to stop, without waiting for it. Any thread may call this."""
        if self._pid == os.getpid():
            self._stopping = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._stop_requested.set)

    def close(self) -> None:
        self.stop()
        self._thread.join(_CLOSE_SECONDS)

    async def call(self, name: str, arguments: Json) -> types.CallToolResult:
        """Call a tool from any event loop. Raises `NotSent`, `OutcomeUnknown` or `ToolError`."""
        if not self.tools.done():
            await asyncio.wrap_future(self.tools)
        self.tools.result()
        with self._calls_lock:
            if self._stopping:
                raise NotSent("the connection has closed")
            future = asyncio.run_coroutine_threadsafe(self._call(name, arguments), self._loop)
            self._calls.add(future)
        future.add_done_callback(self._forget)
        return await asyncio.wrap_future(future)

    def _forget(self, call: concurrent.futures.Future[Any]) -> None:
        self._calls.discard(call)
        if self._retired and not self._calls:
            self.stop()

    def _run(self) -> None:
        # Closing a loop may need a new thread, which an exiting interpreter refuses.
        with suppress(RuntimeError), asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())
        self._finalizer.detach()
        _live.discard(self)

    async def _serve(self) -> None:
        reason = "it was closed"
        if self._server.command:  # Over HTTP, only the affected call gets the error.
            on_too_long.set(self._read_errors.append)
        try:
            await self._stay_connected()
        except (Exception, asyncio.CancelledError) as error:
            log.debug("The connection to MCP server %s failed", self._server.label, exc_info=True)
            reason = _explain(self._read_errors[0] if self._read_errors else error)
        with self._calls_lock:
            self._stopping = True
            calls = self._calls.copy()
        if not self.tools.done():
            self.tools.set_exception(NotSent(reason, *self._log.last_line_note()))
        await asyncio.gather(*map(asyncio.wrap_future, calls), return_exceptions=True)

    async def _stay_connected(self) -> None:
        """Connect, and stay connected until stopped. The `mcp` package needs one task to open and close it all."""
        seconds = self._server.connect_timeout
        with anyio.move_on_after(seconds) as scope:
            watcher = asyncio.create_task(self._stop_requested.wait())
            watcher.add_done_callback(lambda _: scope.cancel())
            async with (
                open_transport(self._server, self._log, on_end=self._on_server_gone) as streams,
                Client(nullcontext(streams), cache=None, validate_tool_results=False) as self._client,
            ):
                tools = await self._list_tools()
                scope.deadline = float("inf")
                self.tools.set_result(tools)
                await anyio.sleep_forever()
        if not watcher.done():
            raise TimeoutError(f"no answer in {seconds:g} s (connect_timeout=)")

    def _on_server_gone(self) -> None:
        if self.tools.done():  # Before that, the handshake fails by itself, with a better message.
            self.stop()

    async def _list_tools(self) -> list[types.Tool]:
        tools: dict[str, types.Tool] = {}
        cursor = None
        for _ in range(_MAX_PAGES):
            try:
                page = await self._client.list_tools(cursor=cursor)
            except MCPError as error:
                if cursor != "" or _is_cut_off(error):
                    raise
                return list(tools.values())
            known = len(tools)
            tools |= {tool.name: tool for tool in page.tools}
            # In the protocol, an empty cursor is valid. But some servers use it to mean "no more pages". When it is
            # sent back to them, they refuse it or repeat the first page.
            if page.next_cursor is None or (cursor == "" and len(tools) == known):
                return list(tools.values())
            cursor = page.next_cursor
        raise ValueError(f"its list of tools goes on past {_MAX_PAGES} pages")

    async def _call(self, name: str, arguments: Json) -> types.CallToolResult:
        if self._may_be_stuck:
            await self._probe()
        if not self.is_usable:
            raise NotSent("the connection has closed")
        try:
            async with asyncio.timeout(self._server.timeout):
                return await self._client.call_tool(name, arguments)
        except TimeoutError:
            self._may_be_stuck = True
            raise OutcomeUnknown(f"The MCP server did not answer within {self._server.timeout:g} s.") from None
        except Exception as error:
            raise self._classify(error) from None

    async def _probe(self) -> None:
        """After a timeout, check that the server still responds. If so it keeps its state; if not it is replaced."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._client.list_tools()
            self._may_be_stuck = False
        except Exception:
            self._retired = True  # Do not stop it yet, since it may be busy with another caller's write.

    def _classify(self, error: Exception) -> Exception:
        """Turn a failure into an error that says whether the call may have run."""
        cause = error.__cause__
        if isinstance(error, SessionNotFoundError):
            self._retired = True  # Do not stop it, so that each call in flight gets its own refusal.
            return NotSent("it has ended the session")
        unreachable = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
        refused = isinstance(cause, BadStatus) and cause.is_refusal
        # Check the message too. The same causes occur when resuming the broken stream of a call that did arrive.
        if (unreachable or refused) and str(error).startswith("HTTP request failed"):
            return ToolError(f"Not run: cannot use the MCP server {self._server.label}: {_explain(error)}")
        if isinstance(error, MCPError) and error.code != types.PARSE_ERROR and not _is_cut_off(error):
            return ToolError(f"The MCP server answered with error {error.code}: {error.message}")
        reason = _explain(self._read_errors[0] if self._read_errors else error)
        return OutcomeUnknown(f"The MCP server gave no answer that could be read: {reason}.")


def _is_cut_off(error: MCPError) -> bool:
    """Whether the connection broke. The error code cannot tell, because servers use it for their own errors too."""
    return isinstance(error, ConnectionClosedError) or error.message.startswith("SSE stream")


def _explain(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:300] or type(error).__name__


@atexit.register
def _close_all() -> None:
    connections = _live.copy()
    for connection in connections:
        connection.stop()
    for connection in connections:
        connection.close()
