"""How far a run may go."""

from functools import partial
from typing import Any

from goppi.core.errors import SetupError

MIN_TASK_BUDGET = 20_000
_NOT_GIVEN: Any = sentinel("NOT_GIVEN")
_DEFAULTS = {"turns": 25, "usd": 5.0, "seconds": None, "tokens": None}


class Limits:
    """The limits of one run. `None` removes a limit. The defaults are 25 turns and $5.

    `turns`, `usd` and `seconds` are hard. `tokens` is the API's task budget, which the model sees.
    A `Limits` cannot be changed, because agents and runs share it.
    """

    __slots__ = ("_given", "seconds", "tokens", "turns", "usd")
    _given: dict[str, Any]
    turns: int | None
    usd: float | None
    seconds: float | None
    tokens: int | None

    def __init__(
        self,
        turns: int | None = _NOT_GIVEN,
        usd: float | None = _NOT_GIVEN,
        seconds: float | None = _NOT_GIVEN,
        tokens: int | None = _NOT_GIVEN,
    ) -> None:
        values = {"turns": turns, "usd": usd, "seconds": seconds, "tokens": tokens}
        given = {name: value for name, value in values.items() if value is not _NOT_GIVEN}
        object.__setattr__(self, "_given", given)
        for name, value in (_DEFAULTS | given).items():
            whole = name in ("turns", "tokens")
            kinds = (int,) if whole else (int, float)
            if value is not None and not (type(value) in kinds and 0 < value < float("inf")):
                kind = "whole number" if whole else "number"
                raise SetupError(f"Limits({name}={value!r}): give a {kind} above zero, or None for no limit")
            object.__setattr__(self, name, value)
        if self.tokens is not None and self.tokens < MIN_TASK_BUDGET:
            raise SetupError(f"Limits(tokens={self.tokens}): the API's smallest task budget is {MIN_TASK_BUDGET:,}")

    @property
    def given(self) -> dict[str, Any]:
        """The limits that were named, so that `resume(limits=Limits(usd=9))` leaves the other three alone."""
        return dict(self._given)

    def updated(self, changes: dict[str, Any]) -> Limits:
        return Limits(**self._given | changes)

    def to_dict(self) -> dict[str, Any]:
        return _DEFAULTS | self._given

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"Limits cannot be changed; give new ones, as in agent.replace(limits=Limits({name}=...)) "
            f"or agent.resume(run_id, limits=Limits({name}=...))."
        )

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Limits, **self._given), ()

    def __hash__(self) -> int:
        return hash(tuple(self.to_dict().values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Limits) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"Limits(turns={self.turns}, usd={self.usd}, seconds={self.seconds}, tokens={self.tokens})"


def check_limits(limits: object) -> None:
    if not isinstance(limits, Limits | None):
        raise SetupError(f"limits={limits!r:.80}: give a Limits")
