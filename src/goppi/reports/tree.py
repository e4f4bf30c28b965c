"""A run's place in its tree: its ancestors, its descendants, and the pending calls that can still be decided."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from goppi.core.errors import NotFound
from goppi.core.run import Call, Run, is_eval
from goppi.core.state import State
from goppi.store.base import Store
from goppi.store.trees import load_run

_MAX_GRANDCHILDREN = 10  # The limit is for each child. The child's own page lists all of its children.


class Branch(NamedTuple):
    depth: int
    run: Run[Any]
    unlisted: int  # How many of the run's children are left out.


class PendingCall(NamedTuple):
    state: State  # The state of the run that made the call.
    call: Call
    approval_key: str


class Lineage:
    """Reads the ancestors of runs. It remembers them, because the thousands of items of a map share one parent."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._states: dict[str, State] = {}

    def state(self, run_id: str) -> State:
        if run_id not in self._states:
            self._states[run_id] = self.store.load(run_id).state()
        return self._states[run_id]

    def from_root(self, state: State) -> list[State]:
        """The run's ancestors, with the root first, and then the run itself."""
        parent = state.started.parent
        return [*self.from_root(self.state(parent)), state] if parent else [state]

    def continued_by(self, state: State) -> State:
        """The run to resume in order to continue this one. A subagent goes on only when its parent does."""
        for parent in reversed(self.from_root(state)[:-1]):
            if parent.started.kind != "agent":
                break
            state = parent
        return state

    def is_in_eval(self, state: State) -> bool:
        """Such a run never goes on, because only the eval has the stubs that replace its effects."""
        return any(is_eval(each.started.kind, each.started.agent) for each in self.from_root(state))

    def takes_decisions(self, state: State) -> bool:
        """The ancestors count too, because the children of a cancelled run still have the status "waiting"."""
        is_cancelled = any(each.ended and each.ended.reason == "cancelled" for each in self.from_root(state))
        return not (is_cancelled or self.is_in_eval(state))

    def pending_calls(self, state: State) -> list[PendingCall]:
        """The calls that a person can decide, without those of the run's children."""
        calls = [call for call in state.open_calls() if call.phase in ("awaiting_approval", "awaiting_settlement")]
        if not calls or not self.takes_decisions(state):
            return []
        return [PendingCall(state, call, state.approval_key(call)) for call in calls]


def branches(store: Store, children: Sequence[str], depth: int = 0) -> Iterator[Branch]:
    """These runs, each followed by the branches of its first few children."""
    for child in children:
        with suppress(NotFound):  # The parent has recorded the child, but the child has not started.
            run = load_run(store, child)
            yield Branch(depth, run, unlisted=max(0, len(run.children) - _MAX_GRANDCHILDREN))
            yield from branches(store, run.children[:_MAX_GRANDCHILDREN], depth + 1)
