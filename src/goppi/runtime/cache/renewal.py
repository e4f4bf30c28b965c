"""Keeping a conversation in the cache through a wait, when that costs less than writing it again."""

import asyncio
import itertools
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

from goppi.claude.prices import Bill, Pricer, Rates
from goppi.claude.quotes import quote_next_request
from goppi.claude.stream import Reader
from goppi.core.cache import FIVE_MINUTES
from goppi.core.compaction import cut_points
from goppi.core.entries import Renewed, Renewing
from goppi.core.errors import GoppiError
from goppi.core.state import State
from goppi.runtime import requests
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.requests import Request
from goppi.runtime.threads import in_thread
from goppi.store.base import Store

_SECONDS_BEFORE_EXPIRY = 30
_SOONEST_SECONDS = 3  # After a long reply, a quick tool still gets the chance to finish first.
_RETRY_SECONDS = 8
_SECONDS_TO_FINISH = 10  # The run waits this long for a renewal in flight, whose cost would otherwise be unknown.
_RECENT_RUNS = 10
_MOST_TURNS = 100  # A longer run takes too long to read.
# For each store and agent: until when the forecast is valid, and whether long waits are expected.
_forecasts: WeakKeyDictionary[Store, dict[str, tuple[float, bool]]] = WeakKeyDictionary()


class RenewalRequest(Request[Renewing]):
    """The last request again, with no tokens for a reply."""

    waits_for_money = False

    def __init__(self, run: ActiveRun) -> None:
        state = run.state
        quote = quote_next_request(
            run.template, state, None, run.pricer, forbids_tools=True, one_hour=state.cache.one_hour
        )
        super().__init__(run, quote, max_tokens=0, reader=Reader())

    def uncached_tokens(self) -> int:
        return 0

    def start_entry(self, reserved: float) -> Renewing | None:
        return Renewing(at=time.time(), reserved=reserved) if _seconds_left(self.run.state) > 0 else None

    def body(self) -> list[bytes]:
        return self.run.template.renewal(self.run.state)

    def reply_entry(self, bill: Bill, seconds: float) -> Renewed:
        return Renewed(at=self.start.at, usage=bill.usage, cost=bill.cost, estimated=bill.estimated)

    def failure_entry(self, bill: Bill, seconds: float) -> Renewed | None:
        return None if self.may_have_run else Renewed(at=self.start.at)


class CacheRenewal:
    """The run waits for its tools inside this block."""

    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None
        self._attempt: asyncio.Task[float | None] | None = None

    async def __aenter__(self) -> None:
        if self._run.state.cache.tokens and self._run.template.can_renew:
            self._timer = asyncio.get_running_loop().call_later(self._seconds_until_due(), self._begin)

    async def __aexit__(self, error: object, *_: object) -> None:
        for pending in (self._timer, self._task):
            if pending:
                pending.cancel()
        if self._attempt:
            is_worth_waiting = self._run.state.renewal_reserved and not error
            try:
                await asyncio.wait([self._attempt], timeout=_SECONDS_TO_FINISH if is_worth_waiting else 0)
            finally:
                self._attempt.cancel()
            await asyncio.wait([self._attempt])

    def _seconds_until_due(self) -> float:
        return max(_SOONEST_SECONDS, _seconds_left(self._run.state) - _SECONDS_BEFORE_EXPIRY)

    def _begin(self) -> None:
        self._task = asyncio.create_task(self._keep_alive())

    async def _keep_alive(self) -> None:
        """Renew until the renewals have cost as much as one new write. That at most doubles the best cost."""
        run = self._run
        cache = run.state.cache
        if run.template.has_server_tools and _would_repeat_a_server_call(run.state):
            return
        rates = run.pricer.tariff().rates(cache.tokens)
        worthwhile = int(rates.write_rate(one_hour=cache.one_hour) / max(rates.read_rate, 1e-9)) - 1
        for _ in range(worthwhile):
            if _seconds_left(run.state) <= 0:
                return
            self._attempt = asyncio.create_task(self._renew())
            if (pause := await asyncio.shield(self._attempt)) is None:
                return
            await asyncio.sleep(pause)

    async def _renew(self) -> float | None:
        """Returns the seconds until the next renewal, or None if there should be none."""
        request = RenewalRequest(self._run)
        try:
            await requests.make(request)
        except GoppiError:  # If the store is broken, the run's own next commit reports that.
            return None
        if request.end is None:
            return None
        if request.end.usage.cache_read:
            return self._seconds_until_due()
        failure = request.failure
        return max(_RETRY_SECONDS, failure.retry_after) if failure and failure.retryable else None


def _seconds_left(state: State) -> float:
    return state.cache.used_at + state.cache.lifetime - time.time()


def _would_repeat_a_server_call(state: State) -> bool:
    """The API runs a server call that was made beside ours when it gets our results. A renewal sends them again."""
    messages = state.conversation.history.messages()
    last_sent = max(position for position, message in enumerate(messages) if message["role"] == "user")
    return last_sent + 1 not in cut_points(messages)


async def expects_long_waits(store: Store, agent: str, pricer: Pricer, *, can_renew: bool) -> bool:
    """Whether a new run of the agent should use the one-hour cache from its first request."""
    forecasts = _forecasts.setdefault(store, {})
    now = time.time()
    valid_until, expected = forecasts.get(agent, (0, False))
    if now > valid_until:
        forecasts[agent] = now + FIVE_MINUTES, expected  # Runs that start meanwhile do not all read the store.
        expected = await in_thread(_one_hour_pays, store, agent, pricer.tariff().rates(0), can_renew=can_renew)
        forecasts[agent] = now + FIVE_MINUTES, expected
    return expected


def _one_hour_pays(store: Store, agent: str, rates: Rates, *, can_renew: bool) -> bool:
    """Whether the agent's recent runs would have cost less with the one-hour cache.

    The lifetime must be chosen when the cache is written, and a waiting run has no process that could renew it.
    """
    expired = 0
    written = 0
    recent = itertools.islice(store.runs(agent=agent, children=True), 10 * _RECENT_RUNS)
    finished = (run for run in recent if run.status == "done" and 0 < run.turns <= _MOST_TURNS)
    with suppress(GoppiError):  # One of the runs has just been pruned.
        for run in itertools.islice(finished, _RECENT_RUNS):
            cache = store.load(run.id).state().cache
            expired += cache.expired_while_parked + (0 if can_renew else cache.expired_while_running)
            written += cache.tokens
    short = rates.write_rate(one_hour=False)
    long = rates.write_rate(one_hour=True)
    return expired * (short - rates.read_rate) > written * (long - short)
