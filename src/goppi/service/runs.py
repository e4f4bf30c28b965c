"""What callers do with runs: read, start, decide, cancel and resume them.

Each change is stored first. Only then is the run scheduled and the caller told.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, Literal

import msgspec
from fastapi import HTTPException
from pydantic_core import to_jsonable_python

from goppi.core.entries import Cancelled, Ended, Entry, Resumed, Started, Status
from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.core.limits import Limits
from goppi.core.run import Run, advice, can_be_resumed
from goppi.core.state import INTERRUPTED
from goppi.core.values import Json
from goppi.runtime import control
from goppi.runtime.engine import AdvanceOptions, Engine, StartOptions
from goppi.runtime.journal import open_journal
from goppi.runtime.threads import in_thread
from goppi.service.auth import Caller
from goppi.service.bodies import Accepted, Decision, NewRun, Page, RunLimits, Settlement
from goppi.service.lifecycle import Service
from goppi.service.runner import is_service_run, new_run_id
from goppi.store import trees
from goppi.store.base import RunRow, Store
from goppi.tools.context import ToolError
from goppi.tools.prompt import prompt_blocks

type Verdict = Literal["approved", "denied", "settled"]
_CLAIM_SECONDS = 5  # How long a resume waits for another holder to release the run.


# Reading.


async def find(service: Service, caller: Caller, run_id: str) -> Started:
    """The first entry of a run that the caller may see, without its prompt."""
    started, _ = await read_journal(service, caller, run_id, end=1)
    return started


async def read_journal(
    service: Service, caller: Caller, run_id: str, end: int | None = None
) -> tuple[Started, list[Entry]]:
    """A run that the caller may not see gets the same 404 as one that does not exist.

    The prompt is left out. It may be large, and a request that waits for a queued run would keep it in memory.
    """

    def read() -> tuple[Started, list[Entry]]:
        started, *later = service.store.entries(run_id, 0, end)
        assert isinstance(started, Started)
        started = msgspec.structs.replace(started, prompt=[], context=None)
        return started, [started, *later]

    with suppress(NotFound):
        started, entries = await service.read(read)
        if caller.sees(started.owner):
            return started, entries
    raise HTTPException(404, f"There is no run {run_id!r:.200}.")


def check_is_same_run(allowed: Started, found: Started) -> None:
    """During a long request, the run may be pruned and its id may be given to another owner's run."""
    if (found.at, found.owner) != (allowed.at, allowed.owner):
        raise NotFound(f"Run {allowed.run_id} has been deleted.")


async def load(service: Service, started: Started) -> Run[Any]:
    run, _ = await load_with_length(service, started)
    return run


async def load_with_length(service: Service, started: Started) -> tuple[Run[Any], int]:
    """The run as callers see it, and the length of the journal from which it was made."""
    engine = service.runner.engines.get(started.agent)
    output = engine.definition.output if engine else None
    is_scheduled = is_service_run(started.run_id) or service.scheduler.has_run(started.run_id)

    def read() -> tuple[Run[Any], int]:
        stored = service.store.load(started.run_id)
        check_is_same_run(started, stored.started)
        state = stored.state()
        pending_below = trees.catch_up(service.store, state)
        run = state.snapshot(output.parse if output else None, abandoned=not stored.is_claimed, below=pending_below)
        return _queued_as_running(run) if is_scheduled else run, len(stored.entries)

    return await service.read(read)


def _queued_as_running(run: Run[Any]) -> Run[Any]:
    """In the store, a queued run is interrupted, or is waiting with all its calls decided. To callers it is running."""
    if run.reason == INTERRUPTED.reason or (run.status == "waiting" and not run.pending):
        return replace(run, status="running", reason=None, detail=None)
    return run


def as_listed(row: RunRow) -> RunRow:
    """The list shows a queued run as running, too."""
    if row.reason == INTERRUPTED.reason and is_service_run(row.id):
        return msgspec.structs.replace(row, status="running", reason=None)
    return row


def as_json(run: Run[Any]) -> Json:
    output = None
    # This fails if the run is not done, or if the agent's output type has changed. `text` still has the answer then.
    with suppress(Exception):
        output = to_jsonable_python(run.output)
    return run.to_dict() | {"output": output}


async def page(
    service: Service,
    caller: Caller,
    *,
    agent: str | None,
    owner: str | None,
    status: Status | None,
    before: str | None,
    limit: int,
) -> Page:
    if before is not None:
        await find(service, caller, before)
    if not caller.sees_all:
        if owner not in (None, caller.name):
            return Page([], None)
        owner = caller.name

    def read() -> Page:
        stored_status = None if status == "running" else status  # The store lists queued runs as stopped.
        stored = service.store.runs(agent=agent, owner=owner, status=stored_status, before=before)
        matching = (row for row in map(as_listed, stored) if status in (None, row.status))
        rows = list(islice(matching, limit + 1))
        return Page(rows[:limit], rows[limit - 1].id if len(rows) > limit else None)

    return await service.read(read)


async def wait_for(service: Service, started: Started, seconds: float) -> Run[Any]:
    """The run as soon as it is not running, or as it is when the time is up."""
    deadline = time.monotonic() + seconds
    with service.runner.feed.following(started.run_id, only_releases=True) as follower:
        while True:
            run, follower.position = await load_with_length(service, started)
            if run.status != "running" or service.drained or time.monotonic() >= deadline:
                return run
            del run  # It has the prompt, which must not stay in memory during the wait.
            while not service.drained and (seconds_left := deadline - time.monotonic()) > 0:
                updates = await follower.next(seconds_left, is_local=service.scheduler.has_run(started.run_id))
                if any(isinstance(update, Ended) for update in updates):
                    break


# Starting.


async def start(service: Service, caller: Caller, agent: str, body: NewRun, idempotency_key: str | None) -> Accepted:
    if not (engine := service.runner.engines.get(agent)):
        raise HTTPException(404, f"There is no agent {agent!r:.200}. There are: {', '.join(service.runner.engines)}.")
    # The process that advances the run makes its deps, and fails the run if that raises. Deps are needed here only
    # for `before_run` hooks, which see the prompt before it is stored.
    if not engine.hooks.before_run:
        engine = replace(engine, make_deps=None)
    run_id = new_run_id(caller.name, idempotency_key)
    new = StartOptions(
        prompt=prompt_blocks(msgspec.to_builtins(body.prompt)),
        run_id=run_id,
        after=body.after,
        context=body.context if body.context and body.context.strip() else None,
        owner=caller.name,
    )
    options = AdvanceOptions(limits=_lowered_limits(body.limits, engine.limits), only_store=True)
    # This comes before admission, so that a repeated request gets its run even when the queue is full.
    if idempotency_key is not None and await _exists(service, run_id):
        return await _repeat(service, engine, new, options)
    with service.admitting():
        if body.after is not None:
            await _check_after(service, caller, body.after)
        try:
            async with service.write_slots:
                run = await engine.start_new(new, options)
        except Conflict:
            if not await _exists(service, run_id):
                raise
            return await _repeat(service, engine, new, options)  # A request with the same key came a moment earlier.
        if run.status == "running":
            await service.scheduler.schedule(run_id, agent)
        else:
            service.runner.report(run)
    return Accepted(run.id, _queued_as_running(run).status)


async def _repeat(service: Service, engine: Engine, new: StartOptions, options: AdvanceOptions) -> Accepted:
    """Respond to a request whose idempotency key has a run already."""
    assert new.run_id
    first = await service.read(trees.started_of, service.store, new.run_id)
    first_after = first.base.run_id if first.base else None
    # The engine checks these two as well, but it would start the new run if the first were pruned at this moment.
    if first.owner == new.owner and first_after == new.after:
        with suppress(Conflict):
            run = await engine.start(new, options, same_context=True)
            return Accepted(run.id, _queued_as_running(run).status)
    raise Conflict("This Idempotency-Key was used for another request.")


async def _exists(service: Service, run_id: str) -> bool:
    with suppress(NotFound):
        await service.read(service.store.inbox, run_id)  # Unlike the first entry, the inbox has no large prompt.
        return True
    return False


async def _check_after(service: Service, caller: Caller, run_id: str) -> None:
    started = await find(service, caller, run_id)
    if started.owner != caller.name:
        raise HTTPException(403, f"Run {run_id} is someone else's; `after` must be your own.")
    if started.kind != "agent":
        raise Conflict(f"{run_id} is a {started.kind}, which has no conversation.")
    status = (await load(service, started)).status
    if status in ("running", "waiting"):
        raise Conflict(f"Run {run_id} is {status}; wait for it to end, or cancel it, before you continue from it.")


def _lowered_limits(requested: RunLimits | None, agents_own: Limits) -> Json:
    """The limits that the request changes. Raises 403 if it tries to raise one."""
    changes: Json = msgspec.to_builtins(requested or RunLimits())
    for name, value in changes.items():
        most = getattr(agents_own, name)
        if most is not None and value > most:
            raise HTTPException(403, f"limits.{name} may be at most {most:g}, which is the agent's own limit.")
    return changes


# Deciding, cancelling and resuming.


async def decide(
    service: Service, caller: Caller, run_id: str, call_id: str, verdict: Verdict, body: Decision | Settlement
) -> Started:
    started = await find(service, caller, run_id)
    details = msgspec.structs.asdict(body)
    try:
        await in_thread(control.decide, service.store, run_id, call_id, verdict, by=caller.name, **details)
    except NotFound:
        raise HTTPException(404, f"Run {run_id} has no call {call_id!r:.200}.") from None
    except (SetupError, ToolError) as error:
        raise HTTPException(422, f"The result cannot be given to the model: {error}") from None
    await wake(service, run_id)
    return started


async def wake(service: Service, run_id: str) -> None:
    """Schedule the root of this run's tree, if the service can advance it."""
    started = await service.read(trees.started_of, service.store, run_id)
    if started.parent:
        await wake(service, started.parent)
    elif service.runner.can_advance(started):
        await service.scheduler.schedule(run_id, started.agent)


async def cancel(service: Service, caller: Caller, run_id: str) -> Started:
    started = await _find_to_control(service, caller, run_id)
    before = await service.read(service.store.load, run_id)
    await control.cancel(service.runner.writer, run_id, caller.name)
    if started.parent:
        await wake(service, run_id)
    elif not before.is_claimed:  # No holder will report the ending, so it is reported here.
        run, length = await load_with_length(service, started)
        if run.reason == "cancelled" and length > len(before.entries):
            service.scheduler.withdraw(run_id)
            service.runner.report(run)
    return started


async def resume(service: Service, caller: Caller, run_id: str, limits: RunLimits | None) -> Started:
    started = await _find_to_control(service, caller, run_id)
    if not service.runner.can_advance(started):
        remedy = f"resume its parent, {started.parent}" if started.parent else "resume it where it was started"
        raise Conflict(f"This service cannot advance run {run_id}; {remedy}.")
    changes = _lowered_limits(limits, service.runner.engines[started.agent].limits)
    deadline = time.monotonic() + _CLAIM_SECONDS
    while (run := await load(service, started)).status in ("stopped", "failed"):
        if not can_be_resumed(run):
            raise Conflict(f"Run {run_id} cannot be resumed. {advice(run)}")
        try:
            with service.admitting():
                await _record_resume(service, caller, run_id, changes)
                await service.scheduler.schedule(run_id, started.agent)
            return started
        except Conflict:  # Another resume or a cancel has claimed the run, and may leave it stopped. So try again.
            if time.monotonic() >= deadline:
                raise
            await asyncio.sleep(0.05)
    if run.status == "waiting":
        raise Conflict(f"Run {run_id} waits for a decision, and goes on by itself once it has one.")
    if run.status == "running" and changes:
        raise Conflict(f"Run {run_id} is running, so its limits cannot be changed now.")
    return started


async def _record_resume(service: Service, caller: Caller, run_id: str, limits: Json) -> None:
    """Store `Resumed` and release the run. It is then due, so the service advances it even after a crash."""
    async with open_journal(service.runner.writer, run_id) as journal:
        await journal.claim()
        if journal.state.status == "done":
            return
        # This is checked under the claim. Otherwise a cancel could come after the check, and `Resumed` would undo it.
        if not caller.may("admin") and await service.read(_cancelled_by, service.store, run_id) - {caller.name}:
            raise HTTPException(403, f"Run {run_id} was cancelled by someone else; only an admin can resume it.")
        journal.resume(Resumed(at=time.time(), limits=limits))
        await journal.commit(durable=True, release=True)


def _cancelled_by(store: Store, run_id: str) -> set[str]:
    """Everyone who has cancelled the run since it was last resumed, and not only the first."""
    stored = store.load(run_id)
    newest_first = reversed([*stored.entries, *stored.inbox.values()])
    recent = takewhile(lambda entry: not isinstance(entry, Resumed), newest_first)
    return {entry.by for entry in recent if isinstance(entry, Cancelled) and not entry.child}


async def _find_to_control(service: Service, caller: Caller, run_id: str) -> Started:
    started = await find(service, caller, run_id)
    if not caller.controls(started.owner):
        raise HTTPException(403, "That needs the role admin, or the role start and a run of your own.")
    return started
