"""Deciding a run's calls and ending a run, from outside it. This needs only the store, and never the agent's code."""

import getpass
import os
import time
from contextlib import suppress
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from goppi.core import steps
from goppi.core.entries import Cancelled, Decided, Ended, Need
from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.core.run import Call, Run
from goppi.core.state import State
from goppi.core.steps import Finish
from goppi.core.values import Content, describe, well_formed
from goppi.runtime.journal import open_journal
from goppi.runtime.threads import in_thread
from goppi.runtime.writer import Writer
from goppi.store import trees
from goppi.store.base import CANCEL, Store
from goppi.tools.results import result_content


class _Question(NamedTuple):
    """What a parked call asks of a person."""

    run_id: str  # The run that made the call, which may be a descendant of the run that the person named.
    needs: Need
    approval_key: str
    ended: Ended | None  # The entry with which that run began to wait.
    ended_position: int


# The other questions of the reply that was last decided on, by run id and call id.
# Without this, deciding n calls of one reply would read their journal n times.
_siblings: WeakKeyDictionary[Store, dict[tuple[str, str], _Question]] = WeakKeyDictionary()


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
    """Put a decision into the run's inbox.

    If time may have passed since the person saw the call, give `approval_key`, which names the question that they saw.
    """
    if not isinstance(reason, str | None):  # Any other value would make the journal unreadable.
        raise SetupError(f"reason= takes text, not {type(reason).__name__}")
    question = _remembered_question(store, run_id, call_id) or _find_question(store, run_id, call_id)
    if question.needs == "settlement" and verdict != "settled":
        raise Conflict(f"Call {call_id} of run {run_id} has begun and its outcome is unknown: settle it.")
    if question.needs == "approval" and verdict == "settled":
        raise Conflict(f"Call {call_id} of run {run_id} needs approve or deny.")
    if approval_key not in (None, question.approval_key):
        raise Conflict(f"Call {call_id} of run {run_id} now asks something else; look at it again.")
    content: Content | None = None
    if verdict == "settled":
        content = describe(result_content(result)) if is_error else result_content(result)
    decision = Decided(
        at=time.time(),
        call=call_id,
        approval_key=question.approval_key,
        verdict=verdict,
        by=_who(by),
        reason=well_formed(reason),
        result=content,
        is_error=bool(is_error),
    )
    try:
        store.post(question.run_id, question.approval_key, decision)
    except Conflict:
        _find_question(store, run_id, call_id)  # This raises an error that says who has decided, and how.
        raise


def _remembered_question(store: Store, run_id: str, call_id: str) -> _Question | None:
    """A question that the last decision found, if the journal of its run has not grown since."""
    question = _siblings.get(store, {}).pop((run_id, call_id), None)
    if question and question.ended and store.entries(question.run_id, question.ended_position) == [question.ended]:
        return question
    return None


def _find_question(store: Store, run_id: str, call_id: str) -> _Question:
    """Search the run and its descendants. If several calls have this id, one that is parked comes first."""
    found = None
    for state in trees.walk(store, store.load(run_id).state()):
        if (call := state.calls.get(call_id)) and call.needs:
            others = (other for other in state.calls.values() if other.needs and other is not call)
            _siblings[store] = {(run_id, other.id): _question_of(state, other) for other in others}
            return _question_of(state, call)
        found = found or next((c for turn in reversed(state.turns) for c in turn.calls if c.id == call_id), None)
    if not found:
        raise NotFound(f"Run {run_id} has no call {call_id}.")
    last = found.decisions[-1] if found.decisions else None
    why = f"was already {last.verdict} by {last.by}" if last else "is not waiting for a decision"
    raise Conflict(f"Call {call_id} of run {run_id} {why}.")


def _question_of(state: State, call: Call) -> _Question:
    assert call.needs
    return _Question(
        run_id=state.started.run_id,
        needs=call.needs,
        approval_key=state.approval_key(call),
        ended=state.ended,
        ended_position=state.ended_position,
    )


async def cancel(writer: Writer, run_id: str, by: str | None = None) -> None:
    """Stop a run that is running or waiting. If it has a holder, the holder ends it. Otherwise it is ended here."""
    store = writer.store
    state = await in_thread(lambda: store.load(run_id).state())
    if not state.can_be_cancelled:
        return
    await in_thread(store.post, run_id, f"{CANCEL}-{os.urandom(8).hex()}", Cancelled(at=time.time(), by=_who(by)))
    with suppress(Conflict):
        async with open_journal(writer, run_id) as journal:
            await journal.claim()
            state = journal.state
            if not state.cancelled:
                return
            if state.started.parent and state.status == "waiting":
                # This message makes the parent due, as a decision would. It is posted first, so no crash can lose it.
                notice = Cancelled(at=state.cancelled.at, by=state.cancelled.by, child=run_id)
                await in_thread(store.post, state.started.parent, f"child-{os.urandom(8).hex()}", notice)
            journal.stop_clock()
            await journal.end(steps.cancelled(state))


async def fail(writer: Writer, run_id: str, detail: str) -> Run[Any]:
    """End a run that cannot be advanced, so that no scheduler tries it again."""
    async with open_journal(writer, run_id) as journal:
        await journal.claim()
        state = journal.state
        if state.can_be_cancelled:
            journal.record_lost_request()
            await journal.end(steps.cancelled(state) if state.cancelled else Finish("failed", "error", detail))
        return state.snapshot()


def _who(by: str | None) -> str:
    if by:
        return str(well_formed(by))
    try:
        return getpass.getuser()
    except KeyError, OSError:  # A container's user often has no name.
        return "unknown"
