"""The loop. Every way of running an agent ends up here."""

import asyncio
import time
from functools import partial
from typing import Any

from goppi.core import events, steps
from goppi.core.entries import Broke, Ended, Parked
from goppi.core.errors import StoreError
from goppi.core.run import Run, resume_command
from goppi.core.state import INTERRUPTED
from goppi.core.steps import Ask, Finish
from goppi.runtime import hooks
from goppi.runtime.calls import Calls
from goppi.runtime.journal import Journal
from goppi.runtime.scope import Scope
from goppi.runtime.turns import Turns


async def advance(scope: Scope) -> Run[Any]:
    """Take a held run as far as it can go, and let go of it."""
    journal, calls = scope.journal, Calls(scope)
    try:
        await journal.commit()
        scope.emit(events.Start(journal.run_id))
        finish = await _until_halted(scope, calls)
        await end(journal, finish)
    except asyncio.CancelledError:
        if not scope.state.ended:
            await end(journal, Finish(INTERRUPTED.status, INTERRUPTED.reason, INTERRUPTED.detail))
        raise
    except StoreError as error:
        if scope.state.length <= 1:
            raise
        raise StoreError(f"{error} The run has stopped; mend that, then: {resume_command(journal.run_id)}") from error
    finally:
        calls.drop_reads()
    run = scope.snapshot()
    if scope.hooks.after_run:
        await hooks.notify(scope.hooks.after_run, scope.context(), run)
    scope.emit(events.End(run))
    return run


async def _steps(scope: Scope, calls: Calls) -> Finish:
    if scope.hooks.before_run and (why := await hooks.guard(scope.hooks.before_run, scope.context(), scope.snapshot())):
        return steps.denied(why)
    turns = Turns(scope, calls)
    check_output = scope.output.problem if scope.output else None
    while True:
        step = steps.next_step(scope.state, scope.template.setup, scope.template.model.max_output, check_output)
        if isinstance(step, Finish):
            return step
        if finish := await (turns.ask(step) if isinstance(step, Ask) else calls.answer()):
            return finish


async def _until_halted(scope: Scope, calls: Calls) -> Finish:
    """The deadline and a cancel both cut in wherever the run is waiting."""
    state, journal, limit = scope.state, scope.journal, scope.state.limits.seconds
    if limit is not None and state.seconds >= limit:
        return steps.out_of_time(state)
    halt, running = asyncio.timeout(None if limit is None else limit - state.seconds), True

    def cut_in() -> None:
        if running and not halt.expired():
            halt.reschedule(0)

    on_cancel = partial(asyncio.get_running_loop().call_soon_threadsafe, cut_in)
    journal.writer.watch(journal.run_id, on_cancel)
    try:
        async with halt:
            return await _steps(scope, calls)
    except TimeoutError:
        if not halt.expired():
            raise
    finally:
        running = False
        journal.writer.unwatch(journal.run_id, on_cancel)
        calls.drop_reads()
    await journal.read_inbox()
    return steps.cancelled(state) if state.cancelled else steps.out_of_time(state)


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
