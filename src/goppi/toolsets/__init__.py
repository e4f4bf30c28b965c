"""Ready-made groups of tools. Put one in `tools=[...]` as you would a single tool."""

lazy from goppi.toolsets.files import Files
lazy from goppi.toolsets.mcp import MCP
lazy from goppi.toolsets.memory import Memory
lazy from goppi.toolsets.shell import Shell

__all__ = ["MCP", "Files", "Memory", "Shell"]
