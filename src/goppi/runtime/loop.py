"""The loop. Every way of running an agent comes here."""

import asyncio
from typing import Any

from goppi.core import events, steps
from goppi.core.compaction import Compact
from goppi.core.errors import SetupError, StoreError
from goppi.core.run import Run, isolated, resume_command
from goppi.core.steps import Ask, Finish
from goppi.runtime import compaction, hooks, turns
from goppi.runtime.active_run import ActiveRun, current_run
from goppi.runtime.cache.renewal import CacheRenewal
from goppi.runtime.requests import Recovery
from goppi.runtime.tool_calls import ToolCalls


async def advance(run: ActiveRun, *, prompt_is_checked: bool, denial: Finish | None) -> Run[Any]:
    """Take a claimed run as far as it can go, and release it. If `check_prompt` gave a `denial`, the run only ends."""
    outer = current_run.set(run)
    try:
        await _run_to_end(run, prompt_is_checked, denial)
        snapshot = run.snapshot()
        if run.hooks.after_run and await hooks.notify(run.hooks.after_run, run.context(), isolated(run.snapshot())):
            raise SetupError(
                f"after_run raised Deny, but run {snapshot.id} had ended already; raise it in after_model."
            )
    finally:
        current_run.reset(outer)
    if run.on_event:
        run.tell(events.End(run_id=snapshot.id, run=isolated(run.snapshot())))
    return snapshot


async def check_prompt(run: ActiveRun, shown: Run[Any]) -> Finish | None:
    """Call the `before_run` hooks. Returns how the run ends if one of them denies it."""
    outer = current_run.set(run)
    try:
        reason = await hooks.guard(run.hooks.before_run, run.context(), isolated(shown))
    finally:
        current_run.reset(outer)
    return steps.denied(reason) if reason else None


async def _run_to_end(run: ActiveRun, prompt_is_checked: bool, denial: Finish | None) -> None:
    journal = run.journal
    try:
        await journal.commit()
        run.tell(events.Start(journal.run_id))
        await journal.end(denial or await _take_steps_until_halted(run, prompt_is_checked))
    except asyncio.CancelledError:
        if not run.state.ended:
            await journal.end(steps.CUT_OFF)
        raise
    except StoreError as error:
        is_subagent = run.node.parent and not run.node.parent.is_group
        if run.state.length <= 1 or is_subagent:
            raise
        raise StoreError(f"{error} The run has stopped; fix that, then: {resume_command(journal.run_id)}") from error


async def _take_steps(run: ActiveRun, calls: ToolCalls, prompt_is_checked: bool) -> Finish:
    state = run.state
    if run.hooks.before_run and not prompt_is_checked and (denial := await check_prompt(run, run.snapshot())):
        return denial
    # The last process may have stopped after it stored a reply and before the hooks had seen it.
    if run.hooks.after_model and state.reply and state.reply_is_untouched and (denial := await turns.check_reply(run)):
        return denial

    recovery = Recovery(run)
    finish: Finish | None = None
    while not finish:
        output = run.prepared.output
        step = steps.next_step(state, run.prepared.context_sizes, output.problem if output else None)
        if isinstance(step, Finish):
            finish = step
        elif halt := run.node.halted():
            finish = halt
        elif isinstance(step, Ask):
            finish = await turns.ask(run, recovery, calls, step)
        elif isinstance(step, Compact):
            finish = await compaction.compact(run, recovery, step)
        else:
            async with CacheRenewal(run):
                finish = await calls.run_open_calls()
    return finish


async def _take_steps_until_halted(run: ActiveRun, prompt_is_checked: bool) -> Finish:
    """The time limit, a cancel, or a halt of the whole tree interrupts the run wherever it is waiting."""
    state = run.state
    limit = state.limits.seconds
    if limit is not None and state.seconds >= limit:
        return steps.out_of_time(state)
    calls = ToolCalls(run)
    timeout = asyncio.timeout(None if limit is None else limit - state.seconds)
    event_loop = asyncio.get_running_loop()
    is_running = True

    def interrupt(finish: Finish | None = None) -> None:
        # Running out of money is no reason to leave the outcome of a write unknown.
        is_for_money = finish and finish.reason in ("usd", "daily_usd")
        if is_running and not timeout.expired() and not (is_for_money and calls.may_be_writing):
            timeout.reschedule(0)

    unwatch = run.journal.watch_for_cancel(interrupt)
    try:
        with run.node.on_halt(lambda finish: event_loop.call_soon_threadsafe(interrupt, finish)):
            async with timeout:
                return await _take_steps(run, calls, prompt_is_checked)
    except TimeoutError:
        if not timeout.expired():
            raise
    finally:
        is_running = False
        unwatch()
        await calls.stop()
    await run.journal.read_inbox()
    if state.cancelled:
        return steps.cancelled(state)
    return run.node.halted() or steps.out_of_time(state)
