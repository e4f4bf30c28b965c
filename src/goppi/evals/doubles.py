"""A copy of an agent, and of its subagents, whose tools ask the case before they run.

The copy shares the original's request template, so it sends the very bytes that production does.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from goppi.agent import Agent
from goppi.claude.transport import Transport, connect
from goppi.core.errors import SetupError
from goppi.core.run import Call
from goppi.core.values import Content, Json
from goppi.evals.fields import suggestion
from goppi.evals.patterns import brief, could_fit
from goppi.evals.stubs import Stubs
from goppi.evals.suite import Case
from goppi.runtime.children import Subagent
from goppi.runtime.threads import call_user
from goppi.runtime.writer import Writer
from goppi.tools.context import Context, ToolError
from goppi.tools.tool import Tool


class Cast:
    """An agent with all those below it. Making one blocks while their toolsets connect."""

    def __init__(self, agent: Agent[Any], perform: Collection[str], *, replay: bool) -> None:
        self.agent, self.perform = agent, perform
        self.agents = list(dict.fromkeys(_agents_from(agent)))
        self._tools: dict[str, list[Tool[..., Any]]] = {}
        remote: list[str] = []
        for member in self.agents:
            setup = member._define().template.setup
            remote += [server["name"] for server in setup.fields.get("mcp_servers", ())]
            for name in (definition["name"] for definition in setup.tools if "name" in definition):
                self._tools.setdefault(name, [])
            for name, tool in member.tools.items():
                self._tools[name].append(tool)
        for name in set(perform) - self._tools.keys() - set(remote):
            raise SetupError(f"--perform: {agent.name} has no tool {name!r}; {suggestion(name, self._tools)}.")
        for name in () if replay else set(remote) - set(perform):
            raise SetupError(f"The API itself calls the MCP server {name}, past any stub; allow it: --perform {name}")
        self._has_unknown_tools = bool(remote)
        for member in () if replay else self.agents:
            route = [member._options[name] for name in ("client", "base_url", "api_key")]
            if member is agent or any(route):  # Now, so that all trials share its connections.
                member._transport = member._transport or connect(*route)

    def check(self, case: Case) -> None:
        """A misspelt name or value would make `not_calls` hold for ever."""
        for pattern in case.patterns:
            if (tools := self._tools.get(pattern.tool)) is None and not self._has_unknown_tools:
                problem = f"{self.agent.name} has no tool {pattern.tool!r:.60}"
                raise pattern.source.error(f"{problem}; {suggestion(pattern.tool, self._tools)}")
            schemas = [tool.input_schema for tool in tools or ()]
            known = [name for schema in schemas for name in schema.get("properties", ())]
            for name in pattern.arguments if schemas and not any(map(_is_open, schemas)) else ():
                if name not in known:
                    raise pattern.source.error(
                        f"{pattern.tool} has no argument {name!r:.60}; {suggestion(name, known)}"
                    )
        for pattern in case.expect.not_calls:
            offered = [tool.input_schema.get("properties", {}) for tool in self._tools.get(pattern.tool, ())]
            for name, wanted in pattern.arguments.items() if offered else ():
                if not any(could_fit(wanted, properties.get(name, True)) for properties in offered):
                    problem = f"{pattern.tool}'s {name} is never {wanted!r:.60}"
                    raise pattern.source.error(f"{problem}; its schema is {brief(offered[0][name])}")
        for pattern, _ in case.stubs or ():
            if not any(map(_is_local, self._tools.get(pattern.tool, ()))):
                kinds = "a subagent, or one that goppi or the API runs"
                raise pattern.source.error(f"{pattern.tool} cannot be given a result: it is {kinds}")

    def is_harmless(self, call: Call) -> bool:
        """Whether approving the call lets no tool run that would otherwise not."""
        is_local = all(map(_is_local, self._tools.get(call.name, ())))
        return call.effect != "read" and call.name not in self.perform if is_local else not self.perform

    def double(self, stubs: Stubs, writer: Writer, transport: Transport | None) -> Agent[Any]:
        switch, doubles = _Switch(stubs), {agent: copy.copy(agent) for agent in self.agents}
        for agent, double in doubles.items():
            tools = dict(agent._define().tools)
            for name, tool in agent.tools.items():
                if isinstance(tool, Subagent):
                    tools[name] = below = copy.copy(tool)
                    below.agent = doubles[tool.agent]
                    below.advance = below.agent.as_tool(name).advance
                else:
                    tools[name] = _Switched(tool, switch)
            double._definition = replace(agent._define(), tools=tools)
            double._hooks = hooks = copy.copy(agent._hooks)
            hooks.before_tool = [*hooks.before_tool, switch.expect]
            hooks.after_tool = [switch.unless_recorded(hook) for hook in hooks.after_tool]
            double._writer, double._transport = writer, transport or agent._transport
        return doubles[self.agent]


def _agents_from(agent: Agent[Any]) -> Iterator[Agent[Any]]:
    yield agent
    for tool in agent.tools.values():
        if isinstance(tool, Subagent):
            yield from _agents_from(tool.agent)


def _is_local(tool: Tool[..., Any]) -> bool:
    return not isinstance(tool, Subagent)


def _is_open(schema: Json) -> bool:
    return bool(schema.get("additionalProperties") or schema.get("patternProperties") or not schema.get("properties"))


class _Switch:
    """A tool is given only its converted arguments. So, as the last hook, this notes each call under its key."""

    def __init__(self, stubs: Stubs) -> None:
        self.stubs = stubs
        self._calls: dict[str, Call] = {}
        self._recorded: set[str] = set()

    async def expect(self, context: Context, call: Call) -> None:
        self._calls[context.idempotency_key] = call

    async def answer(self, tool: Tool[..., Any], arguments: dict[str, Any], context: Context) -> Any:
        result = self.stubs.result(context.run_id, self._calls[context.idempotency_key])
        if result is None:
            arguments = tool.with_context(arguments, lambda: context)
            return await (tool.fn(**arguments) if tool.is_async else call_user(tool.fn, **arguments))
        if result.recorded:
            self._recorded.add(context.idempotency_key)
        if result.is_error:
            raise ToolError(result.value)
        return result.value

    def unless_recorded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        async def after_tool(context: Context, call: Call, content: Content) -> Any:
            return None if context.idempotency_key in self._recorded else await call_user(hook, context, call, content)

        return after_tool


class _Switched(Tool[..., Any]):
    def __init__(self, real: Tool[..., Any], switch: _Switch) -> None:
        vars(self).update(vars(real))
        self.is_async, self._real, self._switch = True, real, switch
        self.stubbed = real.name not in switch.stubs.perform

    def for_input(self, input: Json) -> Tool[..., Any]:
        chosen = self._real.for_input(input)
        return self if chosen is self._real else _Switched(chosen, self._switch)

    def validate(self, input: Json) -> dict[str, Any]:
        return self._real.validate(input)

    def with_context(self, arguments: dict[str, Any], context: Callable[[], Context]) -> dict[str, Any]:
        return {"arguments": arguments, "context": context()}

    def fn(self, /, **given: Any) -> Any:
        return self._switch.answer(self._real, **given)
