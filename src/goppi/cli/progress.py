"""Live progress on standard error, which leaves standard output to the answer."""

import sys

from goppi.cli.terminal import as_json, one_line, warn, write
from goppi.core.events import Event
from goppi.core.values import describe
from goppi.text.display import harmless


class Progress:
    """The model's text is streamed only to a terminal; a log gets the calls."""

    def __init__(self, notice: str | None = None) -> None:
        self.run_id: str | None = None
        self._notice = notice
        self._shows_text = sys.stderr.isatty()
        self._shown: list[str] = []  # The text since the last line of our own.
        self._mid_line = False

    def __call__(self, event: Event) -> None:
        if event.type == "start":
            if not self.run_id:
                self._line(f"{self._notice}\n" if self._notice else None)
                self._line(f"{event.run_id} is running")
            self.run_id = event.run_id
        elif event.type == "text" and self._shows_text and event.text:
            write(harmless(event.text), sys.stderr)
            self._shown.append(event.text)
            self._mid_line = not event.text.endswith("\n")
        elif event.type == "tool_call":
            self._line(f"  > {one_line(event.name)} {one_line(as_json(event.input), 120)}")
        elif event.type == "tool_result":
            self._line(f"  < {one_line(event.name)} {event.outcome}: {one_line(describe(event.result), 120)}")
        elif event.type == "retry":
            self._line(f"  ! asking again{f' in {event.delay:.1f}s' if event.delay else ''}: {one_line(event.reason)}")
        elif event.type == "compaction":
            self._line("  ! the older part of the conversation is summarised")
        elif event.type in ("turn", "end"):
            self._line(None)

    def has_just_shown(self, text: str) -> bool:
        return "".join(self._shown).endswith(text)

    def _line(self, text: str | None) -> None:
        if self._mid_line:
            warn("")
        self._mid_line = False
        if text:
            warn(text)
            self._shown.clear()
