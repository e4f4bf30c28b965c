"""Running the calls of a reply.

`run_open_calls` asks `core.calls.next_call` which call goes next, and `run_call` takes any call through its steps:
check, get permission, store the intent, run the function. `tool_results.py` then records the result.
"""

import asyncio
import time
from collections.abc import Container

from msgspec.structs import replace

from goppi.core import calls, events, model_texts, steps
from goppi.core.calls import CallKind, Execute, Park, Result, RunAlone, RunTogether, WaitForRunning
from goppi.core.entries import Intended, Parked
from goppi.core.run import Call
from goppi.core.state import call_key
from goppi.core.steps import WAITING, Finish
from goppi.core.values import Json, copied, describe, digest
from goppi.runtime import reconcile, tool_functions
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.subagents import Subagent, delegate
from goppi.runtime.tool_functions import ReadyCall
from goppi.runtime.tool_results import ResultRecorder

# A call of a tool that does not exist gets its error at once, as a read would.
_UNKNOWN_TOOL = CallKind(is_read=True, is_subagent=False, may_need_approval=False)


class ToolCalls:
    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._results = ResultRecorder(run)
        self._running: dict[str, asyncio.Task[Result | Park | Finish]] = {}  # Reads and subagents, by call id.
        self._subagents: dict[str, str] = {}  # The `call_key` of each subagent's call in `_running`, by call id.
        self._blocked: Finish | None = None  # How the run must end for now, because a call cannot go on.
        self._may_start_early = False
        self._turn = len(run.state.turns)

    @property
    def may_be_writing(self) -> bool:
        """Whether an interruption now could leave the outcome of a call unknown."""
        return bool(self._subagents) or any(call.phase == "started" for call in self._run.state.open_calls())

    # While the reply is streaming.

    def expect_reply(self, *, may_call_tools: bool) -> None:
        state = self._run.state
        # If the model declines later in its reply, a fallback model takes over, and then none of its calls may run.
        may_decline = "fallbacks" in self._run.template.setup.fields
        self._may_start_early = may_call_tools and not may_decline and not state.unfinished_calls
        self._turn = len(state.turns) + 1

    def start_early(self, block: Json, is_whole: bool) -> None:
        """The stream has reached the end of a call. A read starts now, unless a write in front of it must go first."""
        if not is_whole:  # Its arguments cannot be read, so only the tool's name can tell what it does.
            tool = self._run.tools.get(block["name"])
            self._may_start_early &= tool is None or tool.effect == "read"
            return
        call = Call(id=block["id"], name=block["name"], input=block["input"])
        kind = self._kind_of(call)
        self._may_start_early &= kind.is_read
        if self._may_start_early and kind.is_plain_read and kind is not _UNKNOWN_TOOL:
            self._start(call)

    def drop_reads(self) -> None:
        for task in self._running.values():
            task.cancel()
        self._running.clear()

    async def stop(self) -> None:
        """Stop all that is running. Wait for the subagents, because each has a journal to close."""
        subagents = [self._running[call_id] for call_id in self._subagents if call_id in self._running]
        self.drop_reads()
        self._subagents.clear()
        if subagents:
            await asyncio.gather(*subagents, return_exceptions=True)

    # The order of the calls.

    async def run_open_calls(self) -> Finish | None:
        """Run the open calls, up to the first that must wait for a person."""
        state = self._run.state
        self._turn = len(state.turns)
        self._blocked = None
        parked = None
        while not (parked or self._must_stop()):
            match calls.next_call(state, self._running, self._kind_of):
                case None:
                    break
                case WaitForRunning():
                    await self._wait_for_running()
                case RunTogether(together):
                    parked = await self._start_together(together)
                case RunAlone(call):
                    parked = await self._run_alone(call)
        await self._wait_for_running()
        return await self._wait_for_person(parked) if parked else self._blocked

    def _must_stop(self) -> bool:
        state = self._run.state
        return bool(self._blocked or state.cancelled or state.repeats.stuck or self._run.node.halted())

    def _kind_of(self, call: Call) -> CallKind:
        tool = self._run.tool(call.name, call.input)
        if tool is None:
            return _UNKNOWN_TOOL
        return CallKind(
            is_read=tool.effect == "read", is_subagent=isinstance(tool, Subagent), may_need_approval=bool(tool.approval)
        )

    def _start(self, call: Call, ready: ReadyCall | None = None) -> None:
        if call.id not in self._running:
            self._running[call.id] = asyncio.create_task(self.run_call(call, ready))
            if ready and isinstance(ready.tool, Subagent):
                self._subagents[call.id] = call_key(call.name, ready.input)

    async def _start_together(self, together: list[Call]) -> Call | None:
        """Returns the call that is parked, if there is one. The calls behind it do not start."""
        for call in together:
            if call.phase == "new" and self._kind_of(call).is_plain_read:
                self._start(call)
                continue
            if ready := await self._ready_or_recorded(call):
                self._start(call, ready)
            elif call.needs:
                return call
            if self._must_stop():
                break
        return None

    async def _run_alone(self, call: Call) -> Call | None:
        """Returns the call if it is parked."""
        if ready := await self._ready_or_recorded(call):
            outcome = await self.run_call(call, ready)
            return call if isinstance(outcome, Park) else None
        return call if call.needs else None

    async def _ready_or_recorded(self, call: Call) -> ReadyCall | None:
        """If the call may not run, record the reason and return None."""
        if call.phase != "decided":
            await self._run.journal.commit()  # A hook may read the run from the store.
        prepared = await self._prepare(call)
        if isinstance(prepared, ReadyCall):
            return prepared
        self._record(call, prepared)
        return None

    async def _wait_for_running(self) -> None:
        while running := self._running:
            done = [call_id for call_id, task in running.items() if task.done()]
            if not done:
                await self._run.journal.commit()
                await asyncio.wait(running.values(), return_when=asyncio.FIRST_COMPLETED)
            for call_id in done:
                self._subagents.pop(call_id, None)
                self._record(self._run.state.calls[call_id], running.pop(call_id).result())
            if self._blocked not in (None, WAITING) and not self._subagents:
                self.drop_reads()

    async def _wait_for_person(self, parked: Call) -> Finish | None:
        """Returns None if the call can go on after all."""
        state = self._run.state
        function_was_running = parked.id in state.running_functions
        await self._park_later_calls(parked)
        await self._run.journal.read_inbox()
        # If the function has ended in the meantime, `reconcile` may now be able to tell the outcome.
        function_has_ended = function_was_running and parked.id not in state.running_functions
        must_wait = parked.needs and not function_has_ended and not state.cancelled
        return self._blocked or (WAITING if must_wait else None)

    async def _park_later_calls(self, parked: Call) -> None:
        """Park the later calls that need approval too, so that a person sees them all at once."""
        open_calls = self._run.state.open_calls()
        position = next(position for position, call in enumerate(open_calls) if call is parked)
        earlier_keys = {call_key(parked.name, parked.input)}
        for call in open_calls[position + 1 :]:
            if call.phase == "new" and self._kind_of(call).may_need_approval:
                prepared = await self._prepare(call, earlier_keys)
                if isinstance(prepared, Park):
                    self._record(call, prepared)
            earlier_keys.add(call_key(call.name, call.input))

    def _record(self, call: Call, outcome: Result | Park | Finish) -> None:
        if isinstance(outcome, Result):
            self._results.record(call, outcome)
        elif isinstance(outcome, Finish):
            if self._blocked in (None, WAITING):
                self._blocked = outcome
        elif call.needs != outcome.needs:
            effect = call.effect if call.started_at and call.effect else self._run.tools[call.name].effect
            self._run.journal.record(
                Parked(
                    at=time.time(),
                    call=call.id,
                    needs=outcome.needs,
                    effect=effect,
                    input=outcome.input,
                    repeat=outcome.repeat or call.repeat,
                )
            )

    # One call.

    async def run_call(self, call: Call, ready: ReadyCall | None = None) -> Result | Park | Finish:
        """Take one call as far as it can go. `ready` is given if `_prepare` has already let the call through.

        A `Finish` leaves the call open, and says how the run must end for now. The outcome of a call with an intent is
        stored before this returns. The caller records any other, because a read can end before its reply is stored.
        """
        run = self._run
        prepared = ready or await self._prepare(call)
        if not isinstance(prepared, ReadyCall):
            return prepared
        if isinstance(prepared.tool, Subagent):
            self._tell_start(call, prepared)
            return await delegate(run, call, prepared)
        if prepared.tool.effect != "read":
            return await self._run_with_intent(call, prepared)
        self._tell_start(call, prepared)
        result = await tool_functions.execute(run, call, prepared) or _timed_out(prepared)
        return await self._results.shrink_if_bulky(result, prepared.tool.result_tokens)

    async def _prepare(self, call: Call, earlier_keys: Container[str] = ()) -> ReadyCall | Result | Park | Finish:
        """Find out whether the call may run now. Nothing is recorded about it."""
        run = self._run
        key = call.idempotency_key or digest([run.journal.run_id, run.state.started.at, self._turn, call.id])
        match call.phase:
            case "decided":
                return calls.decided(call)
            case "started" | "awaiting_settlement":
                return await self._prepare_interrupted(call, key)
        ready = await tool_functions.check(run, call, key)
        if isinstance(ready, Result) or call.phase == "delegated":
            return ready
        if (
            self._subagents
            and ready.tool.effect != "read"
            and call_key(call.name, ready.input) in self._subagents.values()
        ):
            await self._wait_for_running()  # The duplicate guard must see the result of the identical call first.
            if self._blocked:
                return self._blocked
        permission = calls.permission(
            run.state,
            call,
            ready.input,
            ready.tool.effect,
            idempotent=ready.tool.idempotent,
            needs_approval=ready.needs_approval,
            earlier_keys=earlier_keys,
        )
        if not isinstance(permission, Execute):
            return permission
        # A subagent keeps its own key, because the id of its run comes from that.
        if permission.idempotency_key and not isinstance(ready.tool, Subagent):
            ready.idempotency_key = permission.idempotency_key
        return ready

    async def _prepare_interrupted(self, call: Call, key: str) -> ReadyCall | Result | Park:
        """The call started before the run was interrupted. It runs again only if it is idempotent."""
        run = self._run
        ready = tool_functions.validate(run, call, call.input, key)
        if isinstance(ready, ReadyCall):
            # This is asked first, because the call could take effect and end just after `reconcile` has looked.
            has_ended = not ready.tool.idempotent and await reconcile.has_ended(run.journal, call.id)
            found = await reconcile.ask_tool(run, call, ready)
            if found and (has_ended or found.outcome == "ok"):
                return replace(found, input=None)
            if ready.tool.idempotent and isinstance(allowed := await tool_functions.check(run, call, key), ReadyCall):
                return allowed
        return calls.interrupted(call, "the run was interrupted")

    async def _run_with_intent(self, call: Call, ready: ReadyCall) -> Result | Park | Finish:
        """The intent is on disk before the function starts, so that no crash can hide that the call was made."""
        run = self._run
        journal = run.journal
        tool = ready.tool
        is_first_attempt = not call.started_at
        intent = Intended(
            at=time.time(),
            call=call.id,
            effect=tool.effect,
            input=ready.input,
            idempotency_key=ready.idempotency_key,
            stubbed=tool.stubbed,
            holder=journal.token if tool.reconcile else "",
        )
        journal.record(intent)
        may_start = False
        try:
            await journal.commit(durable=True)
            may_start = not run.state.cancelled
        finally:
            if not may_start and is_first_attempt:  # The intent alone would make the outcome look unknown.
                self._results.record(call, Result("skipped", model_texts.SKIPPED))
        if not may_start:
            return steps.cancelled(run.state)

        self._tell_start(call, ready)
        with reconcile.FunctionWatch(journal, intent) as watch:
            result = await tool_functions.execute(run, call, ready, watch.on_return)
            if result and result.outcome != "unknown":
                outcome: Result | Park = result
            else:
                outcome = await self._after_unknown_outcome(call, ready, result)
            self._record(call, outcome)
            await journal.commit()
        return outcome

    async def _after_unknown_outcome(self, call: Call, ready: ReadyCall, result: Result | None) -> Result | Park:
        """The call has just timed out, or the tool has said that its outcome is unknown."""
        tool = ready.tool
        found = await reconcile.ask_tool(self._run, call, ready)
        if found and found.outcome == "ok":  # The effect may still be on its way, so "nothing happened" proves nothing.
            return found
        cause = describe(result.content).rstrip(".") if result else f"it timed out after {tool.timeout:g} seconds"
        return calls.interrupted(call, cause, idempotent=tool.idempotent)

    def _tell_start(self, call: Call, ready: ReadyCall) -> None:
        run = self._run
        if run.on_event:
            input = copied(ready.input)
            run.tell(
                events.ToolCall(run_id=run.journal.run_id, id=call.id, name=call.name, input=input, turn=self._turn)
            )


def _timed_out(ready: ReadyCall) -> Result:
    seconds = ready.tool.timeout
    assert seconds
    return Result("error", model_texts.TIMED_OUT.format(seconds=seconds), input=ready.input, seconds=seconds)
