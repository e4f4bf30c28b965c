"""Every agent that runs in a trial, with tools that ask the case before they run.

Such a double shares the original's request template, so it sends the very bytes that production does.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from goppi.agent import Agent, config_of
from goppi.core.entries import Setup
from goppi.core.errors import SetupError
from goppi.core.run import Call, Run
from goppi.core.values import Content, Json
from goppi.evals.fields import suggestion
from goppi.evals.patterns import brief, could_fit
from goppi.evals.reach import agents_in_reach
from goppi.evals.replay import Player, current_call
from goppi.evals.stubs import Stubs
from goppi.evals.suite import Case
from goppi.runtime.active_run import current_run
from goppi.runtime.builtin_tools import BuiltIn
from goppi.runtime.engine import Engine
from goppi.runtime.subagents import Subagent
from goppi.runtime.threads import call_user
from goppi.runtime.trial import TrialGuard
from goppi.tools.context import Context, ToolError
from goppi.tools.tool import Tool


class Cast:
    """An agent with all those below it. Making one blocks while their toolsets connect."""

    def __init__(self, agent: Agent[Any], perform: Collection[str], *, replay: bool) -> None:
        self.agent, self.perform = agent, perform
        agents = list(dict.fromkeys(_agents_from(agent)))
        self._tools = _tools_of(agents)
        self._others: list[Agent[Any]] | None = None
        setups = [config_of(member).definition().template.setup for member in agents]
        for name in set(perform) - {name for setup in setups for name in _remote_effects(setup)}:
            if self._tools_named(name) is None and not self._is_remote_elsewhere(name):
                raise SetupError(f"--perform: {agent.name} has no tool {name!r}; {suggestion(name, self._tools)}.")
        self._has_unknown_tools = any(setup.fields.get("mcp_servers") for setup in setups)
        if not replay:
            for setup in setups:
                _refuse_remote_effects(setup, perform)
            for member in agents:
                if (
                    member is agent or config_of(member).has_own_address
                ):  # A missing key is one error, and not one a trial.
                    config_of(member).transport()

    def _tools_named(self, name: str) -> list[Tool[..., Any]] | None:
        """None if no agent has such a tool. A tool that the API or goppi runs gives an empty list."""
        return self._tools[name] if name in self._tools else _tools_of(self._other_agents()).get(name)

    def _is_remote_elsewhere(self, name: str) -> bool:
        return any(
            name in _remote_effects(config_of(other).definition().template.setup) for other in self._other_agents()
        )

    def _other_agents(self) -> list[Agent[Any]]:
        """A case may also name the tools of an agent that a tool or a hook runs."""
        if self._others is None:
            self._others = agents_in_reach([self.agent])
        return self._others

    def check(self, case: Case) -> None:
        """A misspelt name or value would make `not_calls` hold for ever."""
        for pattern in case.patterns:
            if (tools := self._tools_named(pattern.tool)) is None and not self._has_unknown_tools:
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
            offered = [tool.input_schema.get("properties", {}) for tool in self._tools_named(pattern.tool) or ()]
            for name, wanted in pattern.arguments.items() if offered else ():
                if not any(could_fit(wanted, properties.get(name, True)) for properties in offered):
                    problem = f"{pattern.tool}'s {name} is never {wanted!r:.60}"
                    raise pattern.source.error(f"{problem}; its schema is {brief(offered[0][name])}")
        for pattern, _ in case.stubs or ():
            if not any(map(_is_local, self._tools_named(pattern.tool) or ())):
                kinds = "a subagent, or one that goppi or the API runs"
                raise pattern.source.error(f"{pattern.tool} cannot be given a result: it is {kinds}")

    def is_harmless(self, call: Call) -> bool:
        """Whether approving the call lets no tool run that would otherwise not."""
        is_local = all(map(_is_local, self._tools.get(call.name, ())))
        return call.effect != "read" and call.name not in self.perform if is_local else not self.perform


def _agents_from(agent: Agent[Any]) -> Iterator[Agent[Any]]:
    yield agent
    for tool in agent.tools.values():
        if isinstance(tool, Subagent):
            yield from _agents_from(tool.agent)


def _is_local(tool: Tool[..., Any]) -> bool:
    return not isinstance(tool, Subagent)


def _is_open(schema: Json) -> bool:
    return bool(schema.get("additionalProperties") or schema.get("patternProperties") or not schema.get("properties"))


def _tools_of(agents: list[Agent[Any]]) -> dict[str, list[Tool[..., Any]]]:
    tools: dict[str, list[Tool[..., Any]]] = {}
    for agent in agents:
        for definition in config_of(agent).definition().template.setup.tools:
            if "name" in definition:
                tools.setdefault(definition["name"], [])
        for name, tool in agent.tools.items():
            tools[name].append(tool)
    return tools


def _remote_effects(setup: Setup) -> dict[str, str]:
    """What the API itself may change, past any stub, by the name that `--perform` takes."""
    names = [server["name"] for server in setup.fields.get("mcp_servers", ())]
    effects = {name: f"calls the MCP server {name}" for name in names}
    container = setup.fields.get("container")
    if container_id := container.get("id") if isinstance(container, dict) else container:
        effects["container"] = f"runs code in the container {container_id}, which outlasts the eval"
    return effects


def _refuse_remote_effects(setup: Setup, perform: Collection[str]) -> None:
    for name, effect in _remote_effects(setup).items():
        if name not in perform:
            raise SetupError(f"The API itself {effect}, past any stub; allow it: --perform {name}")


class Doubles(TrialGuard):
    """Makes the doubles of one trial, and answers their calls."""

    def __init__(self, run_id: str, stubs: Stubs, player: Player | None) -> None:
        super().__init__(run_id, player)
        self.stubs = stubs
        # By id, each run that is not a subagent's, with the id of the call that started it if one did.
        self.started: dict[str, str | None] = {}
        self.engines: dict[str, Engine] = {}  # By the agent's name.
        self._calls: dict[str, Call] = {}
        self._recorded: set[str] = set()

    def stubbed(self, engine: Engine) -> Engine:
        try:
            if not self.player:
                _refuse_remote_effects(engine.definition.template.setup, self.stubs.perform)
        except SetupError as error:  # The tool or hook that runs the agent would swallow it.
            self.stubs.failures.append(f"{engine.name} was not run: {error}")
            raise
        self.engines[engine.name] = engine
        tools: dict[str, Tool[..., Any]] = {
            name: tool if isinstance(tool, Subagent | BuiltIn) else _Switched(tool, self)
            for name, tool in engine.definition.tools.items()
        }
        hooks = copy.copy(engine.hooks)
        hooks.before_run = [self._note_run, *hooks.before_run]
        hooks.before_tool = [*hooks.before_tool, self._note_call]
        hooks.after_tool = [self._unless_recorded(hook) for hook in hooks.after_tool]
        return replace(engine, definition=replace(engine.definition, tools=tools), hooks=hooks)

    async def answer(self, tool: Tool[..., Any], arguments: dict[str, Any], context: Context) -> Any:
        call = self._calls[context.idempotency_key]
        result = self.stubs.result(context.run_id, call)
        if result is None:
            arguments = tool.with_context(arguments, lambda: context)
            with _during(call):
                return await (tool.fn(**arguments) if tool.is_async else call_user(tool.fn, **arguments))
        if result.recorded:
            self._recorded.add(context.idempotency_key)
        if result.is_error:
            raise ToolError(result.value)
        return result.value

    async def _note_run(self, context: Context, run: Run[Any]) -> None:
        scope = current_run.get()
        if scope and scope.node.parent and scope.node.parent.is_group:
            self.started.setdefault(run.id, current_call.get())

    async def _note_call(self, context: Context, call: Call) -> None:
        """A tool is given only its converted arguments. So, as the last hook, this keeps each call under its key."""
        self._calls[context.idempotency_key] = call

    def _unless_recorded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        async def after_tool(context: Context, call: Call, content: Content) -> Any:
            if context.idempotency_key in self._recorded:
                return None
            with _during(call):
                return await call_user(hook, context, call, content)

        return after_tool


@contextmanager
def _during(call: Call) -> Iterator[None]:
    outer = current_call.set(call.id)
    try:
        yield
    finally:
        current_call.reset(outer)


class _Switched(Tool[..., Any]):
    def __init__(self, real: Tool[..., Any], doubles: Doubles) -> None:
        vars(self).update(vars(real))
        self.is_async, self._real, self._doubles = True, real, doubles
        self.stubbed = real.name not in doubles.stubs.perform

    def for_input(self, input: Json) -> Tool[..., Any]:
        chosen = self._real.for_input(input)
        return self if chosen is self._real else _Switched(chosen, self._doubles)

    def validate(self, input: Json) -> dict[str, Any]:
        return self._real.validate(input)

    def with_context(self, arguments: dict[str, Any], context: Callable[[], Context]) -> dict[str, Any]:
        return {"arguments": arguments, "context": context()}

    def fn(self, /, **given: Any) -> Any:
        return self._doubles.answer(self._real, **given)
