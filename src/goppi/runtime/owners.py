"""Whom the code that is running now works for. A run that this code starts has the same owner."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from goppi.runtime.scope import Scope, current_scope
from goppi.runtime.threads import call_user

# While a `deps` factory runs: the scope in which it was called, and the owner that it was given.
_factory: ContextVar[tuple[Scope | None, str | None] | None] = ContextVar("goppi_deps_factory", default=None)


def current_owner() -> str | None:
    """The owner of the run whose tool, hook or `deps` factory is calling, if there is one."""
    scope = current_scope.get()
    factory = _factory.get()
    if factory and factory[0] is scope:  # Otherwise a run has begun inside the factory, and that run is calling.
        return factory[1]
    return scope.state.started.owner if scope else None


async def call_factory(make_deps: Callable[[str | None], Any], owner: str | None) -> Any:
    """A `deps` factory is called before its run has a scope, so the owner is kept here in the meantime."""
    outer = _factory.set((current_scope.get(), owner))
    try:
        return await call_user(make_deps, owner)
    finally:
        _factory.reset(outer)
