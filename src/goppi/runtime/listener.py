"""Telling a live run's events to `on_event`."""

import inspect
import logging
from collections.abc import Callable

from msgspec.structs import replace

from goppi.core.entries import Entry
from goppi.core.errors import SetupError
from goppi.core.events import Event, EventReader, Text, Thinking
from goppi.core.state import State
from goppi.core.values import copied

log = logging.getLogger("goppi")
type OnEvent = Callable[[Event], object]
_LISTENER_RAISED = "on_event raised; the run goes on"


def check_listener(on_event: OnEvent | None) -> None:
    if inspect.iscoroutinefunction(on_event):
        raise SetupError("on_event= takes a plain function; for async code use `async for ... in astream()`")


def tell(on_event: OnEvent | None, event: Event) -> None:
    if on_event is not None:
        try:
            on_event(event)
        except Exception:
            log.exception(_LISTENER_RAISED)


def text_callback(on_event: OnEvent, kind: type[Text | Thinking], run_id: str, turn: int) -> Callable[[str], None]:
    """A function that tells one piece of a reply. It does not call `tell`, because a reply has thousands of pieces."""

    def tell_piece(text: str) -> None:
        try:
            on_event(kind(run_id, text, turn))
        except Exception:
            log.exception(_LISTENER_RAISED)

    return tell_piece


class Listener:
    """The journal gives it each new entry. A tool's result is told at once, and other events when they are stored."""

    def __init__(self, on_event: OnEvent, state: State) -> None:
        self._on_event = on_event
        self._reader = EventReader.after(state)
        self._untold: list[Event] = []

    def recorded(self, entry: Entry) -> None:
        """`Start` and `ToolCall` are left out here, because the run tells them at the moment when they happen."""
        for event in self._reader.events_of(entry):
            if event.type == "turn" or event.type == "retry" or event.type == "compaction":
                self._untold.append(event)
            elif event.type == "tool_result":
                self._untold.append(replace(event, result=copied(event.result)))
                # A read's result is stored with the next request, which may first have to wait for the rate limits.
                self.flush()

    def flush(self) -> None:
        untold, self._untold = self._untold, []
        for event in untold:
            tell(self._on_event, event)
