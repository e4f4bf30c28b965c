"""Runs as a caller sees them."""

from contextlib import suppress
from itertools import islice
from typing import Any

from fastapi import HTTPException
from msgspec.structs import replace
from pydantic_core import to_jsonable_python

from goppi.core.entries import Entry, Started
from goppi.core.errors import NotFound
from goppi.core.run import Run
from goppi.core.values import Json
from goppi.service import served
from goppi.service.access import Caller
from goppi.service.schemas import Page
from goppi.service.service import Service
from goppi.store import trees


async def journal_of(service: Service, caller: Caller, run_id: str) -> tuple[Started, list[Entry]]:
    """Someone else's run is answered exactly as one that does not exist.

    The prompt is left out: it may be large, and a request that waits for a queued run would keep it in memory.
    """

    def read() -> tuple[Started, list[Entry]]:
        started, *later = service.store.entries(run_id)
        assert isinstance(started, Started)
        started = replace(started, prompt=[], context=None)
        return started, [started, *later]

    with suppress(NotFound):
        started, entries = await service.read(read)
        if caller.sees(started.owner):
            return started, entries
    raise HTTPException(404, f"There is no run {run_id!r:.200}.")


def check_is_same_run(allowed: Started, found: Started) -> None:
    """Once a run is pruned, its id can go to another owner's run, while a request for the first still lasts."""
    if (found.at, found.owner) != (allowed.at, allowed.owner):
        raise NotFound(f"Run {allowed.run_id} has been deleted.")


async def shown(service: Service, started: Started) -> Run[Any]:
    return (await shown_with_length(service, started))[0]


async def shown_with_length(service: Service, started: Started) -> tuple[Run[Any], int]:
    """The run, and how many entries of its journal that is after."""
    store, engine = service.store, service.runner.engines.get(started.agent)
    output, scheduled = engine and engine.definition.output, service.scheduler.has(started.run_id)

    def load() -> tuple[Run[Any], int]:
        stored = store.load(started.run_id)
        check_is_same_run(started, stored.started)
        state = stored.state()
        below = trees.catch_up(store, state)
        run = state.snapshot(output.parse if output else None, abandoned=not stored.is_claimed, below=below)
        return served.as_shown(run, scheduled=scheduled), len(stored.entries)

    return await service.read(load)


def as_json(run: Run[Any]) -> Json:
    output = None
    with suppress(Exception):  # It is not done, or the agent's type has changed since. `text` has the answer still.
        output = to_jsonable_python(run.output)
    return run.to_dict() | {"output": output}


async def page(service: Service, caller: Caller, limit: int, status: str | None, **filters: Any) -> Page:
    if filters["before"] is not None:
        await journal_of(service, caller, filters["before"])
    if not caller.sees_all:
        if filters["owner"] not in (None, caller.name):
            return Page([], None)
        filters["owner"] = caller.name

    def read() -> Page:
        stored = service.store.runs(status=None if status == "running" else status, **filters)
        runs = list(islice((run for run in map(served.as_shown, stored) if status in (None, run.status)), limit + 1))
        return Page(runs[:limit], runs[limit - 1].id if len(runs) > limit else None)

    return await service.read(read)
