"""Two runs side by side, and the first turn where they part."""

import difflib
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import msgspec

from goppi.core.entries import Started
from goppi.core.errors import SetupError
from goppi.core.run import Turn
from goppi.core.state import State
from goppi.core.values import describe
from goppi.reports.trace_requests import setup_of
from goppi.store.base import Store, Stored

_MOST_LINES = 500  # Of one side of a diff, whose time can grow with their square.
_AROUND = 2  # Lines.


class Placed(NamedTuple):
    run_id: str
    turn: Turn


class Pair(NamedTuple):
    left: Placed | None
    right: Placed | None
    difference: str | None  # In what was done. A model rarely words a thing the same way twice.

    @property
    def worded_differently(self) -> bool:
        return bool(self.left and self.right and self.left.turn.text != self.right.turn.text)


@dataclass(frozen=True)
class Comparison:
    given: dict[str, list[str]]  # A diff for each thing that the runs were given, where it differs.
    pairs: list[Pair]
    parting: int | None  # An index of `pairs`.
    parting_diff: list[str]


def compare(store: Store, left: Stored, right: Stored) -> Comparison:
    """Turns that a run inherits count as its first, so that a fork lines up with its source."""
    for started in (left.started, right.started):
        if started.kind != "agent":
            raise SetupError(f"The {started.kind} {started.run_id} has no turns; compare two of its children.")
    (left_state, left_turns), (right_state, right_turns) = _conversation(left), _conversation(right)
    old, new = _given(store, left_state), _given(store, right_state)
    given = {name: diff(old[name], new[name]) for name in old if old[name] != new[name]}
    pairs = [Pair(a, b, _difference(a, b)) for a, b in zip_longest(left_turns, right_turns)]
    parting = next((index for index, pair in enumerate(pairs) if pair.difference), None)
    lines = []
    if parting is not None and (a := pairs[parting].left) and (b := pairs[parting].right):
        lines = diff(*(_deeds(placed.turn)[str(pairs[parting].difference)] for placed in (a, b)))
    return Comparison(given, pairs, parting, lines)


def diff(old: str, new: str) -> list[str]:
    """Unified, from just before the first line that differs."""
    a, b = old.split("\n"), new.split("\n")
    same = next((index for index, (x, y) in enumerate(zip_longest(a, b)) if x != y), 0)
    window = slice(start := max(0, same - _AROUND), start + _MOST_LINES)
    lines = list(difflib.unified_diff(a[window], b[window], n=_AROUND, lineterm=""))[3:]
    return ["…" if line.startswith("@@") else line for line in lines] + ["…"] * (max(len(a), len(b)) > window.stop)


def pretty(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()


def _conversation(stored: Stored) -> tuple[State, list[Placed]]:
    state, runs = State(), []
    for entry in [*stored.inherited, *stored.entries]:
        state.apply(entry)
        if isinstance(entry, Started):
            runs.append((entry.run_id, state.turns))
    return state, [Placed(run_id, turn) for run_id, turns in runs for turn in turns]


def _given(store: Store, state: State) -> dict[str, str]:
    setup = setup_of(store, state)
    return {
        "model": setup.model,
        "system prompt": describe(setup.system),
        "tools": pretty(setup.tools),
        "request fields": pretty({"max_tokens": setup.max_tokens, **setup.fields}),
        "context": state.started.context or "",
        "prompt": describe(state.prompt),
    }


def _deeds(turn: Turn) -> dict[str, str]:
    """In the order in which one causes the next. Ids are left out, since no two runs share them."""
    arguments = [msgspec.to_builtins(call.input, order="sorted") for call in turn.calls]
    return {
        "the tools called": "\n".join(call.name for call in turn.calls),
        "the arguments": "\n".join(map(pretty, arguments)),
        "the results": "\n".join(f"{call.name} {call.outcome or 'open'}:\n{call.text}" for call in turn.calls),
        "the stop reason": turn.stop_reason,
        "the answer": "" if turn.calls else turn.text,
    }


def _difference(left: Placed | None, right: Placed | None) -> str | None:
    if not (left and right):
        return "only one run has this turn"
    theirs = _deeds(right.turn)
    return next((name for name, ours in _deeds(left.turn).items() if ours != theirs[name]), None)
