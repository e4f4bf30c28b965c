"""The loop. Every way of running an agent ends up here."""

import asyncio
import time
from typing import Any

from goppi.core import events, steps
from goppi.core.compaction import Compact
from goppi.core.entries import Broke, Ended, Parked
from goppi.core.errors import StoreError
from goppi.core.run import Run, resume_command
from goppi.core.steps import Ask, Finish
from goppi.runtime import hooks, summaries, turns
from goppi.runtime.attempts import Attempts
from goppi.runtime.calls import Calls
from goppi.runtime.journal import Journal
from goppi.runtime.renewal import Renewal
from goppi.runtime.scope import Scope, current_scope


async def advance(scope: Scope) -> Run[Any]:
    """Take a held run as far as it can go, and let go of it."""
    outer = current_scope.set(scope)
    try:
        await _to_its_end(scope)
        run = scope.snapshot()
        if scope.hooks.after_run:
            await hooks.notify(scope.hooks.after_run, scope.context(), run)
    finally:
        current_scope.reset(outer)
    scope.emit(events.End(run))
    return run


async def _to_its_end(scope: Scope) -> None:
    journal = scope.journal
    try:
        await journal.commit()
        scope.emit(events.Start(journal.run_id))
        await end(journal, await _until_halted(scope, Calls(scope)))
    except asyncio.CancelledError:
        if not scope.state.ended:
            await end(journal, steps.CUT_OFF)
        raise
    except StoreError as error:
        if scope.state.length <= 1 or (scope.node.parent and not scope.node.parent.is_group):
            raise
        raise StoreError(f"{error} The run has stopped; mend that, then: {resume_command(journal.run_id)}") from error


async def _steps(scope: Scope, calls: Calls) -> Finish:
    if scope.hooks.before_run and (why := await hooks.guard(scope.hooks.before_run, scope.context(), scope.snapshot())):
        return steps.denied(why)
    attempts, room = Attempts(scope), scope.template.room(scope.pricer)
    check_output = scope.output.problem if scope.output else None
    finish: Finish | None = None
    while not finish:
        step = steps.next_step(scope.state, room, check_output)
        if isinstance(step, Finish):
            finish = step
        elif halt := scope.node.halted():
            finish = halt
        elif isinstance(step, Ask):
            finish = await turns.ask(scope, attempts, calls, step)
        elif isinstance(step, Compact):
            finish = await summaries.compact(scope, attempts, step)
        else:
            async with Renewal(scope):
                finish = await calls.answer()
    return finish


async def _until_halted(scope: Scope, calls: Calls) -> Finish:
    """The deadline, a cancel and a halt of the tree all cut in wherever the run is waiting."""
    state, journal, limit = scope.state, scope.journal, scope.state.limits.seconds
    if limit is not None and state.seconds >= limit:
        return steps.out_of_time(state)
    halt, running = asyncio.timeout(None if limit is None else limit - state.seconds), True
    event_loop = asyncio.get_running_loop()

    def cut_in(finish: Finish | None = None) -> None:
        # Running out of money is no reason to leave the outcome of a write unknown.
        for_money = finish and finish.reason in ("usd", "daily_usd")
        if running and not halt.expired() and (not for_money or calls.can_be_cut_short):
            halt.reschedule(0)

    unwatch = journal.watch(cut_in)
    try:
        with scope.node.listening(lambda finish: event_loop.call_soon_threadsafe(cut_in, finish)):
            async with halt:
                return await _steps(scope, calls)
    except TimeoutError:
        if not halt.expired():
            raise
    finally:
        running = False
        unwatch()
        await calls.wind_down()
    await journal.read_inbox()
    return steps.cancelled(state) if state.cancelled else scope.node.halted() or steps.out_of_time(state)


def account_for_crash(journal: Journal) -> None:
    """A request that was in flight when its process died may have cost all that was set aside for it."""
    if asked := journal.state.asked:
        journal.record(Broke(asked.at, "the process ended during the request", held=asked.reserved))


async def end(journal: Journal, finish: Finish) -> None:
    now = time.time()
    for call in journal.state.open_calls():
        settled = call.decisions and call.decisions[-1].verdict == "settled"
        if call.started_at and call.effect == "irreversible" and not call.needs and not settled:
            journal.record(Parked(now, call.id, "settlement", call.effect, call.input, call.repeat))
    journal.record(Ended(now, finish.status, finish.reason, finish.detail))
    await journal.commit(release=True)
