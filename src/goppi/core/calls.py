"""The rules for tool calls: which call goes next, whether it may run, and what an interrupted call becomes.

A call moves through these phases, and only an entry of the journal moves it:

    new                  -> awaiting_approval, started, delegated or finished
    awaiting_approval    -> approved, decided, or finished if a hook denies it or its conversation moves on
    approved             -> started, delegated, finished, or awaiting_approval if it has become a repeat
    started              -> finished, or awaiting_settlement if its outcome is unknown
    awaiting_settlement  -> decided, finished, or started if it is safe to repeat
    decided, delegated   -> finished

A read never has the phase `started`, because nothing is recorded before it runs.
"""

from collections.abc import Callable, Container

from msgspec import Struct

from goppi.core import model_texts
from goppi.core.entries import Need, Outcome
from goppi.core.run import Call
from goppi.core.state import State, call_key
from goppi.core.values import Content, Effect, Json

# Which call goes next.


class CallKind(Struct, frozen=True, kw_only=True):
    """What the order of calls needs to know about a call's tool."""

    is_read: bool
    is_subagent: bool
    may_need_approval: bool

    @property
    def is_plain_read(self) -> bool:
        """Such a call never waits for a person, so it can start before the calls in front of it have ended."""
        return self.is_read and not self.is_subagent and not self.may_need_approval


class RunTogether(Struct, frozen=True):
    """Start these reads and subagents in their order, without waiting for one to end before the next starts."""

    calls: list[Call]


class RunAlone(Struct, frozen=True):
    """Run this call to its end before any other starts."""

    call: Call


class WaitForRunning(Struct, frozen=True):
    """Wait until all the running calls have ended."""


def next_call(
    state: State, running: Container[str], kind_of: Callable[[Call], CallKind]
) -> RunTogether | RunAlone | WaitForRunning | None:
    """None if every open call is running. `running` has the ids of the reads and subagents that are in progress.

    Reads run side by side, and so do subagents. A read waits for a subagent in front of it that can write.
    Any other call runs alone, in the order of the reply.
    """
    together: list[Call] = []
    has_running = False
    has_writing_subagent = False
    for call in state.unfinished_calls.values():
        kind = kind_of(call)
        if call.id in running:
            has_running = True
        elif kind.is_subagent or (kind.is_read and not has_writing_subagent):
            together.append(call)
        elif together:
            break
        else:
            return WaitForRunning() if has_running else RunAlone(call)
        has_writing_subagent |= not kind.is_read
    return RunTogether(together) if together else None


# Whether a call may run.


class Execute(Struct, frozen=True):
    """The call may run."""

    idempotency_key: str | None = None  # Set if the call repeats an interrupted one, whose key it must use.


class Result(Struct, frozen=True):
    """What the model gets for a call, before it is recorded."""

    outcome: Outcome
    content: Content
    input: Json | None = None  # The arguments after the hooks. None if they are those of the call.
    seconds: float = 0
    began: float = 0
    whole: tuple[str, bytes] | None = None  # The digest and the whole text, if `content` is already an excerpt.


class Park(Struct, frozen=True, kw_only=True):
    """The call must wait for a person."""

    needs: Need
    input: Json
    repeat: bool = False


def permission(
    state: State,
    call: Call,
    input: Json,
    effect: Effect,
    *,
    idempotent: bool,
    needs_approval: bool,
    earlier_keys: Container[str],
) -> Execute | Result | Park:
    """Apply the duplicate guard and the approval rules to a call that has not started.

    `input` has passed validation and the hooks. `earlier_keys` names the open calls before this one in its reply.
    """
    repeats = state.repeats
    is_repeat = False
    idempotency_key = None
    if effect != "read":
        key = call_key(call.name, input)
        idempotency_key = repeats.unknown.get(key)
        is_repeat = repeats.needs_approval(key, effect, idempotent=idempotent, earlier_keys=earlier_keys)
        may_be_held = effect == "write" and not idempotent and not is_repeat
        if may_be_held and (message := repeats.reason_to_hold(key, len(state.turns))):
            return Result("held", message, input=input)

    # An approval covers a repeat only if the person was told that it is one.
    is_approved = call.phase == "approved" and (call.repeat or not is_repeat)
    if (needs_approval or is_repeat or call.phase == "awaiting_approval") and not is_approved:
        return Park(needs="approval", input=input, repeat=is_repeat)
    return Execute(idempotency_key)


# Results that no tool gave.


def denied(reason: str | None) -> Result:
    return Result("denied", model_texts.DENIED.format(reason=f": {reason}" if reason else "."))


def decided(call: Call) -> Result:
    """The result of a call that a person has denied or settled."""
    decision = call.decisions[-1]
    if decision.verdict == "denied":
        return denied(decision.reason)
    return Result("error" if decision.is_error else "ok", decision.result or model_texts.NO_OUTPUT)


def interrupted(call: Call, cause: str, *, idempotent: bool = False) -> Result | Park:
    """For a call that has started, has no result, and may not simply run again."""
    if call.effect == "irreversible" and not idempotent:
        return Park(needs="settlement", input=call.input)
    return _unknown(cause)


def abandoned(call: Call) -> Result:
    """The result of a call that is still open when a new message continues its conversation."""
    match call.phase:
        case "decided":
            return decided(call)
        case "started" | "awaiting_settlement" | "delegated":
            return _unknown("the run was interrupted")
    return Result("skipped", model_texts.SKIPPED)


def _unknown(cause: str) -> Result:
    return Result("unknown", model_texts.UNKNOWN_OUTCOME.format(cause=cause))
