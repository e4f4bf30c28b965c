"""One turn: asking the model, with the hooks and the log around that."""

import logging
import time
from copy import deepcopy

from goppi.claude.prices import Bill, read_usage
from goppi.claude.quotes import quote_next_request
from goppi.claude.stream import Reader
from goppi.core import events, sizes, steps
from goppi.core.entries import Asked, Replied, Started, Usage
from goppi.core.replies import judge, usable
from goppi.core.run import Turn, isolated
from goppi.core.steps import Ask, Finish
from goppi.runtime import hooks, requests
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.cache import misses, warmup
from goppi.runtime.listener import text_callback
from goppi.runtime.repairs import Repairer
from goppi.runtime.requests import BYTES_PER_TOKEN, ModelRequest, Recovery
from goppi.runtime.tool_calls import ToolCalls

log = logging.getLogger("goppi")


async def ask(run: ActiveRun, recovery: Recovery, calls: ToolCalls, step: Ask) -> Finish | None:
    """Make one attempt. After a failure that is worth another attempt, this waits, and then the loop asks again."""
    state = run.state
    repairer = recovery.repairer
    if run.hooks.before_model:
        await run.journal.commit()
        if reason := await hooks.guard(run.hooks.before_model, run.context(), isolated(run.snapshot())):
            return steps.denied(reason)
    if unsendable := await repairer.prepare(step.note):
        return unsendable
    if step.must_shrink and state.failed_requests[-1].cause and not await repairer.shrink(step.note):
        return steps.TOO_LONG

    cached = misses.expectation(state)
    reader = _reader(run, calls, step)
    with await warmup.wait_for_first_request(run, reader):
        request = TurnRequest(run, repairer, calls, step, reader)
        if not await requests.make(request):
            return steps.out_of_turns(state) if step.is_summary else run.node.out_of_money()
    if finish := await recovery.after(request):
        return steps.out_of_turns(state) if step.is_summary else finish
    if not isinstance(request.end, Replied):
        return None

    turn = state.turns[-1]
    if not request.repairs and misses.is_suspect(run, cached, request.start):
        await misses.explain(run, cached, request.start, reader.message)
    if log.isEnabledFor(logging.INFO):
        _log_turn(state.started, turn)
    if run.hooks.after_model and (denial := await check_reply(run)):
        return denial
    if request.max_tokens < step.max_tokens and turn.stop_reason == "max_tokens" and not step.is_summary:
        return run.node.out_of_money()  # The cap cut this reply off, and it would leave even less for the next.
    return None


async def check_reply(run: ActiveRun) -> Finish | None:
    """Give the last turn to the `after_model` hooks. Returns how the run ends if one of them denies it."""
    reason = await hooks.notify(run.hooks.after_model, run.context(), deepcopy(run.state.turns[-1]))
    return steps.denied(reason) if reason else None


class TurnRequest(ModelRequest):
    def __init__(self, run: ActiveRun, repairer: Repairer, calls: ToolCalls, step: Ask, reader: Reader) -> None:
        self._calls = calls
        self._step = step
        self._one_hour = run.wants_one_hour()
        quote = quote_next_request(
            run.template, run.state, step.note, run.pricer, forbids_tools=step.is_summary, one_hour=self._one_hour
        )
        super().__init__(run, repairer, quote, step.max_tokens, reader)

    def uncached_tokens(self) -> int:
        state = self.run.state
        if not state.turns and warmup.is_warm(self.run):
            return sizes.blocks_bound(state.prompt) // BYTES_PER_TOKEN
        return super().uncached_tokens()

    def start_entry(self, reserved: float) -> Asked:
        run = self.run
        setup = run.template.setup
        return Asked(
            at=time.time(),
            max_tokens=self.max_tokens,
            reserved=reserved,
            note=self._step.note,
            forbids_tools=self._step.is_summary,
            one_hour=self._one_hour,
            first_party=run.transport.first_party,
            platform=run.transport.platform.name,
            has_effects="mcp_servers" in setup.fields,
            is_last=run.is_last and not setup.tools,
        )

    def reply_entry(self, bill: Bill, seconds: float) -> Replied:
        template = self.run.template
        message = self.reader.message
        stop_reason = message["stop_reason"]
        details = message.get("stop_details")
        content = usable(message["content"])
        counted_twice = self._tokens_read_again(bill.usage) if template.has_server_tools else 0
        return Replied(
            at=time.time(),
            verdict=judge(stop_reason, content, details, typed=template.setup.typed, summary=self._step.is_summary),
            stop_reason=stop_reason,
            content=content,
            usage=bill.usage,
            cost=bill.cost,
            seconds=seconds,
            context_tokens=bill.context_tokens - counted_twice,
            model=message.get("model") or template.setup.model,
            message_id=message.get("id"),
            request_id=self.reader.headers.get("request-id"),
            estimated=bill.estimated,
            stop_details=details,
            container=(message.get("container") or {}).get("id"),
            malformed=self.reader.malformed,
            split=bill.split,
        )

    def on_end(self) -> None:
        super().on_end()
        if not (isinstance(self.end, Replied) and self.end.verdict == "calls"):
            self._calls.drop_reads()

    def _tokens_read_again(self, total: Usage) -> int:
        """After each server tool the model reads the conversation again. Without `iterations`, the usage is the sum."""
        first = read_usage(self.reader.first_usage)
        is_a_sum = first.prompt and not self.reader.message["usage"].get("iterations")
        return max(0, total.cache_read - first.cache_read) if is_a_sum else 0


def _reader(run: ActiveRun, calls: ToolCalls, step: Ask) -> Reader:
    calls.expect_reply(may_call_tools=not step.is_summary)
    on_event = run.on_event
    if on_event is None:
        return Reader(on_call=calls.start_early)
    run_id = run.journal.run_id
    turn = len(run.state.turns) + 1
    return Reader(
        on_text=text_callback(on_event, events.Text, run_id, turn),
        on_thinking=text_callback(on_event, events.Thinking, run_id, turn),
        on_call=calls.start_early,
    )


def _log_turn(started: Started, turn: Turn) -> None:
    """The log gets nothing that a user, the model or a tool wrote."""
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
