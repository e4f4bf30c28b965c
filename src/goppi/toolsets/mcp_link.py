"""The way to one MCP server, over as many connections as it takes. It knows whether a failed call was sent."""

import os
import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from goppi.core.errors import SetupError
from goppi.core.values import Json
from goppi.tools.context import ToolError

if TYPE_CHECKING:
    import mcp_types

    from goppi.toolsets.mcp_connection import Connection


@dataclass(frozen=True, repr=False)
class Server:
    command: tuple[str, ...]
    url: str | None
    env: dict[str, str]
    cwd: str
    headers: dict[str, str]
    timeout: float
    connect_timeout: float

    @property
    def label(self) -> str:
        """For messages. Arguments, paths and queries often hold tokens."""
        return urlsplit(self.url).netloc.rpartition("@")[2] if self.url else os.path.basename(self.command[0])


class NotSent(Exception):
    """The server has not begun the call, so a new connection may carry it."""


class Link:
    def __init__(self, server: Server) -> None:
        self.server = server
        self._current: Connection | None = None
        self._all: weakref.WeakSet[Connection] = weakref.WeakSet()  # With those that are still winding down.
        self._lock = threading.Lock()

    def _connection(self) -> "Connection":
        from goppi.toolsets.mcp_connection import Connection  # `mcp` takes a second to import.

        with self._lock:
            if self._current is None or not self._current.is_usable:
                self._current = Connection(self.server, owner=self)
                self._all.add(self._current)
            return self._current

    def list_tools(self) -> "list[mcp_types.Tool]":
        try:
            return self._connection().tools.result()
        except NotSent as error:
            raise SetupError(" ".join([f"Cannot use the MCP server {self.server.label}:", *error.args])) from None

    async def call(self, name: str, arguments: Json) -> "mcp_types.CallToolResult":
        """Raises `OutcomeUnknown` if the call was sent and not answered. Such a call is never sent again."""
        for _ in range(2):
            connection = self._connection()
            was_open = connection.tools.done()
            try:
                return await connection.call(name, arguments)
            except NotSent as error:
                reason = error.args[0]  # Without the server's log, which is not for the model.
                if not was_open:
                    break
        raise ToolError(f"Not run: cannot use the MCP server {self.server.label}: {reason}")

    def close(self) -> None:
        with self._lock:
            connections, self._current = list(self._all), None
        for connection in connections:
            connection.close()
