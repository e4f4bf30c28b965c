"""From a step of the script to the message that the API would send."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from goppi.claude.models import Model
from goppi.core.values import Json, encode, text_of
from goppi.testing import tokens
from goppi.testing.cache import Lookup
from goppi.testing.history import declined
from goppi.testing.rules import BINDING_BETA
from goppi.testing.script import Reply, Request, thinking
from goppi.testing.signatures import Signer


@dataclass(frozen=True)
class Accepted:
    request: Request
    model: Model
    signer: Signer
    cache: Lookup
    room: int  # What the window leaves for the reply.
    at: float


def generate(accepted: Accepted, reply: Reply, ids: Iterator[str], *, thinks: bool) -> Json:
    body = accepted.request.body
    content, stop_reason = [dict(block) for block in reply.content], reply.stop_reason
    thinks = thinks and accepted.model.binds_thinking and "thinking" not in [b["type"] for b in content]
    if thinks and content and body.get("thinking", {}).get("type", "adaptive") == "adaptive":
        content.insert(0, thinking())
    written = [block for block in content if "tool_use_id" not in block]  # A server tool's result is input.
    least = 0 if stop_reason == "refusal" else 1
    output = reply.usage.get("output_tokens", max(least, sum(map(tokens.block_tokens, written))))
    if output > (most := min(body["max_tokens"], accepted.room)):
        content, output = _cut(content, most / output), most
        stop_reason = "max_tokens" if most == body["max_tokens"] else "model_context_window_exceeded"
    usage = _over_all_passes(accepted.cache.usage, content, body) | reply.usage | {"output_tokens": output}
    if "compaction" in body:
        summary = text_of(content) if stop_reason == "end_turn" else ""
        content, stop_reason = ([accepted.signer.summary(summary)], "compaction") if summary else ([], stop_reason)
        usage = {"input_tokens": 0, "output_tokens": 0, "iterations": [{"type": "compaction", **usage}]}
    for block in content:
        if block["type"] in ("tool_use", "server_tool_use"):
            block.setdefault("id", f"{'toolu' if block['type'] == 'tool_use' else 'srvtoolu'}_{next(ids)}")
    answered_by = _hand_over(content, body["model"], usage)
    _sign(content, accepted.signer)
    reports_drops = BINDING_BETA in accepted.request.betas
    return {
        "id": f"msg_{next(ids)}",
        "type": "message",
        "role": "assistant",
        "model": reply.model or answered_by,
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "stop_details": reply.stop_details,
        "usage": usage,
    } | ({"input_transformations": accepted.signer.dropped} if reports_drops else {})


def _hand_over(content: list[Json], model: str, usage: Json) -> str:
    """Complete the `fallback` blocks, give each model its own iteration in `usage`, and return the last model."""
    iterations: list[Json] = []
    written = 0
    for block in content:
        written += tokens.block_tokens(block)
        if block["type"] == "fallback":
            block.setdefault("from", {"model": model})
            iterations.append(usage | {"type": "message", "model": model, "output_tokens": written})
            model, written = block["to"]["model"], 0
    if iterations and "iterations" not in usage:
        usage["output_tokens"] = max(1, usage["output_tokens"] - sum(part["output_tokens"] for part in iterations))
        usage["iterations"] = [*iterations, usage | {"type": "fallback_message", "model": model}]
    return model


def _sign(content: list[Json], signer: Signer) -> None:
    """Later thinking is bound to the reply as it must be sent back, which is without its declined blocks."""
    left_out = declined(content)
    for index, block in enumerate(content):
        if block["type"] == "thinking":
            block["signature"] = signer.sign(block["thinking"], comes_back=index not in left_out)
        elif index not in left_out:
            signer.add(tokens.position("assistant", block))


def _over_all_passes(first: Json, content: list[Json], body: Json) -> Json:
    """After a server tool the model reads the whole prompt again, and the API adds up the counts."""
    usage, uncached = dict(first), first["input_tokens"]
    cached = first["cache_read_input_tokens"] + first["cache_creation_input_tokens"]
    for block, following in pairwise(content):
        uncached += tokens.block_tokens(block)
        if "tool_use_id" not in block or "tool_use_id" in following:
            continue
        if b'"cache_control"' in encode(body):  # The API then puts a marker of its own on the result.
            usage["cache_read_input_tokens"] += cached
            usage["cache_creation_input_tokens"] += uncached
            short = usage["cache_creation"]["ephemeral_5m_input_tokens"] + uncached
            usage["cache_creation"] = usage["cache_creation"] | {"ephemeral_5m_input_tokens": short}
            cached, uncached = cached + uncached, 0
        else:
            usage["input_tokens"] += uncached
    return usage


def _cut(content: list[Json], share: float) -> list[Json]:
    """The first `share` of a reply, with its last block cut short."""
    room = share * sum(map(tokens.block_tokens, content))
    for index, block in enumerate(content):
        if (size := tokens.block_tokens(block)) > room:
            field = {"text": "text", "thinking": "thinking", "tool_use": "input"}.get(block["type"])
            if field is None:
                return content[:index]
            whole = block[field] if isinstance(block[field], str) else encode(block[field]).decode()
            return [*content[:index], block | {field: whole[: int(len(whole) * room / size)]}]
        room -= size
    return content
