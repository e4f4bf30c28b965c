"""A held run: its state, and the entries on their way to the store."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from goppi.core.entries import Entry
from goppi.core.errors import GoppiError
from goppi.core.state import State
from goppi.core.values import encode
from goppi.runtime.threads import in_thread
from goppi.runtime.writer import Writer
from goppi.store.base import Append, Totals, listed_prompt
from goppi.store.charges import charges


class Journal:
    """`record` changes the state at once. Nothing may act on that change until `commit` has returned."""

    def __init__(self, writer: Writer, run_id: str) -> None:
        self.writer, self.store, self.run_id = writer, writer.store, run_id
        self.state = State()
        self.is_claimed = False
        self.token = self.store.new_token()
        self._entries: list[bytes] = []
        self._blobs: dict[str, bytes] = {}
        self._taken: list[str] = []
        self._seen: set[str] = set()
        self._failure: Exception | None = None
        self._on_cancel: Callable[[], object] | None = None
        self._totals = Totals.of(self.state)

    async def claim(self, as_left: State | None = None) -> None:
        """Take over a stored run, with the messages that were left for it. `as_left` spares reading all of it again."""
        self.is_claimed = True  # Already, since a claim that is cancelled here may still be made.
        self.state, inbox = await in_thread(self._claim_and_fold, as_left)
        self._totals = Totals.of(self.state)
        self._take(inbox)

    def record(self, entry: Entry) -> None:
        data = encode(entry)
        self.state.apply(entry)
        self._entries.append(data)

    def attach(self, digest: str, data: bytes) -> None:
        self._blobs[digest] = data

    def watch(self, on_cancel: Callable[[], object]) -> Callable[[], None]:
        """Call `on_cancel`, on this event loop, once `state.cancelled` is set. The returned function ends that."""
        loop = asyncio.get_running_loop()
        looking: asyncio.Task[None] | None = None

        async def look() -> None:
            with suppress(GoppiError):  # The run meets a broken store for itself.
                await self.read_inbox()

        def begin_to_look() -> None:
            # The news may be of a cancel that an earlier holder has already taken, so only the inbox counts.
            nonlocal looking
            if self._on_cancel and (looking is None or looking.done()):
                looking = loop.create_task(look())

        def unwatch() -> None:
            self.writer.unwatch(self.run_id, notify)
            self._on_cancel = None
            if looking:
                looking.cancel()

        self._on_cancel = partial(loop.call_soon, on_cancel)
        notify = partial(loop.call_soon_threadsafe, begin_to_look)
        self.writer.watch(self.run_id, notify)
        return unwatch

    async def read_inbox(self) -> None:
        self._take(await in_thread(self.store.inbox, self.run_id))

    async def commit(self, *, durable: bool = False, release: bool = False) -> None:
        """Afterwards, `state.cancelled` shows any cancel that was posted before the commit."""
        if self._failure:  # Children and renewals commit too, and nothing may follow a gap.
            raise self._failure
        if not self._entries:
            return
        state, totals = self.state, Totals.of(self.state)
        seq = state.length - len(self._entries)
        append = Append(
            self.run_id,
            self.token,
            seq,
            self._entries,
            state.last_at,
            totals if totals != self._totals else None,
            None if seq else (state.started, listed_prompt(state)),
            self._blobs,
            self._taken,
            release,
            durable,
            charges(state) if release else (),
        )
        self._entries, self._blobs, self._taken, self._totals = [], {}, [], totals
        self.is_claimed = True
        try:
            cancel_waits = await self.writer.write(append)
        except Exception as error:
            self._failure = self._failure or error
            raise self._failure from self._failure.__cause__
        self.is_claimed = not release
        if cancel_waits and not release:
            await self.read_inbox()

    async def close(self) -> None:
        self._on_cancel = None  # It refers back to the run, whose memory would wait for the garbage collector.
        self.store.drop_token(self.token)
        if self.is_claimed:
            await in_thread(self.store.release, self.run_id, self.token)

    def _claim_and_fold(self, as_left: State | None) -> tuple[State, dict[str, Entry]]:
        self.store.claim(self.run_id, self.token)
        # Its last entry has a time, which tells it from another run that has had the id since a prune.
        if as_left and (entries := self.store.entries(self.run_id, as_left.length - 1))[:1] == [as_left.ended]:
            for entry in entries[1:]:
                as_left.apply(entry)
            return as_left, self.store.inbox(self.run_id)
        stored = self.store.load(self.run_id)
        return stored.fold(stored.entries), stored.inbox

    def _take(self, inbox: dict[str, Entry]) -> None:
        for key, message in inbox.items():
            if key not in self._seen:
                self._seen.add(key)
                self._taken.append(key)
                self.record(message)
                if self.state.cancelled and self._on_cancel:
                    self._on_cancel()


@asynccontextmanager
async def open_journal(writer: Writer, run_id: str) -> AsyncIterator[Journal]:
    journal = Journal(writer, run_id)
    try:
        yield journal
    finally:
        await journal.close()
