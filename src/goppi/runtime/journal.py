"""The journal of a claimed run: its state, and the entries that are on their way to the store."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from msgspec.structs import replace

from goppi.core.entries import Ended, Entry, Parked, RequestFailed, Resumed
from goppi.core.errors import Conflict, GoppiError
from goppi.core.run import advice
from goppi.core.state import INTERRUPTED, State
from goppi.core.steps import Finish
from goppi.core.values import encode
from goppi.runtime.listener import Listener
from goppi.runtime.threads import in_thread
from goppi.runtime.writer import Writer
from goppi.store.base import Append, Totals, listed_prompt
from goppi.store.charges import charges


class Journal:
    """`record` changes the state at once. Nothing may act on that change until `commit` has returned."""

    def __init__(self, writer: Writer, run_id: str) -> None:
        self.writer = writer
        self.store = writer.store
        self.run_id = run_id
        self.state = State()
        self.is_claimed = False
        self.token = self.store.new_token()
        self.listener: Listener | None = None
        # These three go to the store with the next commit.
        self._entries: list[bytes] = []
        self._blobs: dict[str, bytes] = {}
        self._taken_keys: list[str] = []
        self._seen_keys: set[str] = set()  # The keys of all the inbox messages that have been recorded.
        self._stored_totals = Totals.of(self.state)
        self._failure: Exception | None = None
        self._on_cancel: Callable[[], object] | None = None

    async def claim(self, known: State | None = None) -> None:
        """Become the holder of a stored run, and record the messages in its inbox.

        `known` is the state in which this process last released the run. Then only the later entries are read.
        """
        self.is_claimed = True  # If this task is cancelled below, the thread may still make the claim.
        self.state, inbox = await in_thread(self._claim_and_fold, known)
        self._stored_totals = Totals.of(self.state)
        self._record_messages(inbox)

    def record(self, entry: Entry) -> None:
        data = encode(entry)
        self.state.apply(entry)
        self._entries.append(data)
        if self.listener:
            self.listener.recorded(entry)

    def attach(self, digest: str, data: bytes) -> None:
        """Store a setup or a large result with the next commit."""
        self._blobs[digest] = data

    async def commit(self, *, durable: bool = False, release: bool = False) -> None:
        """Afterwards, `state.cancelled` shows any cancel that was posted before the commit."""
        if self._failure:  # Children and renewals commit too, and no entry may follow one that was lost.
            raise self._failure
        if not self._entries:
            return
        state = self.state
        totals = Totals.of(state)
        seq = state.length - len(self._entries)
        append = Append(
            run_id=self.run_id,
            token=self.token,
            seq=seq,
            entries=self._entries,
            at=state.last_at,
            totals=totals if totals != self._stored_totals else None,
            creates=None if seq else (state.started, listed_prompt(state)),
            blobs=self._blobs,
            taken=self._taken_keys,
            releases=release,
            durable=durable,
            charges=charges(state) if release else (),
        )
        self._entries = []
        self._blobs = {}
        self._taken_keys = []
        self._stored_totals = totals
        self.is_claimed = True
        self.writer.cancels.ensure_polling()
        try:
            has_a_cancel = await self.writer.write(append)
        except Exception as error:
            self._failure = self._failure or error
            raise self._failure from self._failure.__cause__
        self.is_claimed = not release
        if self.listener:
            self.listener.flush()
        if has_a_cancel and not release:
            await self.read_inbox()

    async def close(self) -> None:
        self._on_cancel = None  # It refers back to the run, which would stay in memory until the garbage collector ran.
        self.store.drop_token(self.token)
        if self.is_claimed:
            await in_thread(self.store.release, self.run_id, self.token)

    # Resuming and ending.

    def resume(self, resumed: Resumed) -> None:
        """Let a run that has just been claimed go on."""
        state = self.state
        if (state.ended and state.ended.continued) or (state.started.withheld and not resumed.prompt):
            raise Conflict(f"Run {self.run_id} cannot be resumed. {advice(state.snapshot())}")
        self.record_lost_request()
        if not state.cancelled:  # A cancel that came just as the last holder released the run still counts.
            self.record(resumed)

    def record_lost_request(self) -> None:
        """A request that was in flight when its process died may have cost all that was reserved for it."""
        if asked := self.state.asked:
            error = "the process ended during the request"
            self.record(RequestFailed(at=asked.at, error=error, unconfirmed=asked.reserved))

    def stop_clock(self) -> None:
        """Call this before ending a run whose process may have died, so that the time since then does not count."""
        self.record_lost_request()
        if not self.state.ended:
            self.record(replace(INTERRUPTED, at=self.state.last_at))

    async def end(self, finish: Finish) -> None:
        """Store the end of the run, and release it. An irreversible call with no result is parked for settlement."""
        now = time.time()
        for call in self.state.open_calls():
            if call.phase == "started" and call.effect == "irreversible":
                self.record(
                    Parked(
                        at=now,
                        call=call.id,
                        needs="settlement",
                        effect=call.effect,
                        input=call.input,
                        repeat=call.repeat,
                    )
                )
        self.record(
            Ended(at=now, status=finish.status, reason=finish.reason, detail=finish.detail, continued=finish.continued)
        )
        await self.commit(release=True)

    # The inbox.

    async def read_inbox(self) -> None:
        self._record_messages(await in_thread(self.store.inbox, self.run_id))

    def watch_for_cancel(self, on_cancel: Callable[[], object]) -> Callable[[], None]:
        """Call `on_cancel`, on this event loop, once `state.cancelled` is set. Returns the function that stops this."""
        loop = asyncio.get_running_loop()
        reading: asyncio.Task[None] | None = None

        async def read() -> None:
            with suppress(GoppiError):  # If the store is broken, the run's own next commit reports that.
                await self.read_inbox()

        def start_reading() -> None:
            # The poller may have seen a cancel that an earlier holder has taken since, so only the inbox is trusted.
            nonlocal reading
            if self._on_cancel and (reading is None or reading.done()):
                reading = loop.create_task(read())

        def unwatch() -> None:
            self.writer.cancels.unwatch(self.run_id, notify)
            self._on_cancel = None
            if reading:
                reading.cancel()

        self._on_cancel = partial(loop.call_soon, on_cancel)
        notify = partial(loop.call_soon_threadsafe, start_reading)
        self.writer.cancels.watch(self.run_id, notify)
        return unwatch

    def _record_messages(self, inbox: dict[str, Entry]) -> None:
        for key, message in inbox.items():
            if key not in self._seen_keys:
                self._seen_keys.add(key)
                self._taken_keys.append(key)
                self.record(message)
                if self.state.cancelled and self._on_cancel:
                    self._on_cancel()

    def _claim_and_fold(self, known: State | None) -> tuple[State, dict[str, Entry]]:
        self.store.claim(self.run_id, self.token)
        if known:
            entries = self.store.entries(self.run_id, known.length - 1)
            # After a prune, another run may have the same id. The time in the entry tells the two apart.
            if entries[:1] == [known.ended]:
                for entry in entries[1:]:
                    known.apply(entry)
                return known, self.store.inbox(self.run_id)
        stored = self.store.load(self.run_id)
        return stored.fold(stored.entries), stored.inbox


@asynccontextmanager
async def open_journal(writer: Writer, run_id: str) -> AsyncIterator[Journal]:
    journal = Journal(writer, run_id)
    try:
        yield journal
    finally:
        await journal.close()
