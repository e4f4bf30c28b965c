"""How to start or reach an MCP server. This module does not import the `mcp` package."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from goppi.core.errors import SetupError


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
        """A name for messages. It omits arguments, paths and queries, which often contain tokens."""
        return urlsplit(self.url).netloc.rpartition("@")[2] if self.url else os.path.basename(self.command[0])


def check_address(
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
    if (command and headers) or (url and (env or cwd)):
        raise SetupError("MCP: env= and cwd= go with command=, and headers= with url=")
    for name, value in [*(env or {}).items(), *(headers or {}).items()]:
        if not isinstance(value, str):
            raise SetupError(f"MCP: the value of {name} must be text, not {type(value).__name__}")
    for name, value in (headers or {}).items():
        # Check this here, because httpx's error would quote the value, which may be a token.
        if not (value.isascii() and value.isprintable() and value == value.strip()):
            raise SetupError(f"MCP: the header {name} must be printable ASCII, with no space or line break around it")
