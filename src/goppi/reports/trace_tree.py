"""A run's place among others: the runs above it, those below it, and the calls there that wait for a person."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from goppi.core.errors import NotFound
from goppi.core.run import Call, Run, is_eval
from goppi.core.state import State
from goppi.store.base import Store
from goppi.store.trees import load_run

_MOST_SIBLINGS = 10  # Shown of a child's own children. Its own page has them all.


class Branch(NamedTuple):
    depth: int
    run: Run[Any]
    unlisted: int  # How many of its children are left out.


class Question(NamedTuple):
    state: State  # Of the run that made the call.
    call: Call
    approval_key: str


class Lineage:
    """Remembers the runs that it has read, since the thousands of items of a map share one parent."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._known: dict[str, State] = {}

    def state(self, run_id: str) -> State:
        if run_id not in self._known:
            self._known[run_id] = self.store.load(run_id).state()
        return self._known[run_id]

    def above(self, state: State) -> list[State]:
        """From the root down to the parent."""
        parent = state.started.parent and self.state(state.started.parent)
        return [*self.above(parent), parent] if parent else []

    def continued_by(self, state: State) -> State:
        """A subagent goes on only when the agent above it does."""
        for parent in reversed(self.above(state)):
            if parent.started.kind != "agent":
                break
            state = parent
        return state

    def is_in_eval(self, state: State) -> bool:
        """Such a run never goes on: only the eval has the stubs that stand in for its effects."""
        return any(is_eval(each.started.kind, each.started.agent) for each in [*self.above(state), state])

    def takes_decisions(self, state: State) -> bool:
        """The children of a cancelled run still say that they wait."""
        ends = [each.ended for each in [*self.above(state), state]]
        return not (self.is_in_eval(state) or any(ended and ended.reason == "cancelled" for ended in ends))

    def questions(self, state: State) -> list[Question]:
        """The run's own."""
        calls = [call for call in state.calls.values() if call.needs]
        return [Question(state, call, state.approval_key(call)) for call in calls if self.takes_decisions(state)]


def branches(store: Store, children: Sequence[str], depth: int = 0) -> Iterator[Branch]:
    """These runs, each followed by the first of those below it."""
    for child in children:
        with suppress(NotFound):  # It was announced, and has not begun.
            run = load_run(store, child)
            yield Branch(depth, run, max(0, len(run.children) - _MOST_SIBLINGS))
            yield from branches(store, run.children[:_MOST_SIBLINGS], depth + 1)
