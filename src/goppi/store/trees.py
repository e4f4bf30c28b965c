"""Reading a run together with the runs below it.

A parent's journal has only what the parent last recorded about each child. The children's own journals may be newer.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from goppi.core.entries import Started, Tallied
from goppi.core.errors import NotFound, SetupError
from goppi.core.run import Call, Run
from goppi.core.state import State
from goppi.store.base import Store


def load_run(store: Store, run_id: str, parse: Callable[[str], Any] | None = None) -> Run[Any]:
    stored = store.load(run_id)
    state = stored.state()
    checked = partial(_parse_stored, parse, run_id) if parse else None
    return state.snapshot(checked, abandoned=not stored.is_claimed, below=catch_up(store, state))


def _parse_stored(parse: Callable[[str], Any], run_id: str, text: str) -> Any:
    try:
        return parse(text)
    except Exception as error:
        raise SetupError(f"Run {run_id} has an answer of another output type; read its `text` instead.") from error


def started_of(store: Store, run_id: str) -> Started:
    """A run's first entry, without reading the rest of its journal."""
    (started,) = store.entries(run_id, 0, 1)
    assert isinstance(started, Started)
    return started


def runs_in(store: Store, run_id: str) -> Iterator[Run[Any]]:
    """The run, and then every run below it, depth first."""
    run = load_run(store, run_id)
    yield run
    for child in run.children:
        with suppress(NotFound):
            yield from runs_in(store, child)


def look_below(
    store: Store, state: State, children: Iterable[str], now: float
) -> tuple[list[Tallied], dict[str, list[Call]]]:
    """An up-to-date tally for each of these children, and the pending calls in each child's tree."""
    tallies = []
    pending = {}
    for child in _states(store, children):
        below = catch_up(store, child)
        tallies.append(child.tally(now, with_effects=state.started.kind == "agent"))
        if calls := pending_in(child, below):
            pending[child.started.run_id] = calls
    return tallies, pending


def pending_in(child: State, below: list[Call]) -> list[Call]:
    """A child's own pending calls, marked with its id, and then those from `below` it."""
    if child.ended and child.ended.reason == "cancelled":
        return []
    own = [call for call in child.calls.values() if call.needs]
    return [msgspec.structs.replace(call, run_id=child.started.run_id) for call in own] + below


def walk(store: Store, state: State) -> Iterator[State]:
    """The run, and then every unfinished run below it."""
    yield state
    for child in _states(store, state.children.unfinished):
        yield from walk(store, child)


def catch_up(store: Store, state: State) -> list[Call]:
    """Bring the state up to date with its children, and give their pending calls."""
    tallies, pending = look_below(store, state, state.children.unfinished, state.last_at)
    for tally in tallies:
        state.apply(tally)
    return [call for calls in pending.values() for call in calls]


def _states(store: Store, children: Iterable[str]) -> Iterator[State]:
    for child in list(children):
        with suppress(NotFound):  # The process may have ended after it recorded the child and before it started it.
            yield store.load(child).state()
