"""One request: reserve, send and record it, and wait before the next if it broke. The only retry layer."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import msgspec

from goppi.claude.failures import Failure
from goppi.claude.pacing import Pacer, pacer_for
from goppi.claude.request import Quote, Template
from goppi.claude.stream import Reader
from goppi.core import events, sizes
from goppi.core.entries import Asked, Broke, Compacted, Rebased, Replied
from goppi.core.steps import Finish
from goppi.runtime import warming
from goppi.runtime.scope import Scope

BYTES_A_TOKEN = 3
_FASTEST_TOKENS_A_SECOND = 1_000  # Bounds what a broken stream can have generated unseen.
_UNPACED = nullcontext()
# The entry for a whole reply, given the seconds that it took.
Conclude = Callable[[float], Replied | Compacted | Broke]


class Attempts:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._failures = 0
        self._first_failure = 0.0
        self._rebased: set[str] = set()

    async def make(self, asked: Asked, quote: Quote, reader: Reader, conclude: Conclude) -> Failure | None:
        """With `asked.reserved` set aside. A request that is still held back leaves nothing in the journal."""
        scope = self.scope
        try:
            ticket = await admit(scope, _uncached_tokens(scope, quote), reader) if _pacer(scope).is_needed else _UNPACED
        except BaseException:
            scope.node.purse.settle(asked.reserved, 0)
            raise
        if ticket is not _UNPACED or not scope.transport.first_party:
            asked = msgspec.structs.replace(asked, at=time.time(), first_party=scope.transport.first_party)
        with ticket:
            return await self._make(asked, quote, reader, conclude)

    async def _make(self, asked: Asked, quote: Quote, reader: Reader, conclude: Conclude) -> Failure | None:
        """However it ends, the journal has the request and its outcome."""
        scope, state, journal = self.scope, self.scope.state, self.scope.journal
        journal.record(asked)
        began, failure, sent, spent = time.monotonic(), None, False, asked.reserved
        try:
            await journal.commit()
            if not state.cancelled:
                began, sent = time.monotonic(), True
                body = scope.template.body(state, asked, diagnose=asked.first_party)
                await send(scope, body, reader)
        except Failure as error:
            failure = error
        finally:
            try:
                seconds = round(time.monotonic() - began, 4)
                if reader.is_whole and not failure:
                    entry, self._failures = conclude(seconds), 0
                else:
                    entry = self._broke(reader, failure, asked, quote, seconds, sent=sent)
                journal.record(entry)
                spent = entry.cost + (entry.held if isinstance(entry, Broke) else 0)
            finally:
                scope.node.purse.settle(asked.reserved, spent)
        return failure

    def _broke(
        self, reader: Reader, failure: Failure | None, asked: Asked, quote: Quote, seconds: float, *, sent: bool
    ) -> Broke:
        scope = self.scope
        error = scope.transport.redact(failure.explain(scope.template.setup.model)) if failure else "interrupted"
        reported = reader.message.get("usage") or {}
        if reported:
            output = max(reported.get("output_tokens") or 0, reader.generated // BYTES_A_TOKEN)
            reported = reported | {"output_tokens": min(output, asked.max_tokens)}
        bill, worst = scope.pricer.bill(reported), 0.0
        refused = failure and (not failure.billable or (failure.status and not reported))
        if sent and not refused:
            unseen = min(asked.max_tokens, reader.generated + int(seconds * _FASTEST_TOKENS_A_SECOND))
            input_is_known = reported and not (scope.template.has_server_tools or asked.by_server)
            worst = (bill.cost if input_is_known else quote.fixed) + unseen * quote.per_token
        held = max(0, min(worst, asked.reserved) - bill.cost)
        broke = Broke(time.time(), error, bill.usage, bill.cost, held, seconds, reader.headers.get("request-id"))
        if failure and failure.is_too_long:
            return msgspec.structs.replace(broke, cause="too_long")
        if failure and failure.kind == "invalid_request_error" and asked.compacts:
            return msgspec.structs.replace(broke, cause="no_summary")
        return broke

    async def recover(self, failure: Failure) -> Finish | None:
        """Wait, if the failure is worth another attempt."""
        scope, state = self.scope, self.scope.state
        if state.broken[-1].cause:
            return None  # The next step is another request, and not this one again.
        error, now = state.broken[-1].error, time.monotonic()
        if not self._failures:
            self._first_failure = now
        self._failures += 1
        delay = 0 if self._adapt(failure) else scope.retries.delay(failure, self._failures, now - self._first_failure)
        if delay is None:
            tries = f" (tried {self._failures} times)" if self._failures > 1 else ""
            return Finish("failed", failure.kind, f"{error}{tries}.")
        scope.emit(events.Retry(len(state.turns) + 1, error, delay))
        await asyncio.sleep(delay)
        return None

    def _adapt(self, failure: Failure) -> bool:
        """Three refusals are cured by sending something else, once each."""
        scope, setup = self.scope, self.scope.template.setup
        if failure.status != 400:
            return False
        if "diagnostics" in failure.message and "diagnostics" not in self._rebased:  # A gateway in front of a cloud.
            self._rebased.add("diagnostics")
            scope.transport.first_party = False
            return True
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
        scope.journal.attach(scope.template.digest, scope.template.encoded)
        scope.journal.record(Rebased(time.time(), scope.template.digest, why))
        return True


async def admit(scope: Scope, uncached_tokens: int, reader: Reader) -> AbstractContextManager[None]:
    """Wait until the rate limits have room. Record and `send` the request inside the block that this gives."""
    return await _pacer(scope).admit(reader, uncached_tokens, (not scope.state.turns, scope.state.started.at))


def _pacer(scope: Scope) -> Pacer:
    return pacer_for(scope.transport.account, scope.template.setup.model)


def _uncached_tokens(scope: Scope, quote: Quote) -> int:
    state, cache = scope.state, scope.state.cache
    if not state.turns and warming.is_warm(scope):
        return sizes.blocks_bound(state.prompt) // BYTES_A_TOKEN
    measured = state.conversation.size or 0
    cached = cache.tokens if cache.is_alive(time.time()) else 0
    return max(0, measured - cached) + max(0, quote.tokens - sizes.REQUEST_OVERHEAD - measured) // BYTES_A_TOKEN


async def send(scope: Scope, body: list[bytes], reader: Reader) -> None:
    """Leaves a whole message in `reader`, or raises `Failure`."""
    try:
        await _exchange(scope, body, reader)
    except Failure as failure:
        if delay := scope.retries.shared_delay(failure):
            _pacer(scope).hold(delay)
        raise


async def _exchange(scope: Scope, body: list[bytes], reader: Reader) -> None:
    stall = scope.retries.stall
    try:
        async with asyncio.timeout(None) as silence:
            stop_watching = _watch(reader, stall, silence)
            try:
                await scope.transport.send(body, scope.template.betas(scope.state), reader)
            finally:
                stop_watching()
    except TimeoutError:
        if not reader.complete:
            raise Failure("stall", f"the server sent nothing for {stall:g} seconds") from None
    reader.finish()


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

    def stop() -> None:
        nonlocal look
        timer.cancel()
        del look  # It refers to itself, which would keep the whole reply until the garbage collector came.

    return stop
