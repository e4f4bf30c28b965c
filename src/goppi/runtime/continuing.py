"""The run that a new message continues. If it had not finished, it is closed for good, so that it cannot act again."""

import asyncio
import time
from contextlib import suppress

from goppi.core import effects
from goppi.core.entries import CallFinished, Ended, Tallied
from goppi.core.errors import Conflict, NotFound
from goppi.core.state import INTERRUPTED, State
from goppi.core.steps import Finish
from goppi.runtime import loop
from goppi.runtime.journal import Journal, open_journal
from goppi.runtime.threads import in_thread
from goppi.runtime.writer import Writer
from goppi.store.base import Store, Stored
from goppi.store.trees import started_of

_CONTINUED = Finish("stopped", "continued", "a later message took its place.", continued=True)
# Several messages may continue one run at once, as in a map. The others wait while the first closes it.
_TRIES, _SECONDS_BETWEEN_TRIES = 40, 0.05


def is_final(stored: Stored) -> bool:
    last = stored.entries[-1]
    return isinstance(last, Ended) and (last.status == "done" or last.continued)


async def was_left_open(store: Store, stored: Stored) -> bool:
    """Whether a message has continued the run without closing it, as is so in a store that began in format 1."""
    last = stored.entries[-1]
    if is_final(stored) or len(stored.entries) == 1 or (isinstance(last, Ended) and last.status == "waiting"):
        return False

    def has_a_next_message() -> bool:
        bases = (started_of(store, heir).base for heir in store.heirs(stored.started.run_id))
        return any(base and not base.fork for base in bases)

    return not stored.is_claimed and await in_thread(has_a_next_message)


async def closed(writer: Writer, stored: Stored) -> Stored:
    """The run once it is final. Raises `Conflict` if it is running or waiting."""
    run_id = stored.started.run_id
    for _ in range(_TRIES):
        if is_final(stored):
            return stored
        last = stored.entries[-1]
        if isinstance(last, Ended) and last.status == "waiting":
            raise _not_ended(run_id, "decide its calls and resume it")
        if stored.is_claimed and not isinstance(last, Ended):
            break
        try:
            await _close(writer, run_id, is_child=False)
        except Conflict:
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
        stored = await in_thread(writer.store.load, run_id)
    raise _not_ended(run_id, "wait for it")


def answer_open_calls(journal: Journal) -> None:
    """Every call needs a result, or no request is valid again."""
    for call in journal.state.open_calls():
        answer = effects.abandoned(call)
        journal.record(
            CallFinished(
                at=time.time(), call=call.id, outcome=answer.outcome, content=answer.content, effect=call.effect
            )
        )


async def _close(writer: Writer, run_id: str, *, is_child: bool) -> Tallied:
    """Its children are closed first, so that its journal learns all that they spent and did."""
    async with open_journal(writer, run_id) as journal:
        await journal.claim()
        state = journal.state
        if _needs_closing(state, is_child=is_child):
            loop.stop_clock(journal)
            for child in list(state.children.unfinished):
                with suppress(NotFound):  # It was announced, and the process ended before it began.
                    journal.record(await _close(writer, child, is_child=True))
            answer_open_calls(journal)
            await loop.end(journal, _ending(state))
        return state.tally(time.time(), with_effects=True)


def _needs_closing(state: State, *, is_child: bool) -> bool:
    if state.status == "done" or (state.ended and state.ended.continued):
        return False
    return is_child or state.status != "waiting"  # It may have begun to wait since the caller looked.


def _ending(state: State) -> Finish:
    ended = state.ended
    if ended is None or ended.status == "waiting" or ended.reason == INTERRUPTED.reason:
        return _CONTINUED
    return Finish(ended.status, ended.reason, ended.detail, continued=True)


def _not_ended(run_id: str, remedy: str) -> Conflict:
    return Conflict(f"Run {run_id} has not ended; {remedy}, or cancel it, before you continue from it.")
