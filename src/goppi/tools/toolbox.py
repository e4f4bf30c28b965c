"""An agent's tools together, and which of them the request's limits allow to be strict."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from goppi.core.errors import SetupError
from goppi.core.values import Json
from goppi.tools.signatures import needs_instance
from goppi.tools.strict import NotStrict, StrictSchema, strict_schema
from goppi.tools.tool import Tool, as_tool

log = logging.getLogger("goppi")
_RISK = {"irreversible": 0, "write": 1, "read": 2}


class Toolbox:
    """Sorted by name, so that the cached prefix does not depend on the order of a list."""

    def __init__(self, sources: Iterable[Any]) -> None:
        found = list(_flatten(sources))
        self.server_tools: list[Json] = [item for item in found if isinstance(item, dict)]
        local = sorted((item for item in found if isinstance(item, Tool)), key=lambda tool: tool.name)
        self.tools: dict[str, Tool[..., Any]] = {tool.name: tool for tool in local}
        seen: set[str] = set()
        for name in [tool.name for tool in local] + [item["name"] for item in self.server_tools if "name" in item]:
            if name in seen:
                raise SetupError(f"Two tools are named {name}; give one another name=")
            seen.add(name)

    def definitions(self, *, tools: int, optional: float, unions: float) -> list[Json]:
        """Strict places go to tools that ask for one, then by how much harm a bad call can do, then by name."""
        strict: dict[str, StrictSchema] = {}
        relaxed = []
        candidates = [tool for tool in self.tools.values() if tool.strict is not False and not tool.is_built_in]
        for tool in sorted(candidates, key=lambda tool: (not tool.strict, _RISK[tool.effect])):
            try:
                form = strict_schema(tool.input_schema)
            except NotStrict as why:
                if tool.strict:
                    raise SetupError(f"Tool {tool.name} cannot be strict: {why}") from None
                continue
            if len(strict) < tools and form.optional <= optional and form.unions <= unions:
                strict[tool.name] = form
                optional, unions = optional - form.optional, unions - form.unions
            else:
                relaxed.append(tool.name)
        if relaxed:
            names = ", ".join(relaxed[:20]) + (f" and {len(relaxed) - 20} more" if len(relaxed) > 20 else "")
            log.warning("Past the model's limits for strict tools, so validated only locally: %s", names)
        return self.server_tools + [
            tool.definition() | ({"input_schema": strict[name].schema, "strict": True} if name in strict else {})
            for name, tool in self.tools.items()
        ]


def _flatten(sources: Iterable[Any]) -> Iterator[Tool[..., Any] | Json]:
    if isinstance(sources, str | dict) or not isinstance(sources, Iterable):
        raise SetupError(f"tools= takes a list of tools, not {sources!r:.100}")
    for source in sources:
        if isinstance(source, dict):
            if source.get("type", "custom") == "custom":
                raise SetupError(
                    f"Tool {source.get('name')} has no function; use Tool.from_definitions(definitions, executor)"
                )
            yield source
        elif isinstance(source, Iterable):  # A toolset.
            yield from _flatten(source)
        else:
            tool = as_tool(source)
            if needs_instance(tool.function):
                raise SetupError(f"Tool {tool.name} is a method; take it from an instance, not from the class")
            yield tool
