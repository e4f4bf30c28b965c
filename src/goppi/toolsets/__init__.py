"""Ready-made groups of tools. Put one in `tools=[...]` as you would a single tool."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["MCP", "Files", "Memory", "Shell"]

if TYPE_CHECKING:
    from goppi.toolsets.files import Files
    from goppi.toolsets.mcp import MCP
    from goppi.toolsets.memory import Memory
    from goppi.toolsets.shell import Shell
else:

    def __getattr__(name: str) -> Any:
        """Import each toolset on first use, so that a program pays only for those that it needs."""
        if name not in __all__:
            raise AttributeError(f"module 'goppi.toolsets' has no attribute {name!r}")
        return getattr(import_module(f"goppi.toolsets.{name.lower()}"), name)
