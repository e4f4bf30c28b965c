"""The tools of an MCP server, as a toolset."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self, get_args
from urllib.parse import urlsplit

from goppi.core.errors import SetupError
from goppi.core.values import Effect
from goppi.tools.tool import Tool
from goppi.toolsets.mcp_definitions import LEGAL_PREFIX, ServerTool, tool_name
from goppi.toolsets.mcp_link import Link, Server

if TYPE_CHECKING:
    import mcp_types


class MCP:
    """A server that is started with `command`, or reached at `url` by streamable HTTP. It connects on first use.

    Args:
        env: The server's variables. Of ours it inherits only a few, such as `PATH` and `HOME`.
        only: The server's names of the tools to offer. By default, all.
        effects: One effect for all tools, or effects by the server's names. The rest are `write`.
        trust_hints: Take the effects that `effects` leaves open from the server's own annotations.
        prefix: Put before each name, to keep two servers' tools apart.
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
        _check_address(command, url, env, cwd, headers)
        if isinstance(only, str):
            raise SetupError(f"MCP: only= takes a list of names, as in only=[{only!r}]")
        if not LEGAL_PREFIX.fullmatch(prefix):
            raise SetupError(f"MCP: prefix={prefix!r} must be up to 32 ASCII letters, digits, _ and -")
        if not (timeout and timeout > 0 and connect_timeout and connect_timeout > 0):
            raise SetupError("MCP: timeout= and connect_timeout= are seconds, above zero")
        self._effects = dict(effects) if isinstance(effects, Mapping) else {}
        self._effect_of_all = None if isinstance(effects, Mapping) else effects
        for effect in [*self._effects.values(), self._effect_of_all or "write"]:
            if effect not in get_args(Effect):
                raise SetupError(f"MCP: the effect {effect!r} is not read, write or irreversible")
        self._only = None if only is None else set(only)
        self._trust_hints, self._prefix = trust_hints, prefix
        words = tuple(os.fspath(word) for word in command or ())
        folder = os.path.abspath(os.path.expanduser(cwd or "."))  # A restart happens where the first start did.
        self._link = Link(Server(words, url, dict(env or {}), folder, dict(headers or {}), timeout, connect_timeout))
        self._tools: list[Tool[..., Any]] | None = None
        self._listing = threading.Lock()

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        """Blocks until the tools are listed. The first list is kept, because a changed one would spoil the cache."""
        with self._listing:
            if self._tools is None:
                try:
                    self._tools = self._choose({listed.name: listed for listed in self._link.list_tools()})
                except BaseException:
                    self.close()
                    raise
            return iter(self._tools)

    def close(self) -> None:
        """Disconnect, and end the server if it was started here. The next call connects again."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"MCP({self._link.server.label})"

    def _choose(self, offered: "dict[str, mcp_types.Tool]") -> list[Tool[..., Any]]:
        # A misspelt name in `effects` would otherwise leave a dangerous tool without its approval.
        if strangers := {*self._effects, *(self._only or ())} - offered.keys():
            missing, names = ", ".join(sorted(strangers)), sorted(offered)[:50]
            raise SetupError(f"The MCP server {self._link.server.label} has no tool {missing}; it has {names}")
        return [self._tool(listed) for name, listed in offered.items() if self._only is None or name in self._only]

    def _tool(self, listed: "mcp_types.Tool") -> Tool[..., Any]:
        from goppi.toolsets.mcp_results import read_result

        link = self._link

        async def call(**arguments: Any) -> Any:
            return read_result(await link.call(listed.name, arguments))

        effect = self._effects.get(listed.name, self._effect_of_all)
        idempotent = False
        if self._trust_hints and not effect:
            effect, idempotent = _hinted(listed.annotations)
        return ServerTool(
            call,
            listed.input_schema,
            name=tool_name(self._prefix, listed.name),
            description=listed.description or listed.title,
            effect=effect,
            idempotent=idempotent,
            timeout=None,  # The link keeps the time: only it knows whether a call was sent.
        )


def _hinted(hints: "mcp_types.ToolAnnotations | None") -> tuple[Effect, bool]:
    """The effect, and whether it is idempotent. In the protocol, a tool is destructive unless it says otherwise."""
    if hints and hints.read_only_hint:
        return "read", False
    if hints and hints.destructive_hint is False:
        return "write", bool(hints.idempotent_hint)
    return "irreversible", False


def _check_address(
    command: Sequence[object] | None,
    url: str | None,
    env: Mapping[str, str] | None,
    cwd: object,
    headers: Mapping[str, str] | None,
) -> None:
    if bool(command) == bool(url):
        raise SetupError("MCP takes either command=[...] or url=...")
    if isinstance(command, str | os.PathLike):
        raise SetupError('MCP: command= is a list of words, as in command=["uvx", "mcp-server-git"]')
    if url and (urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname):
        raise SetupError("MCP: url= must begin with http:// or https://, and name a host")
    if headers if command else env or cwd:
        raise SetupError("MCP: env= and cwd= go with command=, and headers= with url=")
    for name, value in [*(env or {}).items(), *(headers or {}).items()]:
        if not isinstance(value, str):
            raise SetupError(f"MCP: the value of {name} must be text, not {type(value).__name__}")
    for name, value in (headers or {}).items():
        if not (value.isascii() and value.isprintable() and value == value.strip()):  # httpx's error would quote it.
            raise SetupError(f"MCP: the header {name} must be printable ASCII, with no space or line break round it")
