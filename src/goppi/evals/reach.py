"""The agents that an agent's tools and hooks may run, as far as their code shows."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from goppi.agent import Agent, config_of


def agents_in_reach(agents: Iterable[Agent[Any]]) -> list[Agent[Any]]:
    """Those that the code names: directly, through the functions that it calls, or as an attribute of `self`."""
    seen: dict[int, Any] = {}
    unread: list[Any] = list(agents)
    while unread:
        if id(value := unread.pop()) not in seen:
            seen[id(value)] = value
            unread += _named_by(value)
    return [value for value in seen.values() if isinstance(value, Agent)]


def _named_by(value: Any) -> list[Any]:
    if isinstance(value, Agent):
        tools = value.tools.values()
        code = [part for tool in tools for part in (tool.function, tool.approval, tool.reconcile)]
        below = [getattr(tool, "agent", None) for tool in tools]
        return [*code, *below, *vars(config_of(value).hooks).values(), config_of(value).options.deps]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in items if callable(item) or isinstance(item, Agent)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, getattr(value.__self__, "__dict__", None)]
    if inspect.ismodule(value):
        return [item for item in vars(value).values() if type(item) is Agent]
    if inspect.isfunction(value):
        with suppress(ValueError):  # It names a variable that has no value yet.
            names = inspect.getclosurevars(value)
            return [*names.nonlocals.values(), *names.globals.values(), inspect.getmodule(value)]
    return []
