"""Two runs side by side, and the first turn in which they do something different."""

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
from goppi.reports.trace import setup_of
from goppi.store.base import Store, Stored

_MAX_DIFF_LINES = 500  # The time that a diff takes can grow with the square of its lines.
_CONTEXT_LINES = 2


class RunTurn(NamedTuple):
    """A turn with the run that took it. For an inherited turn, that is an earlier run."""

    run_id: str
    turn: Turn


class Pair(NamedTuple):
    left: RunTurn | None
    right: RunTurn | None
    difference: str | None  # Different wording does not count, because a model rarely writes the same text twice.

    @property
    def worded_differently(self) -> bool:
        return bool(self.left and self.right and self.left.turn.text != self.right.turn.text)


@dataclass(frozen=True, kw_only=True)
class SideBySide:
    given: dict[str, list[str]]  # A diff for each input that differs, such as the system prompt.
    pairs: list[Pair]
    parting: int | None  # The index of the first pair that differs.
    parting_diff: list[str]


def compare(store: Store, left: Stored, right: Stored) -> SideBySide:
    """The turns that a run inherits count as its first turns, so that a fork lines up with its source."""
    for started in (left.started, right.started):
        if started.kind != "agent":
            raise SetupError(f"The {started.kind} {started.run_id} has no turns; compare two of its children.")
    left_state, left_turns = _conversation(left)
    right_state, right_turns = _conversation(right)
    old = _inputs(store, left_state)
    new = _inputs(store, right_state)
    pairs = [Pair(a, b, _difference(a, b)) for a, b in zip_longest(left_turns, right_turns)]
    parting = next((index for index, pair in enumerate(pairs) if pair.difference), None)
    return SideBySide(
        given={name: diff(old[name], new[name]) for name in old if old[name] != new[name]},
        pairs=pairs,
        parting=parting,
        parting_diff=[] if parting is None else _diff_of(pairs[parting]),
    )


def diff(old: str, new: str) -> list[str]:
    """A unified diff that begins just before the first line that differs. An ellipsis marks what is left out."""
    a = old.split("\n")
    b = new.split("\n")
    first_change = next((index for index, (x, y) in enumerate(zip_longest(a, b)) if x != y), 0)
    start = max(0, first_change - _CONTEXT_LINES)
    stop = start + _MAX_DIFF_LINES
    # The first three lines of the diff are its headers.
    lines = list(difflib.unified_diff(a[start:stop], b[start:stop], n=_CONTEXT_LINES, lineterm=""))[3:]
    lines = ["…" if line.startswith("@@") else line for line in lines]
    if max(len(a), len(b)) > stop:
        lines.append("…")
    return lines


def pretty(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()


def _conversation(stored: Stored) -> tuple[State, list[RunTurn]]:
    state = State()
    runs = []
    for entry in [*stored.inherited, *stored.entries]:
        state.apply(entry)
        if isinstance(entry, Started):  # Each run begins a new list of turns, which its later entries fill.
            runs.append((entry.run_id, state.turns))
    return state, [RunTurn(run_id, turn) for run_id, turns in runs for turn in turns]


def _inputs(store: Store, state: State) -> dict[str, str]:
    setup = setup_of(store, state)
    return {
        "model": setup.model,
        "system prompt": describe(setup.system),
        "tools": pretty(setup.tools),
        "request fields": pretty({"max_tokens": setup.max_tokens, **setup.fields}),
        "context": state.started.context or "",
        "prompt": describe(state.prompt),
    }


def _aspects(turn: Turn) -> dict[str, str]:
    """What is compared of a turn, with causes before their effects. Ids are left out, as no two runs share them."""
    arguments = [msgspec.to_builtins(call.input, order="sorted") for call in turn.calls]
    return {
        "the tools called": "\n".join(call.name for call in turn.calls),
        "the arguments": "\n".join(map(pretty, arguments)),
        "the results": "\n".join(f"{call.name} {call.outcome or 'open'}:\n{call.text}" for call in turn.calls),
        "the stop reason": turn.stop_reason,
        "the answer": "" if turn.calls else turn.text,
    }


def _difference(left: RunTurn | None, right: RunTurn | None) -> str | None:
    """The name of the first aspect that differs."""
    if not (left and right):
        return "only one run has this turn"
    other = _aspects(right.turn)
    return next((name for name, text in _aspects(left.turn).items() if text != other[name]), None)


def _diff_of(pair: Pair) -> list[str]:
    if not (pair.left and pair.right and pair.difference):
        return []
    return diff(_aspects(pair.left.turn)[pair.difference], _aspects(pair.right.turn)[pair.difference])
