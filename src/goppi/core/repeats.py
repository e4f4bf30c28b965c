"""The duplicate guard: when a repeated call needs approval, is held, or stops the run as a loop."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from goppi.core import model_texts
from goppi.core.entries import CallFinished
from goppi.core.values import Content, Effect, describe

MAX_UNCHANGED = 4  # The run stops when one read gives the same result in this many turns, with no other news.
# A model that waits between its reads is polling, and not looping. The wait is a slow tool, or a long silence.
SLOW_TOOL_SECONDS = 10
SILENCE_SECONDS = 45
_QUOTED_CHARACTERS = 2_000  # The model has the whole result in its history already.


@dataclass(slots=True)
class LastWrite:
    key: str
    result: Content
    stage: Literal["ran", "held", "ran_twice"]
    turn: int  # The turn in which it reached that stage.


class Repeats:
    """A call is known by its `key`, a digest of the tool's name and the arguments."""

    def __init__(self) -> None:
        self.last_write: LastWrite | None = None
        self.effects: set[str] = set()  # The calls of this conversation that are not reads and have started.
        self.unknown: dict[str, str | None] = {}  # Those whose outcome is unknown, with their idempotency keys.
        self.forked_effects: frozenset[str] = frozenset()  # The calls that the source of a fork has made.
        self.stuck = False
        self._results: dict[str, Content] = {}
        self._unchanged_in: dict[str, set[int]] = {}
        self._last_result_at: float | None = None

    def needs_approval(self, key: str, effect: Effect, *, idempotent: bool, earlier_keys: Container[str]) -> bool:
        """Whether a call that is not a read may already have taken effect, so that a person must allow it again.

        `earlier_keys` names the open calls in front of this one in its reply.
        """
        if effect == "irreversible":
            return key in self.effects or key in earlier_keys
        return key in self.forked_effects or (key in self.unknown and not idempotent)

    def reason_to_hold(self, key: str, turn: int) -> str | None:
        """A write that is the same as the last write is held once. It runs if the model then asks for it again."""
        last = self.last_write
        if last is None or last.key != key:
            return None
        if last.stage == "ran_twice":
            return model_texts.STUCK
        # A third identical call in the same reply was written before the model saw that the second was held.
        if last.stage == "ran" or last.turn == turn:
            return model_texts.HELD.format(result=describe(last.result)[:_QUOTED_CHARACTERS])
        return None

    def has_paused(self, now: float, tool_seconds: float) -> bool:
        silence = 0 if self._last_result_at is None else now - self._last_result_at
        return tool_seconds >= SLOW_TOOL_SECONDS or silence >= SILENCE_SECONDS

    def is_unchanged(self, key: str, result: Content) -> bool:
        return self._results.get(key) == result

    def observe(self, key: str, entry: CallFinished, turn: int, idempotency_key: str | None) -> None:
        self._last_result_at = entry.at
        if entry.after_pause:
            self.give_another_chance()
            self._results.clear()
        if entry.outcome == "unknown":
            self.unknown[key] = idempotency_key
        elif entry.outcome in ("ok", "error"):
            self.unknown.pop(key, None)
        if entry.repeatable:
            self._observe_read(key, entry.content, turn)
        elif entry.outcome == "held":
            self._observe_hold(turn)
        if entry.effect != "read" and entry.outcome in ("ok", "error", "unknown"):
            self._observe_write(key, entry, turn)

    def give_another_chance(self) -> None:
        self.stuck = False
        self._unchanged_in.clear()

    def begin_run(self) -> None:
        """A new message from the user may ask for the same thing again, so only past effects are remembered."""
        self.give_another_chance()
        self.last_write = None
        self._last_result_at = None
        self._results.clear()

    def _observe_read(self, key: str, result: Content, turn: int) -> None:
        if self.is_unchanged(key, result):
            turns = self._unchanged_in.setdefault(key, set())
            turns.add(turn)
            self.stuck |= len(turns) >= MAX_UNCHANGED
        else:
            self._results[key] = result
            self.give_another_chance()

    def _observe_hold(self, turn: int) -> None:
        last = self.last_write
        if last and last.stage == "ran":
            last.stage = "held"
            last.turn = turn
        elif last and last.stage == "ran_twice":
            self.stuck = True

    def _observe_write(self, key: str, entry: CallFinished, turn: int) -> None:
        last = self.last_write
        again = last is not None and last.key == key and last.result == entry.content
        self.last_write = LastWrite(key=key, result=entry.content, stage="ran_twice" if again else "ran", turn=turn)
        if not again and not entry.repeatable:
            self.give_another_chance()
