"""One turn of the model."""

import logging
import time
from copy import deepcopy
from functools import partial

import msgspec

from goppi.claude.prices import read_usage
from goppi.claude.request import Quote
from goppi.claude.stream import Reader
from goppi.core import events, steps
from goppi.core.entries import Asked, Replied, Started, Usage
from goppi.core.replies import is_from_code, judge, usable
from goppi.core.run import Turn, isolated
from goppi.core.steps import Ask, Finish
from goppi.runtime import hooks, misses, warming
from goppi.runtime.attempts import BYTES_A_TOKEN, Attempts
from goppi.runtime.calls import Calls
from goppi.runtime.scope import Scope, log, tell


async def ask(scope: Scope, attempts: Attempts, calls: Calls, step: Ask) -> Finish | None:
    """One attempt. After a failure that is worth another, it waits, and the loop asks again."""
    state = scope.state
    if step.redo:
        scope.emit(events.Retry(len(state.turns), step.redo))
    if scope.hooks.before_model:
        await scope.journal.commit()
        if reason := await hooks.guard(scope.hooks.before_model, scope.context(), isolated(scope.snapshot())):
            return steps.denied(reason)
    if unsendable := await attempts.repairing.prepare(step.note):
        return unsendable
    if step.must_shrink and state.broken[-1].cause and not await attempts.repairing.shrink(step.note):
        return steps.OUT_OF_ROOM
    reader, cached, is_repaired = _reader(scope, calls, step), misses.expectation(state), bool(state.unproven_repairs)
    with await warming.take_turn(scope, reader):
        one_hour = scope.wants_one_hour()
        quote = scope.template.quote(state, step.note, scope.pricer, summary=step.summary, one_hour=one_hour)
        if not (max_tokens := await scope.node.purse.reserve(quote, step.max_tokens)):
            return steps.out_of_turns(state) if step.summary else scope.node.out_of_money()
        asked = Asked(
            at=time.time(),
            max_tokens=max_tokens,
            reserved=quote.total(max_tokens),
            note=step.note,
            forbids_tools=step.summary,
            one_hour=one_hour,
            has_effects="mcp_servers" in scope.template.setup.fields,
            is_last=scope.is_last and not scope.template.setup.tools,
        )
        failure = await attempts.make(asked, quote, reader, partial(_replied, scope, reader, asked, quote))
    if not (state.reply and state.reply.verdict == "calls"):
        calls.drop_reads()
    await scope.journal.commit()
    if failure:
        finish = await attempts.recover(failure)
        return steps.out_of_turns(state) if finish and step.summary else finish
    if not state.reply:
        return None  # Cancelled before it was sent.

    turn = state.turns[-1]
    if not is_repaired and misses.is_suspect(scope, cached, asked):
        as_sent = msgspec.structs.replace(asked, at=time.time() - turn.latency)  # The pacer may have held it.
        await misses.explain(scope, cached, as_sent, reader.message)
    scope.emit(events.TurnEnd(turn.number, turn.stop_reason, turn.usage, turn.cost, turn.latency))
    if log.isEnabledFor(logging.INFO):
        _log_turn(state.started, turn)
    if scope.hooks.after_model and (denial := await show_reply(scope)):
        return denial
    if max_tokens < step.max_tokens and turn.stop_reason == "max_tokens" and not step.summary:
        return scope.node.out_of_money()  # Asking again could only have less room.
    return None


async def show_reply(scope: Scope) -> Finish | None:
    """Give the last turn to the `after_model` hooks."""
    reason = await hooks.notify(scope.hooks.after_model, scope.context(), deepcopy(scope.state.turns[-1]))
    return steps.denied(reason) if reason else None


def _reader(scope: Scope, calls: Calls, step: Ask) -> Reader:
    turn, on_event = len(scope.state.turns) + 1, scope.on_event
    calls.expect_reply(early=not step.summary)
    if on_event is None:
        return Reader(on_call=calls.announced)
    return Reader(
        lambda text: tell(on_event, events.Text(text, turn)),
        lambda text: tell(on_event, events.Thinking(text, turn)),
        calls.announced,
    )


def _replied(scope: Scope, reader: Reader, asked: Asked, quote: Quote, seconds: float) -> Replied:
    message, setup = reader.message, scope.template.setup
    bill = scope.pricer.bill_reply(message)
    is_free = bill.unbilled or any(map(is_from_code, message["content"]))
    # A server that reports nothing is not free.
    if guessed := not (bill.usage.prompt or bill.usage.output or is_free):
        output = min(asked.max_tokens, reader.generated // BYTES_A_TOKEN)
        bill = scope.pricer.bill({"input_tokens": quote.tokens, "output_tokens": output})
    stop_reason, content, details = message["stop_reason"], usable(message["content"]), message.get("stop_details")
    return Replied(
        at=time.time(),
        verdict=judge(stop_reason, content, details, typed=setup.typed, summary=asked.forbids_tools),
        stop_reason=stop_reason,
        content=content,
        usage=bill.usage,
        cost=bill.cost,
        seconds=seconds,
        context_tokens=bill.context_tokens
        - (_read_again(reader, bill.usage) if scope.template.has_server_tools else 0),
        model=message.get("model") or setup.model,
        message_id=message.get("id"),
        request_id=reader.headers.get("request-id"),
        estimated=bill.estimated or guessed,
        stop_details=details,
        container=(message.get("container") or {}).get("id"),
        malformed=reader.malformed,
        split=bill.split,
    )


def _read_again(reader: Reader, total: Usage) -> int:
    """After each server tool the model reads the conversation again, and without `iterations` the counts add up."""
    first = read_usage(reader.first_usage)
    is_a_sum = first.prompt and not reader.message["usage"].get("iterations")
    return max(0, total.cache_read - first.cache_read) if is_a_sum else 0


def _log_turn(started: Started, turn: Turn) -> None:
    """Nothing that a user, the model or a tool wrote."""
    usage = turn.usage
    fields = {
        "run_id": started.run_id,
        "agent": started.agent,
        "model": turn.model,
        "turn": turn.number,
        "stop_reason": turn.stop_reason,
        "request_id": turn.request_id,
        "tool_calls": len(turn.calls),
        "input_tokens": usage.input,
        "cache_read_tokens": usage.cache_read,
        "cache_write_tokens": usage.cache_write,
        "output_tokens": usage.output,
        "cost": turn.cost,
        "latency": turn.latency,
    }
    summary = "%s turn %d: %s, %d tokens in, %d out, $%.4f, %.1f s"
    counts = usage.prompt, usage.output, turn.cost, turn.latency
    log.info(summary, started.run_id, turn.number, turn.stop_reason, *counts, extra=fields)
