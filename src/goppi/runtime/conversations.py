"""Closing the run that a new message continues. Once its conversation has moved on, a run must never act again."""

import asyncio
import time
from contextlib import suppress

from goppi.core import calls
from goppi.core.entries import CallFinished, Ended, Tallied
from goppi.core.errors import Conflict, NotFound
from goppi.core.state import State
from goppi.core.steps import Finish
from goppi.runtime.journal import Journal, open_journal
from goppi.runtime.threads import in_thread
from goppi.runtime.writer import Writer
from goppi.store.base import Store, Stored
from goppi.store.trees import started_of

_CONTINUED = Finish("stopped", "continued", "a later message took its place.", continued=True)
# Several messages may continue one run at the same time, as in a map. The others wait while the first closes it.
_TRIES = 40
_SECONDS_BETWEEN_TRIES = 0.05


async def close_permanently(writer: Writer, stored: Stored) -> Stored:
    """Returns the run as it is once it can never go on. Raises `Conflict` if it is running or waiting."""
    run_id = stored.started.run_id
    for _ in range(_TRIES):
        last = stored.entries[-1]
        if _is_closed(stored):
            return stored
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


async def was_left_open(store: Store, stored: Stored) -> bool:
    """Whether a message has continued the run without closing it. That happens in a store that began in format 1."""
    last = stored.entries[-1]
    if _is_closed(stored) or len(stored.entries) == 1 or (isinstance(last, Ended) and last.status == "waiting"):
        return False

    def has_a_next_message() -> bool:
        bases = (started_of(store, heir).base for heir in store.heirs(stored.started.run_id))
        return any(base and not base.fork for base in bases)

    return not stored.is_claimed and await in_thread(has_a_next_message)


def finish_open_calls(journal: Journal) -> None:
    """The API refuses every later request unless each call has a result."""
    for call in journal.state.open_calls():
        result = calls.abandoned(call)
        journal.record(
            CallFinished(
                at=time.time(), call=call.id, outcome=result.outcome, content=result.content, effect=call.effect
            )
        )


def _is_closed(stored: Stored) -> bool:
    last = stored.entries[-1]
    return isinstance(last, Ended) and (last.status == "done" or last.continued)


async def _close(writer: Writer, run_id: str, *, is_child: bool) -> Tallied:
    """The children are closed first, so that the run's journal learns all that they have spent and done."""
    async with open_journal(writer, run_id) as journal:
        await journal.claim()
        state = journal.state
        if _needs_closing(state, is_child=is_child):
            journal.stop_clock()
            for child in list(state.children.unfinished):
                with suppress(
                    NotFound
                ):  # The process ended after it had recorded `Spawned` and before the child began.
                    journal.record(await _close(writer, child, is_child=True))
            finish_open_calls(journal)
            await journal.end(_final_ending(state))
        return state.tally(time.time(), with_effects=True)


def _needs_closing(state: State, *, is_child: bool) -> bool:
    if state.status == "done" or (state.ended and state.ended.continued):
        return False
    return is_child or state.status != "waiting"  # The run may have begun to wait since the caller looked at it.


def _final_ending(state: State) -> Finish:
    """A run that had failed or reached a limit keeps its reason."""
    ended = state.ended
    if ended is None or state.wait:
        return _CONTINUED
    return Finish(ended.status, ended.reason, ended.detail, continued=True)


def _not_ended(run_id: str, remedy: str) -> Conflict:
    return Conflict(f"Run {run_id} has not ended; {remedy}, or cancel it, before you continue from it.")
