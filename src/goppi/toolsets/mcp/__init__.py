"""`MCP`: the tools of an MCP server, as a toolset.

The `mcp` package is optional and takes a second to import. So the modules that use it load on first use.
"""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, Self, get_args

lazy import mcp_types

from goppi.core.errors import SetupError
from goppi.core.values import Effect
from goppi.tools.tool import Tool
from goppi.toolsets.mcp.server import Server, check_address
lazy from goppi.toolsets.mcp.connection import Link
lazy from goppi.toolsets.mcp.tools import ServerTool, read_result, tool_name

_LEGAL_PREFIX = re.compile(r"[a-zA-Z0-9_-]{0,32}")


class MCP:
    """A server that is started with `command`, or reached at `url` by streamable HTTP. It connects on first use.

    Args:
        env: The server's environment variables. It inherits only a few from this process, such as `PATH` and `HOME`.
        only: The tools to offer, by their names on the server. By default, all are offered.
        effects: One effect for all tools, or a dict by their names on the server. Any other tool is a `write`.
        trust_hints: For tools that `effects` does not cover, take the effect from the server's annotations.
        prefix: Text to put before each name, to keep two servers' tools apart.
        timeout: Seconds for one call.
        connect_timeout: Seconds to start or reach the server and list its tools.
    """

    connects = True

    def __init__(
        self,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        only: Iterable[str] | None = None,
        effects: Effect | Mapping[str, Effect] | None = None,
        trust_hints: bool = False,
        prefix: str = "",
        timeout: float = 120,
        connect_timeout: float = 60,
    ) -> None:
        if find_spec("mcp") is None:
            raise SetupError('MCP servers need an extra package: pip install "goppi[mcp]"')
        check_address(command, url, env, cwd, headers)
        if isinstance(only, str):
            raise SetupError(f"MCP: only= takes a list of names, as in only=[{only!r}]")
        if not _LEGAL_PREFIX.fullmatch(prefix):
            raise SetupError(f"MCP: prefix={prefix!r} must be up to 32 ASCII letters, digits, _ and -")
        if not (timeout and timeout > 0 and connect_timeout and connect_timeout > 0):
            raise SetupError("MCP: timeout= and connect_timeout= are seconds, above zero")
        self._effects = dict(effects) if isinstance(effects, Mapping) else {}
        self._effect_of_all = None if isinstance(effects, Mapping) else effects
        for effect in [*self._effects.values(), self._effect_of_all or "write"]:
            if effect not in get_args(Effect.__value__):
                raise SetupError(f"MCP: the effect {effect!r} is not read, write or irreversible")
        self._only = None if only is None else set(only)
        self._trust_hints = trust_hints
        self._prefix = prefix
        folder = os.path.abspath(os.path.expanduser(cwd or "."))  # A restart must use the same folder.
        self._server = Server(
            command=tuple(os.fspath(word) for word in command or ()),
            url=url,
            env=dict(env or {}),
            cwd=folder,
            headers=dict(headers or {}),
            timeout=timeout,
            connect_timeout=connect_timeout,
        )
        self._link: Link | None = None
        self._tools: list[Tool[..., Any]] | None = None
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        """Blocks until the tools are listed. The first list is kept, because a changed one would spoil the cache."""
        with self._lock:
            if self._tools is None:
                self._link = self._link or Link(self._server)
                try:
                    self._tools = self._choose_tools(self._link)
                except BaseException:
                    self.close()
                    raise
            return iter(self._tools)

    def close(self) -> None:
        """Disconnect, and end the server if it was started here. The next call connects again."""
        if self._link:
            self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"MCP({self._server.label})"

    def _choose_tools(self, link: Link) -> list[Tool[..., Any]]:
        offered = {listed.name: listed for listed in link.list_tools()}
        # A misspelt name in `effects` would otherwise leave a dangerous tool without its approval.
        if unknown := {*self._effects, *(self._only or ())} - offered.keys():
            missing = ", ".join(sorted(unknown))
            names = sorted(offered)[:50]
            raise SetupError(f"The MCP server {self._server.label} has no tool {missing}; it has {names}")
        chosen = [listed for name, listed in offered.items() if self._only is None or name in self._only]
        return [self._make_tool(link, listed) for listed in chosen]

    def _make_tool(self, link: Link, listed: mcp_types.Tool) -> Tool[..., Any]:
        async def call(**arguments: Any) -> Any:
            return read_result(await link.call(listed.name, arguments))

        effect = self._effects.get(listed.name, self._effect_of_all)
        idempotent = False
        if self._trust_hints and not effect:
            effect, idempotent = _effect_from_hints(listed.annotations)
        return ServerTool(
            call,
            listed.input_schema,
            name=tool_name(self._prefix, listed.name),
            description=listed.description or listed.title,
            effect=effect,
            idempotent=idempotent,
            timeout=None,  # The connection applies the timeout, because only it knows whether a call was sent.
        )


def _effect_from_hints(hints: mcp_types.ToolAnnotations | None) -> tuple[Effect, bool]:
    """The effect, and whether it is idempotent. In the protocol, a tool is destructive unless it says otherwise."""
    if hints and hints.read_only_hint:
        return "read", False
    if hints and hints.destructive_hint is False:
        return "write", bool(hints.idempotent_hint)
    return "irreversible", False
