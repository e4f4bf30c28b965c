"""Whether a call may run now: the rules for effects, approvals and repeats."""

from collections.abc import Container

from msgspec import Struct

from goppi.core import notes
from goppi.core.entries import Need, Outcome
from goppi.core.run import Call
from goppi.core.state import State, call_key
from goppi.core.values import Content, Effect, Json, describe

_QUOTED_RESULT = 2_000  # Characters; the whole result is in the history already.


class Execute(Struct, frozen=True):
    idempotency_key: str | None = None  # Of the interrupted call that this one repeats.


class Answer(Struct, frozen=True):
    outcome: Outcome
    content: Content
    seconds: float = 0
    began: float = 0
    whole: tuple[str, bytes] | None = None  # The digest and the text, where `content` is an excerpt already.


class Park(Struct, frozen=True):
    needs: Need
    repeat: bool = False


def denial(reason: str | None) -> Answer:
    return Answer("denied", notes.DENIED.format(reason=f": {reason}" if reason else "."))


def decided(call: Call) -> Answer | None:
    """The answer that a person gave by denying or settling the call."""
    decision = call.decisions[-1] if call.decisions and not call.needs else None
    if decision is None or decision.verdict == "approved":
        return None
    if decision.verdict == "denied":
        return denial(decision.reason)
    return Answer("error" if decision.is_error else "ok", decision.result or notes.NO_OUTPUT)


def interrupted(effect: Effect, cause: str, idempotent: bool = False) -> Answer | Park:
    """What becomes of a call that began, has no result and may not simply run again."""
    return Park("settlement") if effect == "irreversible" and not idempotent else unknown(cause)


def unknown(cause: str) -> Answer:
    return Answer("unknown", notes.UNKNOWN_OUTCOME.format(cause=cause))


def abandoned(call: Call) -> Answer:
    """The answer to a call that is still open when its conversation moves on."""
    return decided(call) or (
        unknown("the run was interrupted") if call.started_at or call.child else Answer("skipped", notes.SKIPPED)
    )


def decide(
    state: State,
    call: Call,
    input: Json,
    effect: Effect,
    *,
    idempotent: bool,
    needs_approval: bool,
    ahead: Container[str],
) -> Execute | Answer | Park:
    """For a call that has not begun, and whose `input` has passed validation and hooks.

    `ahead` has the keys of the open calls that come before it in its reply.
    """
    key, repeats = call_key(call.name, input), state.repeats
    if effect == "read":
        repeat = False
    elif effect == "irreversible":
        repeat = key in repeats.effects or key in ahead
    else:
        repeat = key in state.forked_effects or (key in repeats.unknown and not idempotent)

    last = repeats.last_write
    if effect == "write" and not idempotent and not repeat and last and last.key == key:
        if last.stage == "ran_twice":
            return Answer("held", notes.STUCK)
        # To insist, the model must have seen the hold: a third twin in the same reply has not.
        if last.stage == "ran" or last.turn == len(state.turns):
            return Answer("held", notes.HELD.format(result=describe(last.result)[:_QUOTED_RESULT]))

    approved = bool(call.decisions) and not call.needs and call.repeat >= repeat
    if (needs_approval or repeat or call.needs) and not approved:
        return Park("approval", repeat)
    return Execute(repeats.unknown.get(key))
