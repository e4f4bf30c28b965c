"""Looking at and steering a run from outside it. Needs only the store, never the agent's code."""

import getpass
import os
import time
from contextlib import suppress
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from goppi.core import steps
from goppi.core.entries import Cancelled, Decided, Ended, Need
from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.core.values import describe, well_formed
from goppi.runtime import loop
from goppi.runtime.journal import open_journal
from goppi.runtime.threads import in_thread
from goppi.runtime.writer import Writer
from goppi.store import trees
from goppi.store.base import CANCEL, Store
from goppi.tools.results import result_content


class _Question(NamedTuple):
    run_id: str
    needs: Need
    approval_key: str
    ending: tuple[int, Ended] | None  # The position and the entry with which the run began to wait.


# The other questions of the reply that was last decided on. Or deciding n calls would read their journal n times.
_siblings: "WeakKeyDictionary[Store, dict[tuple[str, str], _Question]]" = WeakKeyDictionary()


def decide(
    store: Store,
    run_id: str,
    call_id: str,
    verdict: Literal["approved", "denied", "settled"],
    *,
    by: str | None = None,
    reason: str | None = None,
    result: Any = None,
    is_error: bool = False,
    approval_key: str | None = None,
) -> None:
    """`approval_key` names the question that the person saw, where time may have passed since."""
    if not isinstance(reason, str | None):  # The journal could not be read again.
        raise SetupError(f"reason= takes text, not {type(reason).__name__}")
    question = _still_open(store, run_id, call_id) or _find(store, run_id, call_id)
    if (question.needs == "settlement") != (verdict == "settled"):
        right = "has begun and its outcome is unknown: settle it" if verdict != "settled" else "needs approve or deny"
        raise Conflict(f"Call {call_id} of run {run_id} {right}.")
    if approval_key not in (None, question.approval_key):
        raise Conflict(f"Call {call_id} of run {run_id} now asks something else; look at it again.")
    approval_key, content = question.approval_key, None
    if verdict == "settled":
        content = describe(result_content(result)) if is_error else result_content(result)
    decision = Decided(
        at=time.time(),
        call=call_id,
        approval_key=approval_key,
        verdict=verdict,
        by=_who(by),
        reason=well_formed(reason),
        result=content,
        is_error=bool(is_error),
    )
    try:
        store.post(question.run_id, approval_key, decision)
    except Conflict:
        _find(store, run_id, call_id)  # It raises with who has decided, and how.
        raise


def _still_open(store: Store, run_id: str, call_id: str) -> _Question | None:
    """A question that the last decision came across, if the journal of its run has not grown since."""
    question = _siblings.get(store, {}).pop((run_id, call_id), None)
    if not (question and question.ending):
        return None
    position, ended = question.ending
    return question if store.entries(question.run_id, position) == [ended] else None


def _find(store: Store, run_id: str, call_id: str) -> _Question:
    """In the run or below it. A call that waits comes before another with its id."""
    found = None
    for state in trees.walk(store, store.load(run_id).state()):
        if (call := state.calls.get(call_id)) and call.needs:
            ending = (state.ended_position, state.ended) if state.ended else None
            questions = {
                (run_id, each.id): _Question(state.started.run_id, each.needs, state.approval_key(each), ending)
                for each in state.calls.values()
                if each.needs
            }
            question = questions.pop((run_id, call_id))
            _siblings[store] = questions
            return question
        found = found or next((c for turn in reversed(state.turns) for c in turn.calls if c.id == call_id), None)
    if not found:
        raise NotFound(f"Run {run_id} has no call {call_id}.")
    last = found.decisions[-1] if found.decisions else None
    why = f"was already {last.verdict} by {last.by}" if last else "is not waiting for a decision"
    raise Conflict(f"Call {call_id} of run {run_id} {why}.")


async def cancel(writer: Writer, run_id: str, by: str | None = None) -> None:
    """Stop a run that is running or waiting. Its holder does that if it has one, and otherwise we do."""
    store = writer.store
    state = await in_thread(lambda: store.load(run_id).state())
    if not state.can_be_cancelled:
        return
    await in_thread(store.post, run_id, f"{CANCEL}-{os.urandom(8).hex()}", Cancelled(at=time.time(), by=_who(by)))
    with suppress(Conflict):
        async with open_journal(writer, run_id) as journal:
            await journal.claim()
            if cancelled := journal.state.cancelled:
                if (parent := journal.state.started.parent) and journal.state.status == "waiting":
                    # Like a decision, this lets the parent go on. It comes first, so that no crash can lose it.
                    notice = Cancelled(at=cancelled.at, by=cancelled.by, child=run_id)
                    await in_thread(store.post, parent, f"child-{os.urandom(8).hex()}", notice)
                loop.stop_clock(journal)
                await loop.end(journal, steps.cancelled(journal.state))


def _who(by: str | None) -> str:
    if by:
        return str(well_formed(by))
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return "unknown"
