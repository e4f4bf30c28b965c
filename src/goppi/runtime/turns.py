"""One turn of the model: reserve, send, record, and retry what broke. The only retry layer."""

import asyncio
import time
from collections.abc import Callable

import msgspec

from goppi.claude.failures import Failure
from goppi.claude.request import Quote, Template
from goppi.claude.stream import Reader
from goppi.core import events, steps
from goppi.core.entries import Asked, Broke, Rebased, Replied
from goppi.core.replies import judge
from goppi.core.steps import Ask, Finish
from goppi.runtime import hooks
from goppi.runtime.calls import Calls
from goppi.runtime.scope import Scope, tell

_FASTEST_TOKENS_A_SECOND = 1_000  # Bounds what a broken stream can have generated unseen.
_BYTES_A_TOKEN = 3


class Turns:
    def __init__(self, scope: Scope, calls: Calls) -> None:
        self.scope, self.calls = scope, calls
        self._failures = 0
        self._first_failure = 0.0
        self._rebased: set[str] = set()

    async def ask(self, step: Ask) -> Finish | None:
        """One attempt. After a failure that is worth another, it waits, and the loop asks again."""
        scope, state = self.scope, self.scope.state
        if step.redo:
            scope.emit(events.Retry(len(state.turns), step.redo))
        if scope.hooks.before_model:
            await scope.journal.commit()
            if reason := await hooks.guard(scope.hooks.before_model, scope.context(), scope.snapshot()):
                return steps.denied(reason)
        quote = scope.template.quote(state, step.note, scope.pricer, summary=step.summary)
        if not (max_tokens := await scope.purse.reserve(quote, step.max_tokens)):
            return steps.out_of_turns(state) if step.summary else steps.out_of_money(state)

        asked = Asked(time.time(), max_tokens, quote.total(max_tokens), step.note, step.summary)
        committed = state.cost + state.held
        try:
            failure = await self._attempt(asked, quote)
        finally:
            scope.purse.settle(asked.reserved, state.cost + state.held - committed)
        if not (state.reply and state.reply.verdict == "calls"):
            self.calls.drop_reads()
        await scope.journal.commit()
        if failure:
            return await self._recover(failure, step)
        if not state.reply:
            return None  # Cancelled before it was sent.

        self._failures, turn = 0, state.turns[-1]
        scope.emit(events.TurnEnd(turn.number, turn.stop_reason, turn.usage, turn.cost, turn.latency))
        if scope.hooks.after_model:
            await hooks.notify(scope.hooks.after_model, scope.context(), turn)
        if max_tokens < step.max_tokens and turn.stop_reason == "max_tokens" and not step.summary:
            return steps.out_of_money(state)  # Asking again could only have less room.
        return None

    async def _attempt(self, asked: Asked, quote: Quote) -> Failure | None:
        """However it ends, the journal has the request and then a `Replied` or a `Broke`."""
        state, journal = self.scope.state, self.scope.journal
        journal.record(asked)
        reader, began, failure, sent = self._reader(asked), time.monotonic(), None, False
        try:
            await journal.commit()
            if not state.cancelled:
                began, sent = time.monotonic(), True
                await self._send(asked, reader)
                reader.finish()
        except Failure as error:
            failure = error
        finally:
            seconds = time.monotonic() - began
            if reader.is_whole and not failure:
                journal.record(self._replied(reader, asked, seconds))
            else:
                journal.record(self._broke(reader, failure, asked, quote, seconds, sent=sent))
        return failure

    def _reader(self, asked: Asked) -> Reader:
        scope, turn = self.scope, len(self.scope.state.turns) + 1
        on_event = scope.on_event
        self.calls.expect_reply(early=not asked.summary)
        if on_event is None:
            return Reader(on_call=self.calls.announced)
        return Reader(
            lambda text: tell(on_event, events.Text(text, turn)),
            lambda text: tell(on_event, events.Thinking(text, turn)),
            self.calls.announced,
        )

    async def _send(self, asked: Asked, reader: Reader) -> None:
        scope, stall = self.scope, self.scope.retries.stall
        body, betas = scope.template.body(scope.state, asked), scope.template.betas(scope.state)
        try:
            async with asyncio.timeout(None) as silence:
                stop_watching = _watch(reader, stall, silence)
                try:
                    await scope.transport.send(body, betas, reader)
                finally:
                    stop_watching()
        except TimeoutError:
            if not reader.complete:
                raise Failure("stall", f"the server sent nothing for {stall:g} seconds") from None

    def _replied(self, reader: Reader, asked: Asked, seconds: float) -> Replied:
        scope, message = self.scope, reader.message
        bill = scope.pricer.bill(message.get("usage") or {})
        stop_reason, content, details = message["stop_reason"], message["content"], message.get("stop_details")
        setup = scope.template.setup
        return Replied(
            time.time(),
            judge(stop_reason, content, details, typed=setup.typed, summary=asked.summary),
            stop_reason,
            content,
            bill.usage,
            bill.cost,
            round(seconds, 4),
            bill.context_tokens,
            message.get("model") or setup.model,
            message.get("id"),
            reader.headers.get("request-id"),
            bill.estimated,
            details,
            (message.get("container") or {}).get("id"),
            reader.malformed,
        )

    def _broke(
        self, reader: Reader, failure: Failure | None, asked: Asked, quote: Quote, seconds: float, *, sent: bool
    ) -> Broke:
        scope = self.scope
        error = scope.transport.redact(failure.explain(scope.template.setup.model)) if failure else "interrupted"
        reported = reader.message.get("usage") or {}
        if reported:
            output = max(reported.get("output_tokens") or 0, reader.generated // _BYTES_A_TOKEN)
            reported = reported | {"output_tokens": min(output, asked.max_tokens)}
        bill, worst = scope.pricer.bill(reported), 0.0
        refused = failure and (not failure.billable or (failure.status and not reported))
        if sent and not refused:
            unseen = min(asked.max_tokens, reader.generated + int(seconds * _FASTEST_TOKENS_A_SECOND))
            input_is_known = reported and not scope.template.has_server_tools
            worst = (bill.cost if input_is_known else quote.fixed) + unseen * quote.per_token
        held = max(0, min(worst, asked.reserved) - bill.cost)
        return Broke(
            time.time(), error, bill.usage, bill.cost, held, round(seconds, 4), reader.headers.get("request-id")
        )

    async def _recover(self, failure: Failure, step: Ask) -> Finish | None:
        scope, state = self.scope, self.scope.state
        error, now = state.broken[-1].error, time.monotonic()
        if not self._failures:
            self._first_failure = now
        self._failures += 1
        delay = 0 if self._rebase(failure) else scope.retries.delay(failure, self._failures, now - self._first_failure)
        if delay is None:
            tries = f" (tried {self._failures} times)" if self._failures > 1 else ""
            return steps.out_of_turns(state) if step.summary else Finish("failed", failure.kind, f"{error}{tries}.")
        scope.emit(events.Retry(len(state.turns) + 1, error, delay))
        await asyncio.sleep(delay)
        return None

    def _rebase(self, failure: Failure) -> bool:
        """Two refusals are cured by sending something else, once each."""
        scope, setup = self.scope, self.scope.template.setup
        if failure.status != 400:
            return False
        if "bound to a different conversation" in failure.message:
            why = "the API refused the earlier thinking"
        elif "too complex" in failure.message or "grammar is too large" in failure.message:
            why = "the API could not compile the strict schemas"
            tools = [{key: value for key, value in tool.items() if key != "strict"} for tool in setup.tools]
            if tools == setup.tools:
                return False
            setup = msgspec.structs.replace(setup, tools=tools)
        else:
            return False
        if why in self._rebased:
            return False
        self._rebased.add(why)
        scope.template = Template(setup)
        scope.journal.attach(scope.template)
        scope.journal.record(Rebased(time.time(), scope.template.digest, why))
        return True


def _watch(reader: Reader, stall: float, silence: asyncio.Timeout) -> Callable[[], None]:
    """Expire `silence` once nothing arrives for `stall` seconds. A few looks cost less than a timer per chunk."""
    loop, looks = asyncio.get_running_loop(), 4
    timer: asyncio.TimerHandle

    def look(received: int, quiet: int) -> None:
        nonlocal timer
        quiet = quiet + 1 if received == reader.received else 0
        if quiet == looks:
            silence.reschedule(0)
        else:
            timer = loop.call_later(stall / looks, look, reader.received, quiet)

    timer = loop.call_later(stall / looks, look, 0, 0)
    return lambda: timer.cancel()
