"""Hooks: the user's code before and after each run, turn and tool call."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

from goppi.core.errors import SetupError
from goppi.core.run import Call, Run, Turn
from goppi.core.values import Content
from goppi.runtime.threads import call_user
from goppi.tools.context import Context

log = logging.getLogger("goppi")


class Deny(Exception):
    """Raise it in a `before_` hook or in `after_model` to refuse, with a reason."""


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """Functions, sync or async. Any object with methods of these names works too.

    The `before_` hooks are guards: any exception denies, and only the message of a `Deny` reaches
    the model. An exception in `after_tool` withholds the result. `Deny` in `after_model` stops the run.
    Any other exception in `after_model` or `after_run` is logged.
    """

    before_run: Callable[[Context, Run[Any]], Any] | None = None  # It is also called on each resume.
    after_run: Callable[[Context, Run[Any]], Any] | None = None
    before_model: Callable[[Context, Run[Any]], Any] | None = None
    after_model: Callable[[Context, Turn], Any] | None = None
    before_tool: Callable[[Context, Call], Any] | None = None  # It may return other arguments, as a dict.
    after_tool: Callable[[Context, Call, Content], Any] | None = None  # It may return another result.


class HookChain:
    """All of an agent's hooks, by name and in order."""

    before_run: list[Callable[..., Any]]
    after_run: list[Callable[..., Any]]
    before_model: list[Callable[..., Any]]
    after_model: list[Callable[..., Any]]
    before_tool: list[Callable[..., Any]]
    after_tool: list[Callable[..., Any]]

    def __init__(self, hooks: object) -> None:
        if hooks is None:
            hooks = []
        sources = list(hooks) if isinstance(hooks, Iterable) else [hooks]
        names = [field.name for field in fields(Hooks)]
        for source in sources:
            # A guard that is misspelt would silently guard nothing.
            found = [name for name in dir(source) if name.startswith(("before_", "after_"))]
            if not found or not set(found) <= set(names):
                wrong = ", ".join(sorted(set(found) - set(names))) or repr(source)
                raise SetupError(f"hooks=: {wrong} is not a hook; use Hooks() with any of {', '.join(names)}")
        for name in names:
            setattr(self, name, [hook for source in sources if (hook := getattr(source, name, None))])


def reason_for(error: Exception) -> str:
    if isinstance(error, Deny):
        return str(error)
    log.error("A guard hook raised, which denies", exc_info=error)
    return f"a check failed with {type(error).__name__}"


async def guard(hooks: list[Callable[..., Any]], *args: object) -> str | None:
    """Call hooks until one denies, and return its reason. Any exception is a denial."""
    try:
        for hook in hooks:
            if await call_user(hook, *args) is False:
                raise Deny("a hook returned False")
    except Exception as error:
        return reason_for(error) or "no reason given"
    return None


async def notify(hooks: list[Callable[..., Any]], *args: object) -> str | None:
    """Call every hook, and return the reason of the first that raises `Deny`. Other exceptions are only logged."""
    reason = None
    for hook in hooks:
        try:
            await call_user(hook, *args)
        except Deny as denial:
            reason = reason or str(denial) or "no reason given"
        except Exception:
            log.exception("A hook raised; the run goes on")
    return reason
