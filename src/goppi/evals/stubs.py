"""Stubs: what the calls of a trial get when their tools do not run, and how every agent of the trial is given them."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from goppi.core.errors import SetupError
from goppi.core.run import Call, Run
from goppi.core.state import call_key
from goppi.core.values import Content
from goppi.evals.agent_tree import check_api_effects
from goppi.evals.cases import Approval, Case, Stub, StubResult
from goppi.evals.expectations import without_prose
from goppi.evals.replay import InnerRuns, Replay, current_call, in_call
from goppi.evals.report import short_json
from goppi.runtime.active_run import current_run
from goppi.runtime.builtin_tools import BuiltIn
from goppi.runtime.engine import Engine
from goppi.runtime.subagents import Subagent
from goppi.runtime.threads import call_user
from goppi.runtime.trial import TrialGuard
from goppi.tools.context import Context, ToolError
from goppi.tools.tool import Tool

_PLACEHOLDER = StubResult("Done.")
_REFUSAL = StubResult("Not run: this call is not available.", is_error=True, recorded=True)


class Stubs:
    """Chooses the item of the case's `tools` or `approvals` for each call of one trial."""

    def __init__(self, case: Case, perform: Collection[str], replay: Replay | None) -> None:
        self.perform = perform
        self.failures: list[str] = []
        self.notes: list[str] = []
        self._case = case
        self._replay = replay
        self._used_ids: set[int] = set()
        self._hand_written: list[Stub] = []
        # The keys of these two come from `call_key`.
        self._recorded: defaultdict[str, deque[StubResult]] = defaultdict(deque)
        self._recorded_without_prose: defaultdict[str, deque[StubResult]] = defaultdict(deque)
        for stub in case.stubs or ():
            if stub.result.recorded:
                input = stub.call.input
                self._recorded[call_key(stub.call.tool, input)].append(stub.result)
                self._recorded_without_prose[call_key(stub.call.tool, without_prose(input))].append(stub.result)
            else:
                self._hand_written.append(stub)

    def result(self, run_id: str, call: Call) -> StubResult | None:
        """None if the real tool must run."""
        if call.name in self.perform:
            return None
        exact = self._recorded.get(call_key(call.name, call.input))
        if not exact and (stub := self._choose(self._hand_written, call)):
            return stub.result
        if self._replay and (result := self._replay.result(run_id, call.id)):
            return result
        if call.effect == "read" and not exact and not self._replay:
            return None
        if results := exact or self._recorded_without_prose.get(call_key(call.name, without_prose(call.input))):
            return results.popleft() if len(results) > 1 else results[0]
        if self._case.stubs is None:
            self.notes.append(f'{call.name} was not run, and gave "Done."; state its result under tools')
            return _PLACEHOLDER
        self.failures.append(f"{call.name} was called with {short_json(call.input)}, for which the case has no result")
        return _REFUSAL

    def approval(self, call: Call) -> Approval | None:
        return self._choose(self._case.approvals, call)

    def _choose[Item: (Stub, Approval)](self, items: list[Item], call: Call) -> Item | None:
        """The first unused item that matches the call. When all have been used, the last one is used again."""
        if not (matching := [item for item in items if item.call.matches(call)]):
            return None
        chosen = next((item for item in matching if id(item) not in self._used_ids), matching[-1])
        self._used_ids.add(id(chosen))
        return chosen


class StubGuard(TrialGuard):
    """Makes the tools of every agent in one trial ask `Stubs` before they run. It also notes each run that begins.

    A stubbed agent shares the request template of the real one, so it sends the same bytes as production does.
    """

    def __init__(self, run_id: str, stubs: Stubs, replay: Replay | None) -> None:
        super().__init__(run_id, replay)
        self.stubs = stubs
        self.started: InnerRuns = {}  # This has the trial's own runs too, but not those of subagents.
        self.engines: dict[str, Engine] = {}  # The keys are the names of the agents.
        # These two use the idempotency key to identify a call.
        self._calls: dict[str, Call] = {}
        self._has_recorded_result: set[str] = set()

    def stubbed(self, engine: Engine) -> Engine:
        if not self.replay:
            try:
                check_api_effects(engine.definition.template.setup, self.stubs.perform)
            except SetupError as error:  # The tool or hook that runs the agent would hide the error.
                self.stubs.failures.append(f"{engine.name} was not run: {error}")
                raise
        self.engines[engine.name] = engine
        tools = {name: self._stubbed_tool(tool) for name, tool in engine.definition.tools.items()}
        hooks = copy.copy(engine.hooks)
        hooks.before_run = [self._note_run, *hooks.before_run]
        hooks.before_tool = [*hooks.before_tool, self._note_call]
        hooks.after_tool = [self._skipped_for_recorded_results(hook) for hook in hooks.after_tool]
        return replace(engine, definition=replace(engine.definition, tools=tools), hooks=hooks)

    def _stubbed_tool(self, tool: Tool[..., Any]) -> Tool[..., Any]:
        if isinstance(tool, Subagent | BuiltIn):
            return tool
        return tool.intercepted(partial(self._run_call, tool), stubbed=tool.name not in self.stubs.perform)

    async def _run_call(self, tool: Tool[..., Any], arguments: dict[str, Any], context: Context) -> Any:
        call = self._calls[context.idempotency_key]
        result = self.stubs.result(context.run_id, call)
        if result is None:
            arguments = tool.with_context(arguments, lambda: context)
            with in_call(call.id):
                return await (tool.fn(**arguments) if tool.is_async else call_user(tool.fn, **arguments))
        if result.recorded:
            self._has_recorded_result.add(context.idempotency_key)
        if result.is_error:
            raise ToolError(result.value)
        return result.value

    async def _note_run(self, context: Context, run: Run[Any]) -> None:
        active = current_run.get()
        if active and active.node.parent and active.node.parent.is_group:
            self.started.setdefault(run.id, current_call.get())

    async def _note_call(self, context: Context, call: Call) -> None:
        """A tool gets only its converted arguments, so this last hook keeps the whole call for `_run_call`."""
        self._calls[context.idempotency_key] = call

    def _skipped_for_recorded_results(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        async def after_tool(context: Context, call: Call, content: Content) -> Any:
            if context.idempotency_key in self._has_recorded_result:
                return None
            with in_call(call.id):
                return await call_user(hook, context, call, content)

        return after_tool
