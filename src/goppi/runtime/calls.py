"""The calls of one reply, in the order that their effects demand."""

import asyncio
import time

from goppi.core import effects, events, notes
from goppi.core.effects import Answer, Execute, Park
from goppi.core.entries import Answered, Intended, Parked
from goppi.core.run import Call
from goppi.core.state import call_key
from goppi.core.steps import WAITING, Finish
from goppi.core.values import Json
from goppi.runtime import execution
from goppi.runtime.execution import Ready
from goppi.runtime.scope import Scope


class Calls:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._reads: dict[str, asyncio.Task[tuple[Answer, Json]]] = {}
        self._early = False
        self._turn = len(scope.state.turns)

    def expect_reply(self, *, early: bool) -> None:
        self._early = early and not self.scope.state.open_calls()
        self._turn = len(self.scope.state.turns) + 1

    def announced(self, block: Json, whole: bool) -> None:
        """A call is complete in the stream. A read starts now, unless something before it must go first."""
        tool = self.scope.tools.get(block["name"])
        if tool and tool.effect != "read":
            self._early = False
        elif tool and self._early and whole and not tool.approval and block["id"] not in self._reads:
            self._start_read(Call(block["id"], block["name"], block["input"]))

    def drop_reads(self) -> None:
        for task in self._reads.values():
            task.cancel()
        self._reads.clear()

    async def answer(self) -> Finish | None:
        """Answer the open calls, up to the first that must wait for a person."""
        state = self.scope.state
        self._turn = len(state.turns)
        calls = state.open_calls()
        for position, call in enumerate(calls):
            tool = self.scope.tools.get(call.name)
            if call.id in self._reads:
                continue
            if tool is None or tool.effect == "read":
                if not (tool and tool.approval) and not (call.needs or call.decisions or call.started_at):
                    self._start_read(call)
                    continue
            else:
                await self._collect_reads()
            if state.cancelled or state.repeats.stuck:
                break
            if not await self._take_in_order(call):
                await self._collect_reads()
                return await self._wait(call, calls[position + 1 :])
        await self._collect_reads()
        return None

    def _key(self, call: Call) -> str:
        return call.idempotency_key or self.scope.idempotency_key(self._turn, call.id)

    def _start_read(self, call: Call, ready: Ready | None = None) -> None:
        self._reads[call.id] = asyncio.create_task(self._read(call, ready, self._key(call)))

    async def _read(self, call: Call, approved: Ready | None, key: str) -> tuple[Answer, Json]:
        ready = approved or await execution.check(self.scope, call, key)
        if isinstance(ready, Answer):
            return ready, call.input
        self.scope.emit(events.ToolCall(call.id, call.name, ready.input, self._turn))
        return await execution.execute(self.scope, call, ready, key) or _timed_out(ready), ready.input

    async def _collect_reads(self) -> None:
        while reads := self._reads:
            if not (done := [call_id for call_id, task in reads.items() if task.done()]):
                await self.scope.journal.commit()
                await asyncio.wait(reads.values(), return_when=asyncio.FIRST_COMPLETED)
            for call_id in done:
                self._record(self.scope.state.calls[call_id], *reads.pop(call_id).result())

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
        action = ready if isinstance(ready, Answer) else self._decide(call, ready)
        if isinstance(ready, Ready) and isinstance(action, Execute):
            if ready.tool.effect != "read":
                return await self._perform(call, ready, action.idempotency_key or self._key(call))
            self._start_read(call, ready)
            return True
        assert not isinstance(action, Execute)
        return self._conclude(call, action, ready.input if isinstance(ready, Ready) else call.input)

    def _decide(self, call: Call, ready: Ready) -> Execute | Answer | Park:
        tool, state = ready.tool, self.scope.state
        return effects.decide(
            state, call, ready.input, tool.effect, idempotent=tool.idempotent, needs_approval=ready.needs_approval
        )

    async def _perform(self, call: Call, ready: Ready, key: str) -> bool:
        scope, tool = self.scope, ready.tool
        had_begun = bool(call.started_at)
        scope.journal.record(Intended(time.time(), call.id, tool.effect, ready.input, key))
        begun = False
        try:
            await scope.journal.commit(durable=True)
            begun = not scope.state.cancelled
        finally:
            if not begun and not had_begun:  # We know that it never ran, which the journal alone would not.
                self._record(call, Answer("skipped", notes.SKIPPED))
        if not begun:
            return True
        scope.emit(events.ToolCall(call.id, call.name, ready.input, self._turn))
        answer: Answer | Park | None = await execution.execute(scope, call, ready, key)
        if answer is None:
            # A blocking tool may still be at work, so "it did not happen" proves nothing yet.
            found = await execution.reconcile(scope, call, ready, key)
            cause = f"it timed out after {tool.timeout:g} seconds"
            answer = (
                found if found and found.outcome == "ok" else effects.interrupted(tool.effect, cause, tool.idempotent)
            )
        concluded = self._conclude(call, answer, ready.input)
        await scope.journal.commit()
        return concluded

    async def _take_up(self, call: Call) -> bool:
        """A call that began before the run was interrupted."""
        scope, key = self.scope, self._key(call)
        ready = execution.validate(scope, call, call.input)
        answer = None
        if isinstance(ready, Ready):
            answer = await execution.reconcile(scope, call, ready, key)
            repeatable = ready.tool.idempotent and not (answer and answer.outcome == "ok")
            if repeatable and isinstance(allowed := await execution.check(scope, call, key), Ready):
                return await self._perform(call, allowed, key)
        assert call.effect
        return self._conclude(call, answer or effects.interrupted(call.effect, "the run was interrupted"), call.input)

    async def _wait(self, first: Call, later: list[Call]) -> Finish | None:
        """Park the later calls that need approval too, so that a person sees them all at once."""
        for call in later:
            tool = self.scope.tools.get(call.name)
            if tool and tool.approval and not (call.needs or call.decisions or call.outcome):
                ready = await execution.check(self.scope, call, self._key(call))
                if isinstance(ready, Ready) and isinstance(action := self._decide(call, ready), Park):
                    self._conclude(call, action, ready.input)
        await self.scope.journal.read_inbox()
        return WAITING if first.needs and not self.scope.state.cancelled else None

    def _conclude(self, call: Call, action: Answer | Park, input: Json) -> bool:
        if isinstance(action, Answer):
            self._record(call, action, input)
            return True
        if call.needs != action.needs:
            effect = call.effect if call.started_at and call.effect else self.scope.tools[call.name].effect
            repeat = action.repeat or call.repeat
            self.scope.journal.record(Parked(time.time(), call.id, action.needs, effect, input, repeat))
        return False

    def _record(self, call: Call, answer: Answer, input: Json | None = None) -> None:
        scope, tool = self.scope, self.scope.tools.get(call.name)
        effect = call.effect or (tool.effect if tool else None)
        content = scope.transport.redact(answer.content)
        changed = input if input is not None and input != call.input else None
        ran = answer.outcome in ("ok", "error")
        # A person who denies a call may be asked again; a hook or a schema will only say the same.
        refused = answer.outcome in ("invalid", "denied") and not call.decisions
        repeatable = refused or (ran and (effect == "read" or bool(tool and tool.idempotent)))
        key = call_key(call.name, call.input if changed is None else changed)
        note = notes.UNCHANGED if repeatable and scope.state.repeats.is_unchanged(key, content) else None
        seconds = round(answer.seconds, 4)
        scope.journal.record(
            Answered(time.time(), call.id, answer.outcome, content, effect, repeatable, seconds, note, changed)
        )
        scope.emit(events.ToolResult(call.id, call.name, content, answer.outcome, seconds, self._turn))


def _timed_out(ready: Ready) -> Answer:
    assert ready.tool.timeout
    return Answer("error", f"The tool timed out after {ready.tool.timeout:g} seconds.", ready.tool.timeout)
