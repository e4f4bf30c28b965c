"""The loop. Every way of running an agent ends up here."""

import asyncio
import time
from typing import Any

from msgspec.structs import replace

from goppi.core import events, steps
from goppi.core.compaction import Compact
from goppi.core.entries import Ended, Parked, RequestFailed, Resumed
from goppi.core.errors import Conflict, SetupError, StoreError
from goppi.core.run import Run, advice, isolated, resume_command
from goppi.core.state import INTERRUPTED
from goppi.core.steps import Ask, Finish
from goppi.runtime import hooks, summaries, turns
from goppi.runtime.attempts import Attempts
from goppi.runtime.calls import Calls
from goppi.runtime.journal import Journal
from goppi.runtime.renewal import Renewal
from goppi.runtime.scope import Scope, current_scope


async def advance(scope: Scope, denial: Finish | None = None) -> Run[Any]:
    """Take a held run as far as it can go, and let go of it. With a `denial` from `screen`, it only ends."""
    outer = current_scope.set(scope)
    try:
        await _to_its_end(scope, denial)
        run = scope.snapshot()
        if scope.hooks.after_run and await hooks.notify(
            scope.hooks.after_run, scope.context(), isolated(scope.snapshot())
        ):
            raise SetupError(f"after_run raised Deny, but run {run.id} had ended already; raise it in after_model.")
    finally:
        current_scope.reset(outer)
    if scope.on_event:
        scope.emit(events.End(isolated(scope.snapshot())))
    return run


async def screen(scope: Scope, run: Run[Any]) -> Finish | None:
    """Ask the `before_run` hooks."""
    outer = current_scope.set(scope)
    try:
        reason = await hooks.guard(scope.hooks.before_run, scope.context(), isolated(run))
    finally:
        current_scope.reset(outer)
    return steps.denied(reason) if reason else None


async def _to_its_end(scope: Scope, denial: Finish | None) -> None:
    journal = scope.journal
    try:
        await journal.commit()
        scope.emit(events.Start(journal.run_id))
        await end(journal, denial or await _until_halted(scope, Calls(scope)))
    except asyncio.CancelledError:
        if not scope.state.ended:
            await end(journal, steps.CUT_OFF)
        raise
    except StoreError as error:
        if scope.state.length <= 1 or (scope.node.parent and not scope.node.parent.is_group):
            raise
        raise StoreError(f"{error} The run has stopped; mend that, then: {resume_command(journal.run_id)}") from error


async def _steps(scope: Scope, calls: Calls) -> Finish:
    if scope.hooks.before_run and not scope.is_screened and (denial := await screen(scope, scope.snapshot())):
        return denial
    is_unchecked = scope.hooks.after_model and scope.state.reply and scope.state.reply_is_untouched
    if is_unchecked and (denial := await turns.show_reply(scope)):
        return denial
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
        journal.record(
            RequestFailed(at=asked.at, error="the process ended during the request", unconfirmed=asked.reserved)
        )


def reopen(journal: Journal, resumed: Resumed) -> None:
    """Let a run that has just been claimed go on."""
    state = journal.state
    if (state.ended and state.ended.continued) or (state.started.withheld and not resumed.prompt):
        raise Conflict(f"Run {journal.run_id} cannot be resumed. {advice(state.snapshot())}")
    account_for_crash(journal)
    if not state.cancelled:  # Else a cancel arrived just as the last holder let go, and still counts.
        journal.record(resumed)


def stop_clock(journal: Journal) -> None:
    """For a run that is ended from outside. The time since its process died is not time that it ran."""
    account_for_crash(journal)
    if not journal.state.ended:
        journal.record(replace(INTERRUPTED, at=journal.state.last_at))


async def end(journal: Journal, finish: Finish) -> None:
    now = time.time()
    for call in journal.state.open_calls():
        settled = call.decisions and call.decisions[-1].verdict == "settled"
        if call.started_at and call.effect == "irreversible" and not call.needs and not settled:
            journal.record(
                Parked(
                    at=now, call=call.id, needs="settlement", effect=call.effect, input=call.input, repeat=call.repeat
                )
            )
    journal.record(
        Ended(at=now, status=finish.status, reason=finish.reason, detail=finish.detail, continued=finish.continued)
    )
    await journal.commit(release=True)
