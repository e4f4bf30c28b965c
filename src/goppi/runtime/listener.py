"""Telling a live run's events to `on_event`."""

import inspect
import logging
from collections.abc import Callable

from msgspec.structs import replace

from goppi.core import events
from goppi.core.entries import Entry
from goppi.core.errors import SetupError
from goppi.core.events import Event, EventReader
from goppi.core.state import State
from goppi.core.values import copied

log = logging.getLogger("goppi")
OnEvent = Callable[[Event], object]


def check_listener(on_event: OnEvent | None) -> None:
    if inspect.iscoroutinefunction(on_event):
        raise SetupError("on_event= takes a plain function; for async code use `async for ... in astream()`")


def tell(on_event: OnEvent | None, event: Event) -> None:
    if on_event is not None:
        try:
            on_event(event)
        except Exception:
            log.exception("on_event raised; the run goes on")


class Listener:
    """The journal gives it each new entry. The entry's events are told once the entry is stored."""

    def __init__(self, on_event: OnEvent, state: State) -> None:
        self._on_event = on_event
        self._reader = EventReader.after(state)
        self._untold: list[Event] = []

    def recorded(self, entry: Entry) -> None:
        """`Start` and `ToolCall` are left out here, because the run tells them at the moment when they happen."""
        for event in self._reader.events_of(entry):
            if isinstance(event, events.TurnEnd | events.Retry | events.Compaction):
                self._untold.append(event)
            elif isinstance(event, events.ToolResult):
                self._untold.append(replace(event, result=copied(event.result)))
                # A read's result is stored with the next request, which may first have to wait for the rate limits.
                self.flush()

    def flush(self) -> None:
        untold, self._untold = self._untold, []
        for event in untold:
            tell(self._on_event, event)
