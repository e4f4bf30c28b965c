"""One request: reserve, send and record it, and wait before the next if it broke. The only retry layer."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import msgspec

from goppi.claude.errors import Failure, Retries
from goppi.claude.rate_limits import Pacer, pacer_for
from goppi.claude.repairs.media import UnsendablePrompt
from goppi.claude.request import Quote
from goppi.claude.stream import Reader
from goppi.core import events, sizes
from goppi.core.entries import Asked, Compacted, Refusal, Replied, RequestFailed
from goppi.core.steps import Finish
from goppi.runtime import warming
from goppi.runtime.repairing import Repairing
from goppi.runtime.scope import Scope

BYTES_A_TOKEN = 3
_FASTEST_TOKENS_A_SECOND = 1_000  # Bounds what a broken stream can have generated unseen.
_UNPACED = nullcontext()
# The entry for a whole reply, given the seconds that it took.
Conclude = Callable[[float], Replied | Compacted | RequestFailed]


class Attempts:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._asked: Asked | None = None
        self._failures = 0
        self._first_failure = 0.0
        self.repairing = Repairing(scope)

    async def make(self, asked: Asked, quote: Quote, reader: Reader, conclude: Conclude) -> Failure | None:
        """With `asked.reserved` set aside. A request that is still held back leaves nothing in the journal."""
        scope = self.scope
        try:
            ticket = await admit(scope, _uncached_tokens(scope, quote), reader) if _pacer(scope).is_needed else _UNPACED
        except BaseException:
            scope.node.purse.settle(asked.reserved, 0)
            raise
        if ticket is not _UNPACED or not scope.transport.first_party:
            first_party, platform = scope.transport.first_party, scope.transport.platform.name
            asked = msgspec.structs.replace(asked, at=time.time(), first_party=first_party, platform=platform)
        with ticket:
            return await self._make(asked, quote, reader, conclude)

    async def _make(self, asked: Asked, quote: Quote, reader: Reader, conclude: Conclude) -> Failure | None:
        """However it ends, the journal has the request and its outcome."""
        scope, state, journal = self.scope, self.scope.state, self.scope.journal
        journal.record(asked)
        self._asked, on_trial = asked, state.unproven_repairs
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
                if not isinstance(entry, RequestFailed):
                    self.repairing.accepted(on_trial)
                spent = entry.cost + (entry.unconfirmed if isinstance(entry, RequestFailed) else 0)
            finally:
                scope.node.purse.settle(asked.reserved, spent)
        return failure

    def _broke(
        self, reader: Reader, failure: Failure | None, asked: Asked, quote: Quote, seconds: float, *, sent: bool
    ) -> RequestFailed:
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
        broke = RequestFailed(
            at=time.time(),
            error=error,
            usage=bill.usage,
            cost=bill.cost,
            unconfirmed=held,
            seconds=seconds,
            request_id=reader.headers.get("request-id"),
        )
        if failure and not reader.message and (refusal := self.repairing.refusal_in(failure, asked)):
            return msgspec.structs.replace(broke, refusal=refusal)
        if failure and failure.is_too_long:
            return msgspec.structs.replace(broke, cause="too_long")
        if failure and failure.kind == "invalid_request_error" and asked.compacts:
            return msgspec.structs.replace(broke, cause="no_summary")
        return broke

    async def recover(self, failure: Failure) -> Finish | None:
        """Repair the request or wait, if the failure is worth another attempt."""
        scope, state = self.scope, self.scope.state
        broke, now = state.broken[-1], time.monotonic()
        assert self._asked
        if broke.cause:
            return None  # The next step is another request, and not this one again.
        if broke.refusal:
            return await self._repair(failure, broke, broke.refusal, self._asked)
        if not self._failures:
            self._first_failure = now
        self._failures += 1
        delay = scope.retries.delay(failure, self._failures, now - self._first_failure)
        if delay is None:
            tries = f" (tried {self._failures} times)" if self._failures > 1 else ""
            return Finish("failed", failure.kind, f"{broke.error}{tries}.")
        await self.repairing.after_server_error(failure, self._asked, self._failures)
        scope.emit(events.Retry(len(state.turns) + 1, broke.error, delay))
        await asyncio.sleep(delay)
        return None

    async def _repair(self, failure: Failure, broke: RequestFailed, refusal: Refusal, asked: Asked) -> Finish | None:
        try:
            is_repaired = await self.repairing.after_refusal(refusal, asked)
        except UnsendablePrompt as cause:
            return Finish("failed", failure.kind, f"the API refuses the prompt because of {cause} ({broke.error}).")
        # With no repair left, the same refusal counts as an overflow or as a summary that failed, and the run goes on.
        if not (is_repaired or failure.is_too_long or (asked.compacts and failure.kind == "invalid_request_error")):
            return Finish("failed", failure.kind, f"{broke.error}.")
        self.scope.emit(events.Retry(len(self.scope.state.turns) + 1, broke.error))
        return None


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
    retries, began = scope.retries, asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout(None) as limit:
            stop_watching = _watch(reader, retries, began, limit)
            try:
                await scope.transport.send(body, scope.template.betas(scope.state), reader)
            finally:
                stop_watching()
    except TimeoutError:
        if not reader.complete and asyncio.get_running_loop().time() - began >= retries.longest:
            message = f"the response had not ended after {retries.longest:g} seconds, the limit in Retries(longest=)"
            raise Failure("stall", message, retryable=False) from None
        if not reader.complete:
            raise Failure("stall", f"the server sent nothing for {retries.stall:g} seconds") from None
    reader.finish()


def _watch(reader: Reader, retries: Retries, began: float, limit: asyncio.Timeout) -> Callable[[], None]:
    """Expire `limit` once the response stalls or takes too long. A few looks cost less than a timer for each chunk."""
    loop, interval = asyncio.get_running_loop(), min(retries.stall, retries.longest) / 4
    timer: asyncio.TimerHandle

    def look(received: int, quiet_looks: int) -> None:
        nonlocal timer
        quiet_looks = quiet_looks + 1 if received == reader.received else 0
        if quiet_looks * interval >= retries.stall or loop.time() - began >= retries.longest:
            limit.reschedule(0)
        else:
            timer = loop.call_later(interval, look, reader.received, quiet_looks)

    timer = loop.call_later(interval, look, 0, 0)

    def stop() -> None:
        nonlocal look
        timer.cancel()
        del look  # It refers to itself, which would keep the whole reply until the garbage collector came.

    return stop
