"""From an agent's options to what its requests have in common, and the tools that answer them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from goppi.claude.models import StrictLimits, is_claude, lookup
from goppi.claude.request import Template
from goppi.claude.setup import build_setup
from goppi.core import notes
from goppi.core.errors import SetupError
from goppi.core.values import Json, encode, text_block
from goppi.runtime import builtins
from goppi.runtime.children import Subagent
from goppi.tools.output import OutputType
from goppi.tools.tool import Tool
from goppi.tools.toolbox import Toolbox

LOADED_TOOLS = 20


@dataclass(frozen=True)
class Definition:
    template: Template
    tools: dict[str, Tool[..., Any]]  # With the built-in ones.
    output: OutputType | None
    only_reads: bool
    may_wait: bool  # For a person.


def define(
    *,
    model: str,
    system: str | Sequence[Json] | None,
    tools: list[Any],
    pin: Sequence[str],
    output: OutputType | None,
    on_cloud: bool,
    **options: Any,
) -> Definition:
    """Blocks while a toolset connects. `options` go to `build_setup`."""
    toolbox = Toolbox(tools)
    # A compatible server for other models knows nothing of deferred tools.
    toolbox.defer(LOADED_TOOLS if is_claude(model) else len(toolbox.tools), pin)
    blocks = [text_block(system)] if isinstance(system, str) else list(system or ())
    blocks = [block for block in blocks if block["text"].strip()]
    if toolbox.tools:
        blocks.append(text_block(notes.LITERAL_ARGUMENTS))
        _add_own(toolbox, builtins.reader())
    if toolbox.deferred and not any(tool["type"].startswith("tool_search") for tool in toolbox.server_tools):
        _add_own(toolbox, builtins.searcher())

    room, form = StrictLimits() if on_cloud else lookup(model).strict, output.strict if output else None
    if form and (form.optional > room.optional or form.unions > room.unions):
        form = None
    if output and not form:
        blocks.append(text_block(notes.OUTPUT_SCHEMA.format(schema=encode(output.schema).decode())))
    definitions = toolbox.definitions(
        tools=room.tools,
        optional=room.optional - (form.optional if form else 0),
        unions=room.unions - (form.unions if form else 0),
    )
    setup = build_setup(
        model=model,
        system=blocks,
        tools=definitions,
        schemas={name: tool.schema_digest for name, tool in toolbox.tools.items()},
        output_format={"type": "json_schema", "schema": form.schema} if form else None,
        typed=output is not None,
        **options,
    )
    local = toolbox.tools.values()
    return Definition(
        Template(setup),
        toolbox.tools,
        output,
        # Nothing says what the tools of an MCP server do when the API calls them itself.
        only_reads=all(tool.effect == "read" for tool in local) and "mcp_servers" not in setup.fields,
        may_wait=any(tool.approval or (isinstance(tool, Subagent) and tool.effect != "read") for tool in local),
    )


def _add_own(toolbox: Toolbox, tool: Tool[..., Any]) -> None:
    if tool.name in toolbox.tools:
        raise SetupError(f"{tool.name} is one of goppi's own tools; give yours another name")
    toolbox.add(tool)
