"""What adapters, the worker and the server share.

An adapter is one file in `adapters/` that defines:

    VENV = "name"                  # its virtual environment, one of `venvs.REQUIREMENTS`

    @asynccontextmanager
    async def open_agent(cfg: Config) -> AsyncIterator[Run]: ...

`Run` takes a prompt, drives one fresh conversation to its end and returns the last reply's
text. It is called concurrently. When streaming, it passes each text delta to `cfg.on_text`.

These options mean the same to every adapter whose library has the feature: `cache` (prompt caching), `1h`
(its longer lifetime), `search` (deferred tools), `offload` (large results), `defaults` (the library's own
retries, and goppi's own limits) and `patient` (many retries).
"""

import resource
import sys
from collections.abc import Awaitable, Callable
from typing import NamedTuple

MODEL = "claude-sonnet-5-5"
MAX_TOKENS = 4096
API_KEY = "dummy"
SYSTEM = "You are a careful support agent. Use the tools to look things up. " * 7 + "Be brief."
TEXT = "I will look that record up and then compare it with what we have. " * 3
TEXT += "Here is what I know so far, in as few words as I can manage."
TOOL_COUNT = 10
_FILLER = 'order 1042, status "open", total 18.50, note: deliver to the side door\n' * 30

Run = Callable[[str], Awaitable[str]]
Tool = Callable[..., Awaitable[str]]


class Config(NamedTuple):
    base_url: str
    tools: list[Tool]  # Read-only async functions with type hints and a docstring.
    stream: bool
    on_text: Callable[[str], None]
    options: frozenset[str]  # The `+option` suffixes of the adapter's name.
    workdir: str  # An empty folder for databases.
    model: str = MODEL
    system: str = SYSTEM

    @property
    def ttl(self) -> str:
        return "1h" if "1h" in self.options else "5m"


class Unsupported(Exception):
    """Raised by an adapter whose library cannot do the workload."""


class Plan(NamedTuple):
    """The script of one run: `turns` requests, all but the last answered with `calls` calls."""

    run: int
    turns: int
    calls: int = 1
    latency_ms: int = 0
    stream_ms: int = 0

    def prompt(self) -> str:
        return f"RUN:{':'.join(map(str, self))}: Please look into my account."


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def tool_result(key: str) -> str:
    return f"{key} {_FILLER}"[:2047] + "."


def tool_schema(tool: Tool) -> dict[str, object]:
    """The declaration of a benchmark tool, for adapters that do not derive their own."""
    properties = {
        "key": {"type": "string", "description": "The key of the record."},
        "query": {"type": "string", "description": "What to look for in it."},
        "limit": {"type": "integer", "description": "The most rows to return.", "default": 10},
    }
    return {
        "name": tool.__name__,
        "description": (tool.__doc__ or "").partition("\n")[0],
        "input_schema": {"type": "object", "properties": properties, "required": ["key", "query"]},
    }
