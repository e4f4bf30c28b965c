"""Ready-made groups of tools. Put one in `tools=[...]` as you would a single tool."""
