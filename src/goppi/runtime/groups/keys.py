"""How a map or a workflow that runs again recognises the work that it has done."""

import dataclasses
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

lazy from pydantic import BaseModel
lazy from pydantic_core import PydanticSerializationError, to_json

from goppi.core.errors import SetupError
from goppi.core.values import decode, digest, well_formed
from goppi.runtime.active_run import current_run

_step: ContextVar[tuple[Keys, str] | None] = ContextVar("goppi_step", default=None)


class Keys:
    """A key is the same for the same input when the group runs again. Equal inputs are told apart by their order."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._outer_run = current_run.get()  # The run whose tool has opened the group, if there is one.
        self._occurrences: Counter[str] = Counter()
        self._lock = threading.Lock()

    def next(self, *input: object) -> str:
        if (run := current_run.get()) and run is not self._outer_run:
            # A tool of one of the group's runs is calling. What it starts is never matched, because a resumed run
            # makes only some of its calls again, and in another order.
            return os.urandom(8).hex()
        keys, step = _step.get() or (None, None)
        same = digest([step, input] if keys is self else input)
        with self._lock:
            self._occurrences[same] += 1
            return digest([same, self._occurrences[same]])[:16]

    def next_id(self, *input: object) -> str:
        return f"{self._run_id}.{self.next(*input)}"

    @contextmanager
    def within(self, step: str) -> Iterator[None]:
        """Runs and steps inside a step are counted separately, because a skipped step reaches none of them."""
        outer = _step.set((self, step))
        try:
            yield
        finally:
            _step.reset(outer)


def as_json(value: Any, what: str) -> Any:
    try:
        return decode(to_json(well_formed(value), inf_nan_mode="strings"))
    except (PydanticSerializationError, ValueError) as error:
        raise SetupError(f"{what} cannot be stored as JSON: {error}") from None


def as_input(arguments: Any, what: str) -> Any:
    """The arguments as JSON that is the same in every process. Sets are sorted, because their order differs."""

    def stable(value: Any) -> Any:
        if isinstance(value, Iterator):
            raise SetupError(f"{what} include a {type(value).__name__}, which would be used up; give a list or a path.")
        if isinstance(value, bytes):
            return digest(value)
        if isinstance(value, BaseModel):
            return stable(value.model_dump())
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: stable(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {key: stable(item) for key, item in value.items()}
        if isinstance(value, Set):
            return sorted((as_json(stable(item), what) for item in value), key=digest)
        return [stable(item) for item in value] if isinstance(value, list | tuple) else value

    return as_json(stable(arguments), what)
