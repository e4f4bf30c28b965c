"""An agent's tools together: which of them are loaded, and which the request's limits allow to be strict."""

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
MOST_DEFERRED = 10_000
_SAMPLE_PAYS = 5
_RISK = {"irreversible": 0, "write": 1, "read": 2}
# The API defines these tools, but leaves it to the client to run them.
_RUN_BY_THE_CLIENT = re.compile(r"(bash|text_editor|memory|computer|browser|wait)(?P<family>_toolset)?_\d{8}")


class Toolbox:
    """Sorted by name, so that the cached prefix does not depend on the order of a list."""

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
        """Loaded first are the pinned tools, then those that were listed one by one and not in a toolset."""
        if isinstance(pin, str) or not isinstance(pin, Collection):
            raise SetupError(f"pin={pin!r:.200}: give a list of tools' names")
        known = self.tools.keys() | {tool.get("name") for tool in self.server_tools}
        if strangers := [name for name in pin if not isinstance(name, str) or name not in known]:
            raise SetupError(f"pin=: {strangers[0]!r:.200} is not the name of one of this agent's tools")
        pinned = self.tools.keys() & pin
        chosen = {name: tool.extra.get("defer_loading") for name, tool in self.tools.items()}
        pinned |= {name for name, tool in self.tools.items() if chosen[name] is False}
        pinned |= {name for name, tool in self.tools.items() if tool.is_built_in and not chosen[name]}
        free = [name for name in self.tools if name not in pinned and not chosen[name]]
        free.sort(key=lambda name: name not in self._listed)
        self.deferred = {name for name in chosen if chosen[name] and name not in pinned}
        room = max(0, most_loaded - len(pinned))
        if len(free) > _SAMPLE_PAYS * most_loaded:  # A few picked by name from so many would hardly ever be needed.
            listed = sum(name in self._listed for name in free)
            room = listed if listed <= room else 0
        self.deferred.update(free[room:])
        if len(self.deferred) > MOST_DEFERRED:
            raise SetupError(f"{len(self.deferred):,} tools would be deferred, and the API takes {MOST_DEFERRED:,}")

    def definitions(self, *, tools: int, optional: float, unions: float) -> list[Json]:
        """Strict places go to tools that ask for one, then by the harm a bad call can do, then to loaded ones."""
        strict: dict[str, StrictSchema] = {}
        relaxed = []
        candidates = [tool for tool in self.tools.values() if tool.strict is not False and not tool.is_built_in]
        for tool in sorted(
            candidates, key=lambda tool: (not tool.strict, _RISK[tool.effect], tool.name in self.deferred)
        ):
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
                optional, unions = optional - form.optional, unions - form.unions
            else:
                relaxed.append(tool.name)
        if relaxed:
            names = ", ".join(relaxed[:20]) + (f" and {len(relaxed) - 20} more" if len(relaxed) > 20 else "")
            log.warning("Past the model's limits for strict tools, so validated only locally: %s", names)
        definitions = list(self.server_tools)
        for name, tool in sorted(self.tools.items(), key=lambda item: item[0] in self.deferred):
            definition = {key: value for key, value in tool.definition().items() if key != "defer_loading"}
            definition |= {"input_schema": strict[name].schema, "strict": True} if name in strict else {}
            definitions.append(definition | {"defer_loading": True} if name in self.deferred else definition)
        return definitions


def gather(sources: Iterable[Any]) -> list[Any]:
    """Tools, server tools and lists of them, checked. A toolset that must connect first is left as it is."""
    if isinstance(sources, str | dict) or not isinstance(sources, Iterable):
        raise SetupError(f"tools= takes a list of tools, not {sources!r:.100}")
    return [sources] if _connects(sources) else [_gathered(source) for source in sources]


def connecting(gathered: list[Any]) -> list[Any]:
    nested = [toolset for source in gathered if isinstance(source, list) for toolset in connecting(source)]
    return [*filter(_connects, gathered), *nested]


def _server_order(tool: Json) -> tuple[str, str]:
    return tool.get("name", ""), tool.get("mcp_server_name", "")


def _connects(source: object) -> bool:
    return getattr(source, "connects", False) is True


def _gathered(source: Any) -> Any:
    if isinstance(source, dict):
        _check_server_tool(source)
        return source
    if isinstance(source, Iterable):  # A toolset.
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
