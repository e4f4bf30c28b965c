"""The one path of every request to the API, and what follows when a request fails.

`make` reserves the quote, paces, records, sends and bills. A turn, a compaction and a cache renewal differ only in
their `Request`. No other layer retries.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from goppi.claude.errors import Failure
from goppi.claude.prices import Bill
from goppi.claude.quotes import Quote
from goppi.claude.rate_limits import Pacer, pacer_for
from goppi.claude.repairs.media import UnsendablePrompt
from goppi.claude.retries import Retries
from goppi.claude.stream import Reader
from goppi.core import events, sizes
from goppi.core.entries import Asked, Compacted, Refusal, Replied, RequestEnd, RequestFailed, RequestStart
from goppi.core.replies import is_from_code
from goppi.core.steps import Finish
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.repairs import Repairer

BYTES_PER_TOKEN = 3
_MOST_TOKENS_PER_SECOND = 1_000  # This bounds what a broken stream can have generated without our seeing it.
_NOT_PACED = nullcontext()


class Request[Start: RequestStart](ABC):
    """What is particular to one kind of request. `make` fills in `start`, `failure` and `end` as it goes."""

    waits_for_money = True  # Whether to wait until other requests have ended their reservations.
    start: Start

    def __init__(self, run: ActiveRun, quote: Quote, max_tokens: int, reader: Reader) -> None:
        self.run = run
        self.quote = quote
        self.max_tokens = max_tokens  # `make` lowers it if the cap cannot pay for so many.
        self.reader = reader
        self.was_sent = False
        self.failure: Failure | None = None
        self.end: RequestEnd | None = None

    @abstractmethod
    def uncached_tokens(self) -> int:
        """An estimate of the input that the rate limits count."""

    @abstractmethod
    def start_entry(self, reserved: float) -> Start | None:
        """None if the request is no longer needed after its wait."""

    @abstractmethod
    def body(self) -> list[bytes]: ...

    @abstractmethod
    def reply_entry(self, bill: Bill, seconds: float) -> RequestEnd:
        """The entry for the whole reply that is in `reader`."""

    @abstractmethod
    def failure_entry(self, bill: Bill, seconds: float) -> RequestEnd | None:
        """The entry for a request with no whole reply. With None, all that was reserved stays unconfirmed."""

    def on_end(self) -> None:  # noqa: B027
        """This is called as soon as `end` is recorded, before the wait for its commit."""

    @property
    def may_have_run(self) -> bool:
        """For a request with no whole reply: whether the model may have worked on it anyway."""
        failure = self.failure
        was_refused = failure and (not failure.billable or (failure.status and not self.reader.message.get("usage")))
        return self.was_sent and not was_refused


async def make[Start: RequestStart](request: Request[Start]) -> bool:
    """Make one attempt. False if the cap cannot pay for it.

    A request that is still waiting for money or for the rate limits has left nothing in the journal.
    """
    run = request.run
    max_tokens = await run.node.cap.reserve(request.quote, request.max_tokens, wait=request.waits_for_money)
    if max_tokens is None:
        return False
    request.max_tokens = max_tokens
    reserved = request.quote.total(max_tokens)
    spent = 0.0
    try:
        with await _pace(request):
            if (start := request.start_entry(reserved)) is None:
                return True
            request.start = start
            run.journal.record(start)
            spent = reserved
            began = time.monotonic()
            try:
                await run.journal.commit()
                began = time.monotonic()
                await send(request)
            finally:
                spent = collect(request, seconds=round(time.monotonic() - began, 4))
    finally:
        run.node.cap.end_reservation(reserved, spent)
    await run.journal.commit()
    return True


async def send[Start: RequestStart](request: Request[Start]) -> None:
    """Afterwards the request has a whole reply in its reader or a failure, unless the run has been cancelled."""
    run = request.run
    if run.state.cancelled:
        return
    body = request.body()
    request.was_sent = True
    try:
        await _exchange(run, body, request.reader)
    except Failure as failure:
        request.failure = failure
        if delay := run.retries.shared_delay(failure):
            _pacer(run).pause(delay)


def collect[Start: RequestStart](request: Request[Start], *, seconds: float) -> float:
    """Bill what came back and record it, however the request ended. Returns the dollars that count against the cap."""
    end: RequestEnd | None
    if request.reader.is_whole and not request.failure:
        end = request.reply_entry(_bill_reply(request), seconds)
    else:
        end = request.failure_entry(_bill_part(request), seconds)
    if end is None:
        return request.start.reserved
    request.run.journal.record(end)
    request.end = end
    request.on_end()
    return end.cost + (end.unconfirmed if isinstance(end, RequestFailed) else 0)


def _pacer(run: ActiveRun) -> Pacer:
    return pacer_for(run.transport.account, run.template.setup.model)


async def _pace[Start: RequestStart](request: Request[Start]) -> AbstractContextManager[None]:
    """Wait until the rate limits allow the request. It must be sent inside the block that this returns."""
    state = request.run.state
    pacer = _pacer(request.run)
    if not pacer.is_needed:
        return _NOT_PACED
    rank = (not state.turns, state.started.at)  # Runs in progress go first, before their caches expire.
    return await pacer.admit(request.reader, request.uncached_tokens(), rank)


async def _exchange(run: ActiveRun, body: list[bytes], reader: Reader) -> None:
    retries = run.retries
    began = asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout(None) as timeout:
            stop_watching = _watch_for_stall(reader, retries, began, timeout)
            try:
                await run.transport.send(body, run.template.betas(run.state), reader)
            finally:
                stop_watching()
    except TimeoutError:
        if not reader.complete and asyncio.get_running_loop().time() - began >= retries.longest:
            message = f"the response had not ended after {retries.longest:g} seconds, the limit in Retries(longest=)"
            raise Failure("stall", message, retryable=False) from None
        if not reader.complete:
            raise Failure("stall", f"the server sent nothing for {retries.stall:g} seconds") from None
    reader.finish()


def _watch_for_stall(reader: Reader, retries: Retries, began: float, timeout: asyncio.Timeout) -> Callable[[], None]:
    """Expire `timeout` when the response stalls or takes too long. Checks cost less than a timer per chunk."""
    loop = asyncio.get_running_loop()
    interval = min(retries.stall, retries.longest) / 4
    timer: asyncio.TimerHandle

    def check(received: int, quiet_checks: int) -> None:
        nonlocal timer
        quiet_checks = quiet_checks + 1 if received == reader.received else 0
        if quiet_checks * interval >= retries.stall or loop.time() - began >= retries.longest:
            timeout.reschedule(0)
        else:
            timer = loop.call_later(interval, check, reader.received, quiet_checks)

    timer = loop.call_later(interval, check, 0, 0)

    def stop() -> None:
        nonlocal check
        timer.cancel()
        del check  # It refers to itself, so it would keep the whole reply in memory until the garbage collector ran.

    return stop


def _bill_reply[Start: RequestStart](request: Request[Start]) -> Bill:
    pricer = request.run.pricer
    message = request.reader.message
    bill = pricer.bill_reply(message)
    if bill.usage.prompt or bill.usage.output or bill.unbilled or any(map(is_from_code, message["content"])):
        return bill
    # A server that reports no usage is not free, so the counts are estimated.
    output = min(request.max_tokens, request.reader.generated // BYTES_PER_TOKEN)
    return replace(pricer.bill({"input_tokens": request.quote.tokens, "output_tokens": output}), estimated=True)


def _bill_part[Start: RequestStart](request: Request[Start]) -> Bill:
    """The cost of the part of a reply that has arrived."""
    reader = request.reader
    usage = reader.message.get("usage") or {}
    if usage:
        output = max(usage.get("output_tokens") or 0, reader.generated // BYTES_PER_TOKEN)
        usage = usage | {"output_tokens": min(output, request.max_tokens)}
    return request.run.pricer.bill(usage)


class ModelRequest(Request[Asked]):
    """A request to which the model writes a reply: one for a turn, or one for a compaction."""

    def __init__(self, run: ActiveRun, repairer: Repairer, quote: Quote, max_tokens: int, reader: Reader) -> None:
        super().__init__(run, quote, max_tokens, reader)
        self._repairer = repairer
        self.repairs = run.state.unproven_repairs  # If the API accepts the request, these are proven.

    @abstractmethod
    def reply_entry(self, bill: Bill, seconds: float) -> Replied | Compacted | RequestFailed: ...

    def uncached_tokens(self) -> int:
        state = self.run.state
        measured = state.conversation.size or 0
        cached = state.cache.tokens if state.cache.is_alive(time.time()) else 0
        new_bytes = max(0, self.quote.tokens - sizes.REQUEST_OVERHEAD - measured)
        return max(0, measured - cached) + new_bytes // BYTES_PER_TOKEN

    def body(self) -> list[bytes]:
        return self.run.template.body(self.run.state, self.start, diagnose=self.start.first_party)

    def failure_entry(self, bill: Bill, seconds: float) -> RequestFailed:
        run = self.run
        failure = self.failure
        entry = RequestFailed(
            at=time.time(),
            error=run.transport.redact(failure.explain(run.template.setup.model)) if failure else "interrupted",
            usage=bill.usage,
            cost=bill.cost,
            unconfirmed=max(0, self._highest_cost(bill, seconds) - bill.cost),
            seconds=seconds,
            request_id=self.reader.headers.get("request-id"),
        )
        if not failure:
            return entry
        if not self.reader.message and (refusal := self._repairer.refusal_in(failure, self.start)):
            return replace(entry, refusal=refusal)
        if failure.is_too_long:
            return replace(entry, cause="too_long")
        if failure.kind == "invalid_request_error" and self.start.compacts:
            return replace(entry, cause="no_summary")
        return entry

    def on_end(self) -> None:
        if not isinstance(self.end, RequestFailed):
            self._repairer.accepted(self.repairs)

    def _highest_cost(self, bill: Bill, seconds: float) -> float:
        """The most that the API can have billed for a request that failed."""
        if not self.may_have_run:
            return 0
        input_can_grow = self.run.template.has_server_tools or self.start.by_server
        input_is_known = self.reader.message.get("usage") and not input_can_grow
        output = min(self.max_tokens, self.reader.generated + int(seconds * _MOST_TOKENS_PER_SECOND))
        highest = (bill.cost if input_is_known else self.quote.fixed) + output * self.quote.per_token
        return min(highest, self.start.reserved)


class Recovery:
    """Decides what follows a request: nothing, a repair, a wait before the next attempt, or the end of the run."""

    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self.repairer = Repairer(run)
        self._failures = 0  # Since the last whole reply.
        self._first_failure_at = 0.0

    async def after(self, request: ModelRequest) -> Finish | None:
        """None if the loop may take its next step. After a failure, that step is another attempt."""
        failure = request.failure
        end = request.end
        if request.reader.is_whole and not failure:
            self._failures = 0
        if not failure or not isinstance(end, RequestFailed):
            return None
        if end.cause:  # The next step is then a different request.
            return None
        if end.refusal:
            return await self._repair(failure, end.error, end.refusal, request.start)
        return await self._wait(failure, end.error, request.start)

    async def _repair(self, failure: Failure, error: str, refusal: Refusal, asked: Asked) -> Finish | None:
        try:
            is_repaired = await self.repairer.after_refusal(refusal, asked)
        except UnsendablePrompt as cause:
            return Finish("failed", failure.kind, f"the API refuses the prompt because of {cause} ({error}).")
        # With no repair left, the same refusal counts as an overflow or as a summary that failed, and the run goes on.
        if not (is_repaired or failure.is_too_long or (asked.compacts and failure.kind == "invalid_request_error")):
            return Finish("failed", failure.kind, f"{error}.")
        self._tell_retry(error, delay=0)
        return None

    async def _wait(self, failure: Failure, error: str, asked: Asked) -> Finish | None:
        now = time.monotonic()
        if not self._failures:
            self._first_failure_at = now
        self._failures += 1
        delay = self._run.retries.delay(failure, self._failures, now - self._first_failure_at)
        if delay is None:
            tries = f" (tried {self._failures} times)" if self._failures > 1 else ""
            return Finish("failed", failure.kind, f"{error}{tries}.")
        await self.repairer.after_server_error(failure, asked, self._failures)
        self._tell_retry(error, delay)
        await asyncio.sleep(delay)
        return None

    def _tell_retry(self, reason: str, delay: float) -> None:
        run = self._run
        run.tell(events.Retry(run_id=run.journal.run_id, turn=len(run.state.turns) + 1, reason=reason, delay=delay))
