"""The calls of one reply, in the order that their effects demand."""

import asyncio
import time
from collections.abc import Container

from goppi.core import effects, events, notes
from goppi.core.effects import Answer, Execute, Park
from goppi.core.entries import Intended, Parked
from goppi.core.run import Call
from goppi.core.state import call_key
from goppi.core.steps import WAITING, Finish
from goppi.core.values import Json, copied, describe
from goppi.runtime import execution, reconciling
from goppi.runtime.answers import Answers
from goppi.runtime.children import Subagent, delegate
from goppi.runtime.execution import Ready
from goppi.runtime.scope import Scope


class Calls:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.performing = False  # A call that is not a read has begun, and has no result yet.
        self._answers = Answers(scope)
        self._record = self._answers.record
        self._running: dict[str, asyncio.Task[tuple[Answer | Finish, Json]]] = {}  # Reads and children.
        self._children: dict[str, Ready] = {}
        self._held_up: Finish | None = None  # By a child that cannot go on for now.
        self._early = False
        self._turn = len(scope.state.turns)

    @property
    def can_be_cut_short(self) -> bool:
        return not self.performing and not self._children

    def expect_reply(self, *, early: bool) -> None:
        # A model that declines later in its reply is replaced by a fallback, and then none of its calls may run.
        may_decline = "fallbacks" in self.scope.template.setup.fields
        self._early = early and not may_decline and not self.scope.state.open_calls()
        self._turn = len(self.scope.state.turns) + 1

    def announced(self, block: Json, whole: bool) -> None:
        """A call is complete in the stream. A read starts now, unless something before it must go first."""
        tool = self.scope.tool(block["name"], block["input"]) if whole else self.scope.tools.get(block["name"])
        if tool and tool.effect != "read":
            self._early = False
        elif tool and self._early and whole and not (tool.approval or isinstance(tool, Subagent)):
            self._start(Call(block["id"], block["name"], block["input"]))

    def drop_reads(self) -> None:
        for task in self._running.values():
            task.cancel()
        self._running.clear()

    async def wind_down(self) -> None:
        """Stop what is running. Children are waited for, since each has a journal to close."""
        children = [self._running[call_id] for call_id in self._children if call_id in self._running]
        self.drop_reads()
        self._children.clear()
        if children:
            await asyncio.gather(*children, return_exceptions=True)

    async def answer(self) -> Finish | None:
        """Answer the open calls, up to the first that must wait for a person."""
        state = self.scope.state
        self._turn, self._held_up = len(state.turns), None
        calls = state.open_calls()
        for position, call in enumerate(calls):
            if call.id in self._running:
                continue
            tool = self.scope.tool(call.name, call.input)
            is_read, is_child = tool is None or tool.effect == "read", isinstance(tool, Subagent)
            if self._must_wait(call, is_read=is_read, is_child=is_child):
                await self._collect()
            if self._held_up or state.cancelled or state.repeats.stuck or self.scope.node.halted():
                break
            is_plain = not (is_child or (tool and tool.approval) or call.needs or call.decisions or call.started_at)
            if is_read and is_plain:
                self._start(call)
            elif not await self._take_in_order(call):
                await self._collect()
                return await self._wait(call, calls[position + 1 :])
        await self._collect()
        return self._held_up

    def _must_wait(self, call: Call, *, is_read: bool, is_child: bool) -> bool:
        """Children run together even if they write; but the duplicate guard has to see a twin's result."""
        if not (is_read or is_child):
            return True
        writers = [ready for ready in self._children.values() if ready.tool.effect != "read"]
        return any(not is_child or (ready.tool.name, ready.input) == (call.name, call.input) for ready in writers)

    def _key(self, call: Call) -> str:
        return call.idempotency_key or self.scope.idempotency_key(self._turn, call.id)

    def _start(self, call: Call, ready: Ready | None = None) -> None:
        if call.id not in self._running:
            self._running[call.id] = asyncio.create_task(self._run(call, ready, self._key(call)))
            if ready and isinstance(ready.tool, Subagent):
                self._children[call.id] = ready

    async def _run(self, call: Call, approved: Ready | None, key: str) -> tuple[Answer | Finish, Json]:
        ready = approved or await execution.check(self.scope, call, key)
        if isinstance(ready, Answer):
            return ready, call.input
        self._emit_call(call, ready)
        if isinstance(ready.tool, Subagent):
            return await delegate(self.scope, call, ready, key, time.time()), ready.input
        answer = await execution.execute(self.scope, call, ready, key) or _timed_out(ready)
        return await self._answers.shrunk(answer, ready.tool.result_tokens), ready.input

    def _emit_call(self, call: Call, ready: Ready) -> None:
        if self.scope.on_event:
            self.scope.emit(events.ToolCall(call.id, call.name, copied(ready.input), self._turn))

    async def _collect(self) -> None:
        while running := self._running:
            if not (done := [call_id for call_id, task in running.items() if task.done()]):
                await self.scope.journal.commit()
                await asyncio.wait(running.values(), return_when=asyncio.FIRST_COMPLETED)
            for call_id in done:
                self._children.pop(call_id, None)
                answer, input = running.pop(call_id).result()
                if isinstance(answer, Answer):
                    self._record(self.scope.state.calls[call_id], answer, input)
                elif self._held_up in (None, WAITING):
                    self._held_up = answer
            if self._held_up not in (None, WAITING) and not self._children:
                self.drop_reads()

    async def _take_in_order(self, call: Call) -> bool:
        """False if the call has to wait."""
        scope = self.scope
        if answer := effects.decided(call):
            self._record(call, answer)
            return True
        await scope.journal.commit()
        if call.started_at:
            return await self._take_up(call)
        ready = await execution.check(scope, call, self._key(call))
        action = ready if isinstance(ready, Answer) else Execute() if call.child else self._decide(call, ready)
        if isinstance(ready, Ready) and isinstance(action, Execute):
            if ready.tool.effect != "read" and not isinstance(ready.tool, Subagent):
                return await self._perform(call, ready, action.idempotency_key or self._key(call))
            self._start(call, ready)
            return True
        assert not isinstance(action, Execute)
        return self._conclude(call, action, ready.input if isinstance(ready, Ready) else call.input)

    def _decide(self, call: Call, ready: Ready, ahead: Container[str] = ()) -> Execute | Answer | Park:
        return effects.decide(
            self.scope.state,
            call,
            ready.input,
            ready.tool.effect,
            idempotent=ready.tool.idempotent,
            needs_approval=ready.needs_approval,
            ahead=ahead,
        )

    async def _perform(self, call: Call, ready: Ready, key: str) -> bool:
        journal, tool = self.scope.journal, ready.tool
        had_begun = bool(call.started_at)
        holder = journal.token if tool.reconcile else ""
        intent = Intended(
            at=time.time(),
            call=call.id,
            effect=tool.effect,
            input=ready.input,
            idempotency_key=key,
            stubbed=tool.stubbed,
            holder=holder,
        )
        journal.record(intent)
        begun, self.performing = False, True
        try:
            await journal.commit(durable=True)
            begun = not self.scope.state.cancelled
        finally:
            if not begun and not had_begun:  # We know that it never ran, which the journal alone would not.
                self._record(call, Answer("skipped", notes.SKIPPED))
        if not begun:
            return True
        self._emit_call(call, ready)
        with reconciling.watch(journal, intent) as on_return:
            answer = await execution.execute(self.scope, call, ready, key, on_return)
            action = answer if answer and answer.outcome != "unknown" else await self._after_doubt(call, ready, answer)
            concluded, self.performing = self._conclude(call, action, ready.input), False
            await journal.commit()
        return concluded

    async def _after_doubt(self, call: Call, ready: Ready, answer: Answer | None) -> Answer | Park:
        """For a call that has just timed out, or has said that its outcome is unknown."""
        tool = ready.tool
        found = await execution.reconcile(self.scope, call, ready, self._key(call))
        if found and found.outcome == "ok":  # The effect may still be on its way, so "nothing happened" proves nothing.
            return found
        cause = describe(answer.content).rstrip(".") if answer else f"it timed out after {tool.timeout:g} seconds"
        return effects.interrupted(tool.effect, cause, tool.idempotent)

    async def _take_up(self, call: Call) -> bool:
        """A call that began before the run was interrupted."""
        scope, key = self.scope, self._key(call)
        ready = execution.validate(scope, call, call.input)
        answer = None
        if isinstance(ready, Ready):
            # Asked first, since the call could take effect and end just after `reconcile` has looked.
            has_ended = not ready.tool.idempotent and await reconciling.has_ended(scope.journal, call.id)
            found = await execution.reconcile(scope, call, ready, key)
            answer = found if found and (has_ended or found.outcome == "ok") else None
            repeatable = ready.tool.idempotent and not answer
            if repeatable and isinstance(allowed := await execution.check(scope, call, key), Ready):
                return await self._perform(call, allowed, key)
        assert call.effect
        return self._conclude(call, answer or effects.interrupted(call.effect, "the run was interrupted"), call.input)

    async def _wait(self, first: Call, later: list[Call]) -> Finish | None:
        """Park the later calls that need approval too, so that a person sees them all at once."""
        was_at_work = first.id in self.scope.state.at_work
        ahead = {call_key(first.name, first.input)}
        for call in later:
            tool = self.scope.tool(call.name, call.input)
            if tool and tool.approval and not (call.needs or call.decisions or call.outcome or call.child):
                ready = await execution.check(self.scope, call, self._key(call))
                if isinstance(ready, Ready) and isinstance(action := self._decide(call, ready, ahead), Park):
                    self._conclude(call, action, ready.input)
            if not call.outcome:
                ahead.add(call_key(call.name, call.input))
        await self.scope.journal.read_inbox()
        has_returned = was_at_work and first.id not in self.scope.state.at_work  # Then `reconcile` may know more.
        waits = first.needs and not has_returned and not self.scope.state.cancelled
        return self._held_up or (WAITING if waits else None)

    def _conclude(self, call: Call, action: Answer | Park, input: Json) -> bool:
        if isinstance(action, Answer):
            self._record(call, action, input)
            return True
        if call.needs != action.needs:
            effect = call.effect if call.started_at and call.effect else self.scope.tools[call.name].effect
            repeat = action.repeat or call.repeat
            self.scope.journal.record(
                Parked(at=time.time(), call=call.id, needs=action.needs, effect=effect, input=input, repeat=repeat)
            )
        return False


def _timed_out(ready: Ready) -> Answer:
    assert ready.tool.timeout
    return Answer("error", f"The tool timed out after {ready.tool.timeout:g} seconds.", ready.tool.timeout)
