"""All the tools of an agent: which are loaded or deferred, and which are strict."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from goppi.core.errors import SetupError
from goppi.core.values import Json
from goppi.tools.signature import needs_instance
from goppi.tools.strict import NotStrict, StrictSchema, strict_schema
from goppi.tools.tool import Tool, as_tool

log = logging.getLogger("goppi")
MAX_DEFERRED = 10_000
_HUGE_CATALOGUE_FACTOR = 5
_RISK = {"irreversible": 0, "write": 1, "read": 2}
# The API defines these tools, but leaves it to the client to run them.
_RUN_BY_THE_CLIENT = re.compile(r"(bash|text_editor|memory|computer|browser|wait)(?P<family>_toolset)?_\d{8}")


class Toolbox:
    """Keeps the tools sorted by name, so that the cached prefix does not depend on the order they were given in."""

    def __init__(self, sources: Iterable[Any]) -> None:
        sources = gather(sources)
        found = list(_flatten(sources))
        self.server_tools: list[Json] = sorted((item for item in found if isinstance(item, dict)), key=_server_order)
        self.tools: dict[str, Tool[..., Any]] = {}
        self.deferred: set[str] = set()
        self._listed = {source.name for source in sources if isinstance(source, Tool)}
        self.add(*(item for item in found if isinstance(item, Tool)))

    def add(self, *tools: Tool[..., Any]) -> None:
        local = sorted([*self.tools.values(), *tools], key=lambda tool: tool.name)
        self.tools = {tool.name: tool for tool in local}
        seen: set[str] = set()
        for name in [tool.name for tool in local] + [item["name"] for item in self.server_tools if "name" in item]:
            if name in seen:
                raise SetupError(f"Two tools are named {name}; give one another name=")
            seen.add(name)

    def defer(self, most_loaded: int, pin: Collection[str]) -> None:
        """Choose the tools that the model must search for.

        Pinned tools are always loaded. The remaining room goes first to tools that are not part of a toolset.
        """
        if isinstance(pin, str) or not isinstance(pin, Collection):
            raise SetupError(f"pin={pin!r:.200}: give a list of tools' names")
        known = self.tools.keys() | {tool.get("name") for tool in self.server_tools}
        if unknown := [name for name in pin if not isinstance(name, str) or name not in known]:
            raise SetupError(f"pin=: {unknown[0]!r:.200} is not the name of one of this agent's tools")
        pinned = self.tools.keys() & pin
        self.deferred = set()
        undecided = []
        for name, tool in self.tools.items():
            wants_deferral = tool.extra.get("defer_loading")
            if name in pinned or wants_deferral is False or (tool.is_built_in and not wants_deferral):
                pinned.add(name)
            elif wants_deferral:
                self.deferred.add(name)
            else:
                undecided.append(name)
        undecided.sort(key=lambda name: name not in self._listed)
        room = max(0, most_loaded - len(pinned))
        if len(undecided) > _HUGE_CATALOGUE_FACTOR * most_loaded:
            # The alphabetically first few of so many tools would rarely be needed, so they are not worth loading.
            listed = sum(name in self._listed for name in undecided)
            room = listed if listed <= room else 0
        self.deferred.update(undecided[room:])
        if len(self.deferred) > MAX_DEFERRED:
            raise SetupError(f"{len(self.deferred):,} tools would be deferred, and the API takes {MAX_DEFERRED:,}")

    def definitions(self, *, tools: int, optional: float, unions: float) -> list[Json]:
        """The tool definitions for a request. The arguments are the model's limits for strict tools.

        If not all can be strict, tools with `strict=True` come first, then riskier ones, then loaded ones.
        """
        strict: dict[str, StrictSchema] = {}
        over_limit = []
        candidates = [tool for tool in self.tools.values() if tool.strict is not False and not tool.is_built_in]
        candidates.sort(key=lambda tool: (not tool.strict, _RISK[tool.effect], tool.name in self.deferred))
        for tool in candidates:
            try:
                if set(tool.extra.get("allowed_callers", ())) - {"direct"}:
                    raise NotStrict("code execution may call it")
                form = strict_schema(tool.wire_schema)
            except NotStrict as why:
                if tool.strict:
                    raise SetupError(f"Tool {tool.name} cannot be strict: {why}") from None
                continue
            if len(strict) < tools and form.optional <= optional and form.unions <= unions:
                strict[tool.name] = form
                optional -= form.optional
                unions -= form.unions
            else:
                over_limit.append(tool.name)
        if over_limit:
            names = ", ".join(over_limit[:20]) + (f" and {len(over_limit) - 20} more" if len(over_limit) > 20 else "")
            log.warning("Past the model's limits for strict tools, so validated only locally: %s", names)
        definitions = list(self.server_tools)
        for name, tool in sorted(self.tools.items(), key=lambda item: item[0] in self.deferred):
            definition = {key: value for key, value in tool.definition().items() if key != "defer_loading"}
            if name in strict:
                definition |= {"input_schema": strict[name].schema, "strict": True}
            if name in self.deferred:
                definition["defer_loading"] = True
            definitions.append(definition)
        return definitions


def gather(sources: Iterable[Any]) -> list[Any]:
    """Check what was given as `tools=`, and turn functions into tools. A toolset that must connect is left as it is."""
    if isinstance(sources, str | dict) or not isinstance(sources, Iterable):
        raise SetupError(f"tools= takes a list of tools, not {sources!r:.100}")
    return [sources] if _connects(sources) else [_gather_one(source) for source in sources]


def connecting(gathered: list[Any]) -> list[Any]:
    """The toolsets, at any depth, that must connect to a server before they can list their tools."""
    nested = [toolset for source in gathered if isinstance(source, list) for toolset in connecting(source)]
    return [*filter(_connects, gathered), *nested]


def _server_order(tool: Json) -> tuple[str, str]:
    return tool.get("name", ""), tool.get("mcp_server_name", "")


def _connects(source: object) -> bool:
    return getattr(source, "connects", False) is True


def _gather_one(source: Any) -> Any:
    if isinstance(source, dict):
        _check_server_tool(source)
        return source
    if isinstance(source, Iterable):  # It is a toolset or a list.
        return source if _connects(source) else gather(source)
    tool = as_tool(source)
    if needs_instance(tool.function):
        raise SetupError(f"Tool {tool.name} is a method; take it from an instance, not from the class")
    return tool


def _check_server_tool(definition: Json) -> None:
    """A bare dict has no function, so it must be a tool that the API runs."""
    kind = str(definition.get("type") or "custom")
    name = definition.get("name", kind)
    client_side = _RUN_BY_THE_CLIENT.fullmatch(kind)
    if client_side and client_side["family"]:
        raise SetupError(f"The API does not run {kind}, and goppi cannot either; give its tools as functions")
    if client_side:
        ready_made = ", or use goppi.toolsets.Memory(folder)" if kind.startswith("memory") else ""
        raise SetupError(
            f"The API does not run the tool {name} ({kind}), so give it a function: "
            f"Tool.from_definitions([definition], executor), which calls executor(name, input){ready_made}"
        )
    if kind in ("custom", "function") or "input_schema" in definition:
        raise SetupError(f"Tool {name} has no function; use Tool.from_definitions(definitions, executor)")


def _flatten(gathered: Iterable[Any]) -> Iterator[Tool[..., Any] | Json]:
    for source in gathered:
        if isinstance(source, Tool | dict):
            yield source
        else:
            yield from _flatten(source)
