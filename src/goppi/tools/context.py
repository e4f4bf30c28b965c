"""The `Context` that a tool receives, and the errors of a call."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

evaluating: ContextVar[bool] = ContextVar("goppi_evaluating", default=False)


@dataclass(frozen=True)
class Context[Deps = Any]:
    """Facts about the run. A tool receives them through a parameter of this type, which the model does not see.

    Pass `idempotency_key` to services that take one: it is the same whenever this call runs again.
    `in_eval` is true in an eval, where a hook should skip its own side effects.
    """

    deps: Deps = field(repr=False)
    run_id: str
    idempotency_key: str = ""
    owner: str | None = None
    in_eval: bool = field(default_factory=evaluating.get)


class ToolError(Exception):
    """Raise it to give the model this message as an error result."""


class OutcomeUnknown(ToolError):
    """Raise it when a call may or may not have taken effect, as when a connection drops after the request."""


class InvalidArguments(Exception):
    """The arguments do not match the tool's schema."""
