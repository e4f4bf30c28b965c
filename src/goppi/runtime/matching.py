"""How a map or a workflow that runs again recognises the work that it has done."""

import dataclasses
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from goppi.core.errors import SetupError
from goppi.core.values import decode, digest, well_formed
from goppi.runtime.scope import current_scope

_step: "ContextVar[tuple[Keys, str] | None]" = ContextVar("goppi_step", default=None)


class Keys:
    """A key is the same for the same input when the group runs again. Equal inputs are told apart by their order."""

    def __init__(self, run_id: str) -> None:
        self._run_id, self._scope = run_id, current_scope.get()
        self._occurrences: Counter[str] = Counter()
        self._lock = threading.Lock()

    def next(self, *input: object) -> str:
        if (scope := current_scope.get()) and scope is not self._scope:
            # What a run's tool starts is no step: a resumed run makes only some of its calls again, in another order.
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
        """What a step starts is counted apart, since none of it is reached once the step is skipped."""
        outer = _step.set((self, step))
        try:
            yield
        finally:
            _step.reset(outer)


def as_json(value: Any, what: str) -> Any:
    from pydantic_core import PydanticSerializationError, to_json

    try:
        return decode(to_json(well_formed(value), inf_nan_mode="strings"))
    except (PydanticSerializationError, ValueError) as error:
        raise SetupError(f"{what} cannot be stored as JSON: {error}") from None


def as_input(arguments: Any, what: str) -> Any:
    """As JSON that is the same in every process, which the order of a set is not."""
    from pydantic import BaseModel

    def steady(value: Any) -> Any:
        if isinstance(value, Iterator):
            raise SetupError(f"{what} include a {type(value).__name__}, which would be used up; give a list or a path.")
        if isinstance(value, bytes):
            return digest(value)
        if isinstance(value, BaseModel):
            return steady(value.model_dump())
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: steady(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {key: steady(item) for key, item in value.items()}
        if isinstance(value, Set):
            return sorted((as_json(steady(item), what) for item in value), key=digest)
        return [steady(item) for item in value] if isinstance(value, list | tuple) else value

    return as_json(steady(arguments), what)
