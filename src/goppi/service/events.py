"""A run's stream of server-sent events. `EventReader` derives the events, and this file numbers and sends them.

Events that come from entries are numbered in the order of the journal, so an id means the same in every process and
after every restart. Pieces of text have no id. A reader who joins them, and starts again at each `retry`, has the text
of the next `turn`.
"""

import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any

from msgspec.structs import asdict

from goppi.core.entries import Ended, Entry, RequestFailed, Started
from goppi.core.errors import NotFound, StoreError
from goppi.core.events import EventReader, JournalEvent, RequestEnd, Retry, TurnEnd
from goppi.core.run import Run
from goppi.core.values import Json, encode
from goppi.service import runs
from goppi.service.feed import Delta, Update
from goppi.service.lifecycle import Service
from goppi.service.runner import is_service_run
from goppi.store.trees import started_of

KEEP_ALIVE_SECONDS = 15.0
_UPDATES_PER_WRITE = 100


class EventStream:
    """One response. A slow reader delays only its own task. If the store fails, it ends and can be resumed."""

    def __init__(self, service: Service, started: Started, last_event_id: int) -> None:
        self._service = service
        self._started = started
        self._last_event_id = last_event_id

    async def is_over(self, entries: list[Entry]) -> bool:
        """Whether the run has ended, and the reader has all its events."""
        if not self._last_event_id or not isinstance(entries[-1], Ended):
            return False
        encoder = EventEncoder(self._started.run_id, self._last_event_id)
        encoder.encode(entries)
        return encoder.reader_has_all and _has_ended(await runs.load(self._service, self._started))

    async def frames(self, entries: list[Entry]) -> AsyncIterator[bytes]:
        """The body of the response. `entries` is the journal as the route has read it."""
        service = self._service
        run_id = self._started.run_id
        encoder = EventEncoder(run_id, self._last_event_id)
        updates = list[Update](entries)
        written_at = time.monotonic()
        is_own = is_service_run(run_id)
        must_check_status = not is_own  # Another program's run may be abandoned, and then no entry marks its end.
        with service.runner.feed.following(run_id) as follower, suppress(NotFound, StoreError):
            follower.position = len(entries)
            del entries
            # Entries may have been added since the route read the journal. For a local run, the feed says so.
            if not service.scheduler.has_run(run_id):
                updates += await follower.read()
            while True:
                if updates and not is_own:  # An id that the service made can never go to another owner.
                    runs.check_is_same_run(self._started, await service.read(started_of, service.store, run_id))
                for start in range(0, len(updates), _UPDATES_PER_WRITE):
                    if frames := encoder.encode(updates[start : start + _UPDATES_PER_WRITE]):
                        yield frames
                        written_at = time.monotonic()

                if must_check_status or (updates and encoder.ended):
                    run, length = await runs.load_with_length(service, self._started)
                    is_behind = follower.position < length
                    # A reader who has had the `end` of a waiting run stays until the run goes on.
                    has_new_end = _has_ended(run) or (run.status == "waiting" and not encoder.reader_has_all)
                    if has_new_end and not is_behind:
                        yield encoder.end(runs.as_json(run))
                        return
                    del run  # It has the prompt, which must not stay in memory during the wait.
                    if is_behind:
                        updates = await follower.read()
                        must_check_status = True
                        continue

                if service.drained:
                    return
                updates = await follower.next(KEEP_ALIVE_SECONDS, is_local=service.scheduler.has_run(run_id))
                must_check_status = time.monotonic() - written_at >= KEEP_ALIVE_SECONDS
                if must_check_status:
                    yield b": keep-alive\n\n"
                    written_at = time.monotonic()


def _has_ended(run: Run[Any]) -> bool:
    return run.status not in ("running", "waiting")


class EventEncoder:
    """Turns a run's entries and live text into frames. It leaves out the events up to `last_event_id`."""

    def __init__(self, run_id: str, last_event_id: int) -> None:
        # This is the last entry, if that is an `Ended`. It becomes `pause` if another entry follows, and else `end`.
        self.ended: Ended | None = None
        self._reader = EventReader(run_id)
        self._last_event_id = last_event_id
        self._event_id = 0
        self._frames: list[bytes] = []
        self._offsets = {"text": 0, "thinking": 0}  # How many characters of the reply in progress have been sent.
        self._may_have_old_text = last_event_id > 0  # A reader who reconnects may have a part of the next turn's text.

    @property
    def reader_has_all(self) -> bool:
        """Whether the reader got every event so far, and any `end`, on an earlier connection."""
        return self._event_id + bool(self.ended) <= self._last_event_id

    def encode(self, updates: Iterable[Update]) -> bytes:
        for kind, group in groupby(updates, lambda update: update.kind if isinstance(update, Delta) else None):
            text = ""  # Neighbouring pieces of one kind share a frame.
            for update in group:
                if not isinstance(update, Delta):
                    self._add_entry(update)
                elif update.offset == self._offsets[update.kind]:  # After a gap, the text waits for the whole turn.
                    self._offsets[update.kind] += len(update.text)
                    text += update.text
            if kind:
                self._add_text(kind, text, self._reader.turn + 1)
        return self._take_frames()

    def end(self, run: Json) -> bytes:
        if self.ended:
            self._add_numbered("end", {"run": run})
        else:  # The run's process died. No entry marks that, so the event has no id.
            self._frames.append(self._frame("end", {"run": run}))
        return self._take_frames()

    def _add_entry(self, entry: Entry) -> None:
        if self.ended:
            self._add_numbered("pause", {"status": self.ended.status, "reason": self.ended.reason})
        self.ended = entry if isinstance(entry, Ended) else None
        for event in self._reader.events_of(entry):
            self._add_event(event)

    def _add_event(self, event: JournalEvent) -> None:
        match event:
            case TurnEnd():
                self._add_text("text", event.text[self._offsets["text"] :], event.turn)
                self._offsets = {"text": 0, "thinking": 0}
                self._add_numbered("turn", asdict(event) | {"usage": asdict(event.usage)})  # This keeps the zeros.
            case RequestEnd(end=RequestFailed(error=error)):
                self._offsets = {"text": 0, "thinking": 0}
                self._add_numbered("retry", {"turn": event.turn, "reason": error})
            case RequestEnd():
                pass
            case Retry():
                self._add_numbered("retry", {"turn": event.turn, "reason": event.reason})
            case _:
                self._add_numbered(event.type, asdict(event))

    def _add_text(self, kind: str, text: str, turn: int) -> None:
        if not text or self._event_id < self._last_event_id:
            return
        if self._may_have_old_text:
            self._may_have_old_text = False
            self._frames.append(self._frame("retry", {"turn": turn, "reason": "reconnected"}))
        self._frames.append(self._frame(kind, {"text": text, "turn": turn}))

    def _add_numbered(self, kind: str, fields: Json) -> None:
        self._event_id += 1
        if self._event_id > self._last_event_id:
            self._may_have_old_text = False
            self._frames.append(b"id: %d\n" % self._event_id + self._frame(kind, fields))

    def _frame(self, kind: str, fields: Json) -> bytes:
        data = encode({"type": kind, "run_id": self._reader.run_id, **fields})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)

    def _take_frames(self) -> bytes:
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames
