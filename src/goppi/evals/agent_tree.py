"""The agent of an eval and all the agents below it. Their tools decide what a case and `--perform` may name."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from goppi.agent import Agent, config_of
from goppi.core.entries import Setup
from goppi.core.errors import SetupError
from goppi.core.run import Call
from goppi.core.values import Json
from goppi.evals.cases import Case
from goppi.evals.expectations import CallPattern, matches
from goppi.evals.report import short_json
from goppi.evals.syntax import Bare, suggestion
from goppi.runtime.subagents import Subagent
from goppi.tools.tool import Tool

_SCALAR_TYPES: dict[str, list[type]] = {
    "boolean": [bool],
    "integer": [int, float],
    "number": [int, float],
    "null": [type(None)],
}


class AgentTree:
    """The constructor blocks while the agents' toolsets connect. It raises `SetupError` if the eval cannot run."""

    def __init__(self, agent: Agent[Any], perform: Collection[str], *, replay: bool) -> None:
        self.agent = agent
        self.perform = perform
        members = list(dict.fromkeys(_with_subagents(agent)))
        setups = [_setup_of(member) for member in members]
        self._tools = _tools_by_name(members)
        self._has_unknown_tools = any(setup.fields.get("mcp_servers") for setup in setups)
        for name in set(perform) - {name for setup in setups for name in _api_effects(setup)}:
            if self._tools_named(name) is None and not self._is_api_effect_of_inner_agent(name):
                raise SetupError(f"--perform: {agent.name} has no tool {name!r}; {suggestion(name, self._tools)}.")
        if replay:
            return
        for setup in setups:
            check_api_effects(setup, perform)
        for member in members:
            if member is agent or config_of(member).has_own_address:
                config_of(member).transport()  # A missing key then gives one error here, and not one in each trial.

    def check(self, case: Case) -> None:
        """Refuse a case that names what the agents do not have. With a misspelt name, `not_calls` would always pass."""
        for pattern in case.call_patterns:
            self._check_names(pattern)
        for pattern in case.expect.not_calls:
            self._check_values(pattern)
        for pattern, _ in case.stubs or ():
            if all(isinstance(tool, Subagent) for tool in self._tools_named(pattern.tool) or ()):
                kinds = "a subagent, or a tool that goppi or the API runs"
                raise pattern.source.error(f"{pattern.tool} cannot be given a result: it is {kinds}")

    def is_safe_to_approve(self, call: Call) -> bool:
        """Whether no real tool will run because of the approval."""
        if any(isinstance(tool, Subagent) for tool in self._tools.get(call.name, ())):
            return not self.perform
        return call.effect != "read" and call.name not in self.perform

    def _check_names(self, pattern: CallPattern) -> None:
        tools = self._tools_named(pattern.tool)
        if tools is None and not self._has_unknown_tools:
            problem = f"{self.agent.name} has no tool {pattern.tool!r:.60}"
            raise pattern.source.error(f"{problem}; {suggestion(pattern.tool, self._tools)}")
        if not tools or any(_takes_any_argument(tool.input_schema) for tool in tools):
            return
        known = [name for tool in tools for name in tool.input_schema["properties"]]
        for name in pattern.arguments:
            if name not in known:
                raise pattern.source.error(f"{pattern.tool} has no argument {name!r:.60}; {suggestion(name, known)}")

    def _check_values(self, pattern: CallPattern) -> None:
        tools = self._tools_named(pattern.tool) or ()
        for name, wanted in pattern.arguments.items():
            schemas = [tool.input_schema.get("properties", {}).get(name, True) for tool in tools]
            if schemas and not any(_could_match(wanted, schema) for schema in schemas):
                problem = f"{pattern.tool}'s {name} is never {wanted!r:.60}"
                raise pattern.source.error(f"{problem}; its schema is {short_json(schemas[0])}")

    def _tools_named(self, name: str) -> list[Tool[..., Any]] | None:
        """None if no agent has such a tool. The list is empty for a tool that the API or goppi runs."""
        return self._tools[name] if name in self._tools else _tools_by_name(self._reachable_agents).get(name)

    def _is_api_effect_of_inner_agent(self, name: str) -> bool:
        return any(name in _api_effects(_setup_of(agent)) for agent in self._reachable_agents)

    @cached_property
    def _reachable_agents(self) -> list[Agent[Any]]:
        """The tree's agents, and the inner agents that their tools and hooks may run, as far as the code shows.

        The code may name an agent directly, in a function that it calls, or as an attribute of `self`.
        """
        seen: dict[int, Any] = {}
        to_visit: list[Any] = [self.agent]
        while to_visit:
            value = to_visit.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                to_visit += _references(value)
        return [value for value in seen.values() if isinstance(value, Agent)]


def _with_subagents(agent: Agent[Any]) -> Iterator[Agent[Any]]:
    yield agent
    for tool in agent.tools.values():
        if isinstance(tool, Subagent):
            yield from _with_subagents(tool.agent)


def _references(value: Any) -> list[Any]:
    """The objects through which `value` could reach an agent."""
    if isinstance(value, Agent):
        tools = value.tools.values()
        functions = [function for tool in tools for function in (tool.function, tool.approval, tool.reconcile)]
        subagents = [getattr(tool, "agent", None) for tool in tools]
        return [*functions, *subagents, *vars(config_of(value).hooks).values(), config_of(value).options.deps]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in items if callable(item) or isinstance(item, Agent)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, getattr(value.__self__, "__dict__", None)]
    if inspect.ismodule(value):
        return [item for item in vars(value).values() if type(item) is Agent]
    if inspect.isfunction(value):
        with suppress(ValueError):  # The function names a variable that has no value yet.
            names = inspect.getclosurevars(value)
            return [*names.nonlocals.values(), *names.globals.values(), inspect.getmodule(value)]
    return []


def _setup_of(agent: Agent[Any]) -> Setup:
    return config_of(agent).definition().template.setup


def _tools_by_name(agents: list[Agent[Any]]) -> dict[str, list[Tool[..., Any]]]:
    tools: dict[str, list[Tool[..., Any]]] = {}
    for agent in agents:
        for definition in _setup_of(agent).tools:
            if "name" in definition:
                tools.setdefault(definition["name"], [])
        for name, tool in agent.tools.items():
            tools[name].append(tool)
    return tools


def _takes_any_argument(schema: Json) -> bool:
    return bool(schema.get("additionalProperties") or schema.get("patternProperties") or not schema.get("properties"))


def _could_match(wanted: Any, schema: Json | bool) -> bool:
    """False only if the schema takes nothing but choices, numbers, flags or null, and `wanted` is none of them."""
    if not isinstance(schema, dict):
        return True
    if "enum" in schema:
        return any(matches(wanted, choice) for choice in schema["enum"])
    if "anyOf" in schema:
        return any(_could_match(wanted, option) for option in schema["anyOf"])
    types = _SCALAR_TYPES.get(str(schema.get("type")))
    return not types or type(wanted.meaning() if isinstance(wanted, Bare) else wanted) in types


def _api_effects(setup: Setup) -> dict[str, str]:
    """The effects that the API itself may have, which no stub can stop. The keys are the names for `--perform`."""
    names = [server["name"] for server in setup.fields.get("mcp_servers", ())]
    effects = {name: f"calls the MCP server {name}" for name in names}
    container = setup.fields.get("container")
    container_id = container.get("id") if isinstance(container, dict) else container
    if container_id:
        effects["container"] = f"runs code in the container {container_id}, which lasts longer than the eval"
    return effects


def check_api_effects(setup: Setup, perform: Collection[str]) -> None:
    for name, effect in _api_effects(setup).items():
        if name not in perform:
            raise SetupError(f"The API itself {effect}. No stub can stop that; to allow it, give --perform {name}")
