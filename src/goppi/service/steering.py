"""What callers do to runs. Each change is in the store before it is answered, and only then scheduled."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import msgspec
from fastapi import HTTPException

from goppi.core.entries import Cancelled, Resumed, Started
from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.core.limits import Limits
from goppi.core.run import Run, advice, can_be_resumed
from goppi.core.values import Json
from goppi.runtime import control
from goppi.runtime.engine import AdvanceOptions, Engine, StartOptions
from goppi.runtime.journal import open_journal
from goppi.runtime.threads import in_thread
from goppi.service import served
from goppi.service.access import Caller
from goppi.service.looking import journal_of, shown, shown_with_length
from goppi.service.schemas import Accepted, NewRun, RunLimits
from goppi.service.service import Service
from goppi.store.base import Store
from goppi.store.trees import started_of
from goppi.tools.context import ToolError
from goppi.tools.prompt import prompt_blocks

_HELD_SECONDS = 5


async def start(service: Service, caller: Caller, agent: str, body: NewRun, key: str | None) -> Accepted:
    if not (engine := service.runner.engines.get(agent)):
        raise HTTPException(404, f"There is no agent {agent!r:.200}. There are: {', '.join(service.runner.engines)}.")
    if not engine.hooks.before_run:  # Those hooks see the prompt now, before it is stored, and may need the deps.
        engine = replace(engine, make_deps=None)  # Whoever advances the run makes them, and fails it if that raises.
    run_id, context = served.new_id(caller.name, key), body.context if body.context and body.context.strip() else None
    task = StartOptions(
        prompt=prompt_blocks(msgspec.to_builtins(body.prompt)),
        run_id=run_id,
        after=body.after,
        context=context,
        owner=caller.name,
    )
    occasion = AdvanceOptions(limits=_no_higher(body.limits, engine.limits), only_store=True)
    if key is not None and await _exists(service, run_id):  # A repeat gets its answer even when the queue is full.
        return await _repeat(service, engine, task, occasion)
    with service.admitting():
        if body.after is not None:
            await _check_after(service, caller, body.after)
        try:
            async with service.storing:
                run = await engine.start_new(task, occasion)
        except Conflict:
            if not await _exists(service, run_id):
                raise
            return await _repeat(service, engine, task, occasion)  # Its twin was a moment quicker.
        if run.status == "running":
            await service.scheduler.schedule(run_id, agent)
        else:
            service.runner.report(run)
    return _accepted(run)


async def decide(service: Service, caller: Caller, run_id: str, call_id: str, verdict: Any, **details: Any) -> Started:
    started, _ = await journal_of(service, caller, run_id)
    try:
        await in_thread(control.decide, service.store, run_id, call_id, verdict, by=caller.name, **details)
    except NotFound:
        raise HTTPException(404, f"Run {run_id} has no call {call_id!r:.200}.") from None
    except (SetupError, ToolError) as error:
        raise HTTPException(422, f"The result cannot be given to the model: {error}") from None
    await service.wake(run_id)
    return started


async def cancel(service: Service, caller: Caller, run_id: str) -> Started:
    started = await _steered(service, caller, run_id)
    before = await service.read(service.store.load, run_id)
    await control.cancel(service.runner.writer, run_id, caller.name)
    if started.parent:
        await service.wake(run_id)
    elif not before.is_claimed:  # So we have ended it, and no holder will say so.
        run, length = await shown_with_length(service, started)
        if run.reason == "cancelled" and length > len(before.entries):
            service.scheduler.withdraw(run_id)
            service.runner.report(run)
    return started


async def resume(service: Service, caller: Caller, run_id: str, limits: RunLimits | None) -> Started:
    started = await _steered(service, caller, run_id)
    if not service.can_advance(started):
        remedy = f"resume the run above it, {started.parent}" if started.parent else "resume it where it was started"
        raise Conflict(f"This service cannot advance run {run_id}; {remedy}.")
    changes = _no_higher(limits, service.runner.engines[started.agent].limits)
    deadline = time.monotonic() + _HELD_SECONDS
    while (status := (run := await shown(service, started)).status) in ("stopped", "failed"):
        if not can_be_resumed(run):
            raise Conflict(f"Run {run_id} cannot be resumed. {advice(run)}")
        try:
            with service.admitting():
                await _reopen(service, caller, run_id, changes)
                await service.scheduler.schedule(run_id, started.agent)
            return started
        except Conflict:  # Another resume or a cancel holds it, and may well leave it stopped.
            if time.monotonic() >= deadline:
                raise
            await asyncio.sleep(0.05)
    if status == "waiting":
        raise Conflict(f"Run {run_id} waits for a decision, and goes on by itself once it has one.")
    if status == "running" and changes:
        raise Conflict(f"Run {run_id} is running, so its limits cannot be changed now.")
    return started


async def _reopen(service: Service, caller: Caller, run_id: str, limits: Json) -> None:
    """It is then as a run that was interrupted, which no crash makes the service forget."""
    async with open_journal(service.runner.writer, run_id) as journal:
        await journal.claim()
        if journal.state.status == "done":
            return
        # Looked at while we hold the run, so that no cancel can slip in before the entry that would undo it.
        if not caller.may("admin") and await service.read(_cancellers, service.store, run_id) - {caller.name}:
            raise HTTPException(403, f"Run {run_id} was cancelled by someone else; only an admin can resume it.")
        journal.resume(Resumed(at=time.time(), limits=limits))
        await journal.commit(durable=True, release=True)


def _cancellers(store: Store, run_id: str) -> set[str]:
    """All who have cancelled the run since it last went on, even if another was first."""
    stored = store.load(run_id)
    since = takewhile(lambda entry: not isinstance(entry, Resumed), reversed([*stored.entries, *stored.inbox.values()]))
    return {entry.by for entry in since if isinstance(entry, Cancelled) and not entry.child}


async def _repeat(service: Service, engine: Engine, task: StartOptions, occasion: AdvanceOptions) -> Accepted:
    assert task.run_id
    first = await service.read(started_of, service.store, task.run_id)
    # Checked here, since the engine would start the task if the first run were pruned at this moment.
    if first.owner == task.owner and (first.base and first.base.run_id) == task.after:
        with suppress(Conflict):
            return _accepted(await engine.start(task, occasion, same_context=True))
    raise Conflict("This Idempotency-Key was used for another request.")


def _accepted(run: Run[Any]) -> Accepted:
    return Accepted(run.id, served.as_shown(run).status)


async def _exists(service: Service, run_id: str) -> bool:
    with suppress(NotFound):
        await service.read(service.store.inbox, run_id)
        return True
    return False


async def _check_after(service: Service, caller: Caller, run_id: str) -> None:
    started, _ = await journal_of(service, caller, run_id)
    if started.owner != caller.name:
        raise HTTPException(403, f"Run {run_id} is someone else's; `after` must be your own.")
    if started.kind != "agent":
        raise Conflict(f"{run_id} is a {started.kind}, which has no conversation.")
    if (status := (await shown(service, started)).status) in ("running", "waiting"):
        raise Conflict(f"Run {run_id} is {status}; wait for it to end, or cancel it, before you continue from it.")


async def _steered(service: Service, caller: Caller, run_id: str) -> Started:
    started, _ = await journal_of(service, caller, run_id)
    if not caller.steers(started.owner):
        raise HTTPException(403, "That needs the role admin, or the role start and a run of your own.")
    return started


def _no_higher(asked: RunLimits | None, own: Limits) -> Json:
    changes: Json = msgspec.to_builtins(asked or RunLimits())
    for name, value in changes.items():
        if (most := getattr(own, name)) is not None and value > most:
            raise HTTPException(403, f"limits.{name} may be at most {most:g}, which is the agent's own limit.")
    return changes
