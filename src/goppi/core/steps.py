"""What a run does next: ask the model, compact the conversation, run the calls, or finish."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from goppi.core import compaction, model_texts
from goppi.core.compaction import Compact, ContextSizes
from goppi.core.entries import Replied, Status
from goppi.core.state import DENIED, INTERRUPTED, State

# How many replies of each kind may follow one another with no tool call between them.
MAX_CUTS = 4
MAX_CONTINUED = 6
MAX_PAUSES = 20
MAX_EMPTY = 2
MAX_OFF_SCHEMA = 3


class Ask(Struct, frozen=True):
    """Ask the model for a turn."""

    max_tokens: int
    note: str | None = None  # Words that goppi adds to the user message.
    is_summary: bool = False  # The run is at its turn limit, so the model may only sum up its work.
    must_shrink: bool = False  # The API refused the request as too long, and a compaction cannot help.


class RunCalls(Struct, frozen=True):
    """Run the open calls of the last reply."""


@dataclass(frozen=True, slots=True)
class Finish:
    """End the run in this way."""

    status: Status
    reason: str | None = None
    detail: str | None = None
    continued: bool = False


WAITING = Finish("waiting")
CUT_OFF = Finish(INTERRUPTED.status, INTERRUPTED.reason, INTERRUPTED.detail)
TOO_LONG = Finish("stopped", "context_window", "the conversation is too long for the model, even with compaction.")
# It says what is wrong with the text of a structured answer, or gives None.
type CheckOutput = Callable[[str], str | None]


def next_step(
    state: State, context: ContextSizes, check_output: CheckOutput | None
) -> Ask | Compact | RunCalls | Finish:
    if state.cancelled:
        return cancelled(state)
    if state.repeats.stuck:
        return Finish("stopped", "loop", "the model kept repeating calls that gave the same results.")
    if state.unfinished_calls and not state.resumption_token:
        return RunCalls()
    if state.overflowed and (plan := compaction.plan(state)):
        return plan
    if state.overflowed and state.reply:
        return TOO_LONG

    # After a reply that was cut off, the next one gets twice as many tokens.
    max_tokens = max(context.max_tokens, min(state.too_few_tokens * 2, context.max_output))
    step = _next_request(state, max_tokens, check_output)
    if isinstance(step, Finish):
        return step
    if state.has_unseen_effects and not (state.server_calls or state.resumption_token):
        step = replace(step, note="\n\n".join(filter(None, [model_texts.UNSEEN_EFFECTS, step.note])))
    if state.overflowed:
        return replace(step, must_shrink=True)
    if not step.is_summary and compaction.is_due(state, context):
        return compaction.plan(state) or step
    return step


def _next_request(state: State, max_tokens: int, check_output: CheckOutput | None) -> Ask | Finish:
    after_summary = bool(state.last_asked and state.last_asked.forbids_tools)
    step: Ask | Finish = Ask(max_tokens)
    if state.reply and not after_summary:
        step = _after_reply(state, state.reply, max_tokens, check_output)
    elif not state.unsent_blocks(None) and not state.resumption_token and not state.server_calls:
        # A request must end with a user message, unless it continues a paused turn.
        needs_a_note = after_summary or state.conversation.history.last_role == "assistant"
        step = Ask(max_tokens, model_texts.GO_ON if needs_a_note else None)
    if isinstance(step, Finish) or state.limits.turns is None or state.turns_used < state.limits.turns:
        return step

    if after_summary and not state.reply:  # The request for the summary failed, and its note is in the history.
        return Ask(max_tokens, is_summary=True)
    if state.calls and not state.resumption_token:
        return Ask(max_tokens, None if state.server_calls else model_texts.SUMMARISE, is_summary=True)
    return out_of_turns(state)


def _after_reply(state: State, reply: Replied, max_tokens: int, check_output: CheckOutput | None) -> Ask | Finish:
    """The API refuses text after a server call that has no result, so no note is added in that case."""
    times = state.verdict_counts[reply.verdict]
    match reply.verdict:
        case "answer":
            problem = check_output(state.output_text) if check_output else None
            if problem is None:
                return Finish("done")
            if times >= MAX_OFF_SCHEMA:
                return Finish("failed", "output", f"the answer does not match the output type: {problem}.")
            return Ask(max_tokens, model_texts.BAD_OUTPUT.format(problem=problem))
        case "empty":
            if times < MAX_EMPTY:
                return Ask(max_tokens, None if state.server_calls else model_texts.EMPTY_REPLY)
            if check_output:
                return Finish("failed", "output", "the model gave an empty reply twice.")
            return Finish("done", "empty")
        case "cut":
            if times >= MAX_CUTS:
                return Finish("stopped", reply.stop_reason, f"{times} replies in a row were cut off.")
            must_be_shorter = max_tokens <= state.too_few_tokens or times > 2
            return Ask(max_tokens, model_texts.BE_SHORTER if must_be_shorter and not state.server_calls else None)
        case "cut_text":
            if times >= MAX_CONTINUED:
                return Finish("stopped", "max_tokens", f"the answer was still unfinished after {times} replies.")
            return Ask(max_tokens, model_texts.CONTINUE_TEXT)
        case "paused":
            if times >= MAX_PAUSES:
                return Finish("stopped", reply.stop_reason, f"the API paused the turn {times} times in a row.")
            lost_its_token = reply.stop_reason not in ("pause_turn", "compaction") and not state.resumption_token
            return Ask(max_tokens, model_texts.GO_ON if lost_its_token and not state.server_calls else None)
        case "off_schema":
            if times >= MAX_OFF_SCHEMA:
                return Finish("failed", reply.stop_reason, f"{times} replies in a row broke a strict schema.")
        case "halt":
            return _halted(reply)
    return Ask(max_tokens)


def _halted(reply: Replied) -> Finish:
    if reply.stop_reason == "refusal":
        category = (reply.stop_details or {}).get("category") or "no category given"
        return Finish("failed", "refusal", f"the model refused ({category}); reword the task, or change the model.")
    return Finish("failed", "unknown_stop_reason", f"the model stopped for a reason new to goppi: {reply.stop_reason}.")


def cancelled(state: State) -> Finish:
    assert state.cancelled
    return Finish("stopped", "cancelled", f"it was cancelled by {state.cancelled.by}.")


def denied(reason: str) -> Finish:
    return Finish("stopped", DENIED, f"a hook denied it: {reason.rstrip('.')}.")


def out_of_turns(state: State) -> Finish:
    return Finish("stopped", "turns", f"it reached its limit of {state.limits.turns} turns.")


def out_of_time(state: State) -> Finish:
    return Finish("stopped", "seconds", f"it reached its limit of {state.limits.seconds:g} seconds.")


def out_of_money(capped: State, counted: float, *, is_ancestor: bool) -> Finish:
    """`capped` is the run that has the cap, which is the run that stops or an ancestor of it.

    `counted` is the money that counts against the cap: spent and unconfirmed together.
    """
    unconfirmed = capped.unconfirmed + capped.children.unconfirmed
    cap = f"${capped.limits.usd:g}" + (f" on {capped.started.run_id}" if is_ancestor else "")
    used = f"${max(0, counted - unconfirmed):.4f} is spent"
    if unconfirmed:
        used += f", and broken attempts may have cost ${unconfirmed:.4f} more"
    return Finish("stopped", "usd", f"the next request might pass the cap of {cap} ({used}).")
