"""The request that compacts a conversation: the server's compaction where there is one, else a summary of our own."""

import time
from functools import partial

from msgspec.structs import replace

from goppi.claude.stream import Reader
from goppi.core import events, notes
from goppi.core.compaction import Compact
from goppi.core.entries import Asked, Compacted, RequestFailed
from goppi.core.steps import Finish
from goppi.core.values import Json, text_block, text_of
from goppi.runtime.attempts import Attempts
from goppi.runtime.scope import Scope

_SUMMARY_ROOM = 8_000
_LEAST_ROOM = 2_000  # A summary that is cut off is paid for and useless.


async def compact(scope: Scope, attempts: Attempts, step: Compact) -> Finish | None:
    state, template = scope.state, scope.template
    if unsendable := await attempts.repairing.prepare(None, step.messages):
        return unsendable
    server_can = template.server_can_compact and scope.transport.first_party
    # Forbidding tools costs the cached history, so that is kept for a model that has called one regardless.
    by_server, no_tools = server_can and not step.failures, step.failures > server_can
    one_hour, was_cut = scope.wants_one_hour(), state.overflowed and state.reply
    quote = template.quote(state, notes.COMPACT, scope.pricer, summary=no_tools or by_server, one_hour=one_hour)
    quote = replace(quote, least=max(quote.least, _LEAST_ROOM))
    if not (max_tokens := await scope.node.purse.reserve(quote, max(template.setup.max_tokens, _SUMMARY_ROOM))):
        return scope.node.out_of_money()
    asked = Asked(
        at=time.time(),
        max_tokens=max_tokens,
        reserved=quote.total(max_tokens),
        note=notes.COMPACT,
        forbids_tools=no_tools,
        one_hour=one_hour,
        compacts=step.messages,
        by_server=by_server,
    )
    reader, before = Reader(), len(state.compactions)
    failure = await attempts.make(asked, quote, reader, partial(_compacted, scope, reader, asked))
    await scope.journal.commit()
    if len(state.compactions) > before:
        scope.emit(events.Compaction(state.compactions[-1].cost))
        if was_cut:
            scope.emit(events.Retry(len(state.turns), "the reply filled the context window"))
    return await attempts.recover(failure) if failure else None


def _compacted(scope: Scope, reader: Reader, asked: Asked, seconds: float) -> Compacted | RequestFailed:
    message, request_id = reader.message, reader.headers.get("request-id")
    bill = scope.pricer.bill_reply(message)
    if (summary := _summary(message, by_server=asked.by_server)) is None:
        error = f"the request for a summary gave none ({message['stop_reason']})"
        cause = "too_long" if message["stop_reason"] == "model_context_window_exceeded" else "no_summary"
        return RequestFailed(
            at=time.time(),
            error=error,
            usage=bill.usage,
            cost=bill.cost,
            unconfirmed=0,
            seconds=seconds,
            request_id=request_id,
            cause=cause,  # type: ignore[arg-type]
        )
    note = notes.TASK_FOLLOWS if scope.state.conversation.will_restate_task(asked.compacts) else notes.AFTER_SUMMARY
    # Newer models bind thinking to the part that is gone. Those with a thinking budget do not, and need it.
    thinking = scope.template.setup.fields.get("thinking") or {}
    keeps_thinking = scope.template.model.known and thinking.get("type") == "enabled"
    return Compacted(
        at=time.time(),
        summary=summary,
        note=note,
        keeps_thinking=keeps_thinking,
        keeps_citations=False,
        usage=bill.usage,
        cost=bill.cost,
        seconds=seconds,
        request_id=request_id,
        split=bill.split,
    )


def _summary(message: Json, *, by_server: bool) -> Json | None:
    if by_server:
        blocks = [block for block in message["content"] if block["type"] == "compaction" and block.get("content")]
        whole = blocks and message["stop_reason"] == "compaction"
        # A stream opens the block with null fields, which the API does not take back.
        return {name: value for name, value in blocks[0].items() if value is not None} if whole else None
    text = text_of(message["content"]).strip()
    return text_block(notes.SUMMARY_OPENING + text) if text and message["stop_reason"] == "end_turn" else None
