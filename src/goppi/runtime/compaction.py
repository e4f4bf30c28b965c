"""The request that compacts a conversation. It uses the API's own compaction if it can, and else asks for a summary."""

import time

from msgspec.structs import replace

from goppi.claude.prices import Bill
from goppi.claude.quotes import quote_next_request
from goppi.claude.stream import Reader
from goppi.core import model_texts
from goppi.core.compaction import Compact
from goppi.core.entries import Asked, Compacted, RequestFailed
from goppi.core.steps import Finish
from goppi.core.values import Json, text_block, text_of
from goppi.runtime import requests
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.repairs import Repairer
from goppi.runtime.requests import ModelRequest, Recovery

_SUMMARY_TOKENS = 8_000
_LEAST_SUMMARY_TOKENS = 2_000  # A summary that is cut off costs money and is useless.


async def compact(run: ActiveRun, recovery: Recovery, step: Compact) -> Finish | None:
    if unsendable := await recovery.repairer.prepare(None, step.messages):
        return unsendable
    request = CompactionRequest(run, recovery.repairer, step)
    if not await requests.make(request):
        return run.node.out_of_money()
    return await recovery.after(request)


class CompactionRequest(ModelRequest):
    def __init__(self, run: ActiveRun, repairer: Repairer, step: Compact) -> None:
        template = run.template
        server_can_compact = template.server_can_compact and run.transport.first_party
        self._messages = step.messages
        self._by_server = server_can_compact and not step.failures
        # Forbidding tools loses the cached history. So it is done only after our own request for a summary has failed.
        self._forbids_tools = step.failures > (1 if server_can_compact else 0)
        self._one_hour = run.wants_one_hour()
        quote = quote_next_request(
            template,
            run.state,
            model_texts.COMPACT,
            run.pricer,
            forbids_tools=self._forbids_tools or self._by_server,
            one_hour=self._one_hour,
        )
        quote = replace(quote, least=max(quote.least, _LEAST_SUMMARY_TOKENS))
        super().__init__(run, repairer, quote, max(template.setup.max_tokens, _SUMMARY_TOKENS), Reader())

    def start_entry(self, reserved: float) -> Asked:
        return Asked(
            at=time.time(),
            max_tokens=self.max_tokens,
            reserved=reserved,
            note=model_texts.COMPACT,
            forbids_tools=self._forbids_tools,
            one_hour=self._one_hour,
            compacts=self._messages,
            by_server=self._by_server,
            first_party=self.run.transport.first_party,
            platform=self.run.transport.platform.name,
        )

    def reply_entry(self, bill: Bill, seconds: float) -> Compacted | RequestFailed:
        stop_reason = self.reader.message["stop_reason"]
        request_id = self.reader.headers.get("request-id")
        summary = self._summary()
        if summary is None:
            return RequestFailed(
                at=time.time(),
                error=f"the request for a summary gave none ({stop_reason})",
                usage=bill.usage,
                cost=bill.cost,
                seconds=seconds,
                request_id=request_id,
                cause="too_long" if stop_reason == "model_context_window_exceeded" else "no_summary",
            )
        template = self.run.template
        restates_task = self.run.state.conversation.will_restate_task(self._messages)
        # Newer models bind thinking to the messages that are now gone. Models with a thinking budget need it kept.
        thinking = template.setup.fields.get("thinking") or {}
        return Compacted(
            at=time.time(),
            summary=summary,
            note=model_texts.TASK_FOLLOWS if restates_task else model_texts.AFTER_SUMMARY,
            keeps_thinking=template.model.known and thinking.get("type") == "enabled",
            keeps_citations=False,
            usage=bill.usage,
            cost=bill.cost,
            seconds=seconds,
            request_id=request_id,
            estimated=bill.estimated,
            split=bill.split,
        )

    def _summary(self) -> Json | None:
        content = self.reader.message["content"]
        stop_reason = self.reader.message["stop_reason"]
        if not self._by_server:
            text = text_of(content).strip()
            return text_block(model_texts.SUMMARY_OPENING + text) if text and stop_reason == "end_turn" else None
        blocks = [block for block in content if block["type"] == "compaction" and block.get("content")]
        if not blocks or stop_reason != "compaction":
            return None
        # A stream opens the block with null fields, which the API does not take back.
        return {name: value for name, value in blocks[0].items() if value is not None}
