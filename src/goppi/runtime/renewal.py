"""Keeping a conversation's cache entry alive through a wait, where that costs less than writing it again."""

import asyncio
import itertools
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

from goppi.claude.errors import Failure
from goppi.claude.prices import Pricer, Rates
from goppi.claude.stream import Reader
from goppi.core.caching import FIVE_MINUTES
from goppi.core.compaction import cut_points
from goppi.core.entries import Renewed, Renewing
from goppi.core.errors import GoppiError
from goppi.core.state import State
from goppi.runtime.attempts import admit, send
from goppi.runtime.scope import Scope
from goppi.runtime.threads import in_thread
from goppi.store.base import Store

_MARGIN = 30  # Seconds before the entry expires.
_SOONEST = 3  # After a long reply, a quick tool still gets the chance to finish first.
_RETRY = 8
_LINGER = 10  # For a renewal under way, whose cost would otherwise be unknown.
_RECENT_RUNS, _LONGEST_RUN = 10, 100
_verdicts: "WeakKeyDictionary[Store, dict[str, tuple[float, bool]]]" = WeakKeyDictionary()


class Renewal:
    """A block in which the run waits for its tools."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None
        self._attempt: asyncio.Task[float | None] | None = None

    async def __aenter__(self) -> None:
        if self.scope.state.cache.tokens and self.scope.template.can_renew:
            self._timer = asyncio.get_running_loop().call_later(self._until_due(), self._begin)

    async def __aexit__(self, error: object, *_: object) -> None:
        for pending in (self._timer, self._task):
            if pending:
                pending.cancel()
        if self._attempt:
            try:
                await asyncio.wait([self._attempt], timeout=_LINGER if self.scope.state.renewing and not error else 0)
            finally:
                self._attempt.cancel()
            await asyncio.wait([self._attempt])

    def _left(self) -> float:
        cache = self.scope.state.cache
        return cache.used_at + cache.lifetime - time.time()

    def _until_due(self) -> float:
        return max(_SOONEST, self._left() - _MARGIN)

    def _begin(self) -> None:
        self._task = asyncio.create_task(self._keep_alive())

    async def _keep_alive(self) -> None:
        """Until renewals have cost as much as the rewrite would: so at worst twice the least that was possible."""
        cache = self.scope.state.cache
        if self.scope.template.has_server_tools and _set_off_a_server_call(self.scope.state):
            return
        rates = self.scope.pricer.tariff().rates(cache.tokens)
        worthwhile = int(rates.write_rate(one_hour=cache.one_hour) / max(rates.read_rate, 1e-9)) - 1
        for _ in range(worthwhile):
            if self._left() <= 0:
                return
            self._attempt = asyncio.create_task(self._try())
            if (pause := await asyncio.shield(self._attempt)) is None:
                return
            await asyncio.sleep(pause)

    async def _try(self) -> float | None:
        with suppress(GoppiError):  # The run meets a broken store for itself.
            reader = Reader()
            with await admit(self.scope, 0, reader):  # It only reads the cache, which the token limits do not count.
                return await self._renew(reader) if self._left() > 0 else None
        return None

    async def _renew(self, reader: Reader) -> float | None:
        """The seconds until the next, if there is any point in one."""
        scope, state = self.scope, self.scope.state
        worst = scope.template.quote(state, None, scope.pricer, summary=True, one_hour=state.cache.one_hour).fixed
        if not scope.node.purse.reserve_now(worst):
            return None
        began, spent, retry = time.time(), worst, None
        try:
            scope.journal.record(Renewing(at=began, reserved=worst))
            await scope.journal.commit()
            try:
                await send(scope, scope.template.renewal(state), reader)
            except Failure as failure:
                if failure.billable:
                    return None
                retry = max(_RETRY, failure.retry_after) if failure.retryable else None
            bill = scope.pricer.bill(reader.message.get("usage") or {})
            spent = bill.cost
            scope.journal.record(Renewed(at=began, usage=bill.usage, cost=spent))
        finally:
            scope.node.purse.settle(worst, spent)
        await scope.journal.commit()
        return self._until_due() if bill.usage.cache_read else retry


def _set_off_a_server_call(state: State) -> bool:
    """The API runs a call that waited beside ours when it gets our results, so sending them again could repeat it."""
    messages = state.conversation.history.messages()
    last_sent = max(position for position, message in enumerate(messages) if message["role"] == "user")
    return last_sent + 1 not in cut_points(messages)


async def expects_long_waits(store: Store, agent: str, pricer: Pricer, *, can_renew: bool) -> bool:
    known, now = _verdicts.setdefault(store, {}), time.time()
    until, verdict = known.get(agent, (0, False))
    if now > until:
        known[agent] = now + FIVE_MINUTES, verdict  # Runs that start meanwhile do not all go to the store.
        verdict = await in_thread(_one_hour_pays, store, agent, pricer.tariff().rates(0), can_renew=can_renew)
        known[agent] = now + FIVE_MINUTES, verdict
    return verdict


def _one_hour_pays(store: Store, agent: str, rates: Rates, *, can_renew: bool) -> bool:
    """Whether the agent's recent runs would have cost less with the longer lifetime.

    A parked run has no process to renew its entry, and an entry's lifetime is set when it is written.
    """
    lapsed = written = 0
    recent = itertools.islice(store.runs(agent=agent, children=True), 10 * _RECENT_RUNS)
    finished = (run for run in recent if run.status == "done" and 0 < run.turns <= _LONGEST_RUN)
    with suppress(GoppiError):  # One has just been pruned.
        for run in itertools.islice(finished, _RECENT_RUNS):
            cache = store.load(run.id).state().cache
            lapsed += cache.lapsed_while_parked + (0 if can_renew else cache.lapsed_while_running)
            written += cache.tokens
    short, long = rates.write_rate(one_hour=False), rates.write_rate(one_hour=True)
    return lapsed * (short - rates.read_rate) > written * (long - short)
