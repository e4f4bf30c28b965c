"""Building an agent's setup from its options: the system prompt, the tool definitions and the output format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from goppi.claude.models import StrictLimits, is_claude, lookup
from goppi.claude.request import Template
from goppi.claude.setup import build_setup
from goppi.core import model_texts
from goppi.core.errors import SetupError
from goppi.core.values import Json, encode, text_block
from goppi.runtime import builtin_tools
from goppi.runtime.subagents import Subagent
from goppi.tools.output import OutputType
from goppi.tools.tool import Tool
from goppi.tools.toolbox import Toolbox

LOADED_TOOLS = 20  # With more tools than this, the model has to search for them.


@dataclass(frozen=True, kw_only=True)
class Definition:
    template: Template
    tools: dict[str, Tool[..., Any]]  # The built-in tools are included.
    output: OutputType | None
    only_reads: bool
    may_wait: bool  # Whether a call may have to wait for a person.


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
    """This blocks while a toolset connects. `options` go to `build_setup`."""
    toolbox = Toolbox(tools)
    # A compatible server for other models knows nothing of deferred tools.
    toolbox.defer(LOADED_TOOLS if is_claude(model) else len(toolbox.tools), pin)
    blocks = [text_block(system)] if isinstance(system, str) else list(system or ())
    blocks = [block for block in blocks if block["text"].strip()]
    if toolbox.tools:
        blocks.append(text_block(model_texts.LITERAL_ARGUMENTS))
        _add_own(toolbox, builtin_tools.reader())
    if toolbox.deferred and not any(tool["type"].startswith("tool_search") for tool in toolbox.server_tools):
        _add_own(toolbox, builtin_tools.searcher())

    # The output format and the strict tools share the API's limits on strict schemas. The output comes first.
    allowed = StrictLimits() if on_cloud else lookup(model).strict
    strict_output = output.strict if output else None
    if strict_output and (strict_output.optional > allowed.optional or strict_output.unions > allowed.unions):
        strict_output = None
    if output and not strict_output:
        blocks.append(text_block(model_texts.OUTPUT_SCHEMA.format(schema=encode(output.schema).decode())))
    definitions = toolbox.definitions(
        tools=allowed.tools,
        optional=allowed.optional - (strict_output.optional if strict_output else 0),
        unions=allowed.unions - (strict_output.unions if strict_output else 0),
    )
    setup = build_setup(
        model=model,
        system=blocks,
        tools=definitions,
        schemas={name: tool.schema_digest for name, tool in toolbox.tools.items()},
        output_format={"type": "json_schema", "schema": strict_output.schema} if strict_output else None,
        typed=output is not None,
        **options,
    )
    local = toolbox.tools.values()
    return Definition(
        template=Template(setup),
        tools=toolbox.tools,
        output=output,
        # When the API itself calls the tools of an MCP server, we cannot know whether they only read.
        only_reads=all(tool.effect == "read" for tool in local) and "mcp_servers" not in setup.fields,
        may_wait=any(tool.approval or (isinstance(tool, Subagent) and tool.effect != "read") for tool in local),
    )


def _add_own(toolbox: Toolbox, tool: Tool[..., Any]) -> None:
    if tool.name in toolbox.tools:
        raise SetupError(f"{tool.name} is one of goppi's own tools; give yours another name")
    toolbox.add(tool)
