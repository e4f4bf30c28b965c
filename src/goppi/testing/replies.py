"""What the stand-in sends: a step of the script as a message, that message as a stream, or an error's body."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from goppi.claude.models import BEDROCK, VERTEX, Model, Platform
from goppi.core.values import Json, encode, text_of
from goppi.testing.history import Signer, declined
from goppi.testing.rules import BINDING_BETA, VERTEX_POLICY
from goppi.testing.script import Reply, Request, thinking
from goppi.testing.usage import Lookup, as_text, block_tokens, position

_DELTA_LENGTH = 16  # In characters. A long text has longer deltas, so that there are not too many.
_MOST_DELTAS = 200
_STREAMED_INPUT = ("tool_use", "server_tool_use", "mcp_tool_use")
_AT_THE_END = ("stop_reason", "stop_sequence", "stop_details", "container")
_GOOGLE_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    529: "UNAVAILABLE",
}


@dataclass(frozen=True, kw_only=True)
class Accepted:
    """A request that has passed every rule, and what the checks found out about it."""

    request: Request
    model: Model
    signer: Signer
    cache: Lookup
    room: int  # The tokens that the context window leaves for the reply.
    at: float


def generate(accepted: Accepted, reply: Reply, ids: Iterator[str], *, thinks: bool) -> Json:
    body = accepted.request.body
    content = [dict(block) for block in reply.content]
    stop_reason = reply.stop_reason
    thinks = thinks and accepted.model.binds_thinking and "thinking" not in [b["type"] for b in content]
    if thinks and content and body.get("thinking", {}).get("type", "adaptive") == "adaptive":
        content.insert(0, thinking())
    written = [block for block in content if "tool_use_id" not in block]  # A server tool's result is input.
    least = 0 if stop_reason == "refusal" else 1
    output = reply.usage.get("output_tokens", max(least, sum(map(block_tokens, written))))
    if output > (most := min(body["max_tokens"], accepted.room)):
        content = _cut(content, most / output)
        output = most
        stop_reason = "max_tokens" if most == body["max_tokens"] else "model_context_window_exceeded"
    usage = _usage_of_all_passes(accepted.cache.usage, content, body) | reply.usage | {"output_tokens": output}
    if "compaction" in body:
        summary = text_of(content) if stop_reason == "end_turn" else ""
        content = [accepted.signer.summary(summary)] if summary else []
        stop_reason = "compaction" if summary else stop_reason
        usage = {"input_tokens": 0, "output_tokens": 0, "iterations": [{"type": "compaction", **usage}]}
    for block in content:
        if block["type"] in ("tool_use", "server_tool_use"):
            block.setdefault("id", f"{'toolu' if block['type'] == 'tool_use' else 'srvtoolu'}_{next(ids)}")
    replied_by = _complete_fallbacks(content, body["model"], usage)
    _sign(content, accepted.signer)
    reports_drops = BINDING_BETA in accepted.request.betas
    return {
        "id": f"msg_{next(ids)}",
        "type": "message",
        "role": "assistant",
        "model": reply.model or replied_by,
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "stop_details": reply.stop_details,
        "usage": usage,
    } | ({"input_transformations": accepted.signer.dropped} if reports_drops else {})


def _complete_fallbacks(content: list[Json], model: str, usage: Json) -> str:
    """Complete the `fallback` blocks, give each model its own iteration in `usage`, and return the last model."""
    iterations: list[Json] = []
    written = 0
    for block in content:
        written += block_tokens(block)
        if block["type"] == "fallback":
            block.setdefault("from", {"model": model})
            iterations.append(usage | {"type": "message", "model": model, "output_tokens": written})
            model = block["to"]["model"]
            written = 0
    if iterations and "iterations" not in usage:
        usage["output_tokens"] = max(1, usage["output_tokens"] - sum(part["output_tokens"] for part in iterations))
        usage["iterations"] = [*iterations, usage | {"type": "fallback_message", "model": model}]
    return model


def _sign(content: list[Json], signer: Signer) -> None:
    """Later thinking is bound to the reply as it must be sent back, that is, without its declined blocks."""
    left_out = declined(content)
    for index, block in enumerate(content):
        if block["type"] == "thinking":
            block["signature"] = signer.sign(block["thinking"], comes_back=index not in left_out)
        elif index not in left_out:
            signer.add(position("assistant", block))


def _usage_of_all_passes(first: Json, content: list[Json], body: Json) -> Json:
    """After a server tool the model reads the whole prompt again, and the API adds up the counts."""
    usage = dict(first)
    uncached = first["input_tokens"]
    cached = first["cache_read_input_tokens"] + first["cache_creation_input_tokens"]
    for block, following in pairwise(content):
        uncached += block_tokens(block)
        if "tool_use_id" not in block or "tool_use_id" in following:
            continue
        if b'"cache_control"' in encode(body):  # The API then puts a marker of its own on the result.
            usage["cache_read_input_tokens"] += cached
            usage["cache_creation_input_tokens"] += uncached
            short = usage["cache_creation"]["ephemeral_5m_input_tokens"] + uncached
            usage["cache_creation"] = usage["cache_creation"] | {"ephemeral_5m_input_tokens": short}
            cached += uncached
            uncached = 0
        else:
            usage["input_tokens"] += uncached
    return usage


def _cut(content: list[Json], share: float) -> list[Json]:
    """The first `share` of a reply, with its last block cut short."""
    room = share * sum(map(block_tokens, content))
    for index, block in enumerate(content):
        if (size := block_tokens(block)) > room:
            field = {"text": "text", "thinking": "thinking", "tool_use": "input"}.get(block["type"])
            if field is None:
                return content[:index]
            whole = as_text(block[field])
            return [*content[:index], block | {field: whole[: int(len(whole) * room / size)]}]
        room -= size
    return content


def frame(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def stream_events(message: Json, first_pass: Json | None = None) -> list[Json]:
    """`first_pass` is the usage when the stream opens, before any server tool has added to it."""
    usage = message["usage"]
    opening = {key: value for key, value in (first_pass or usage).items() if key != "iterations"} | {"output_tokens": 1}
    start = message | dict.fromkeys(message.keys() & set(_AT_THE_END)) | {"content": [], "usage": opening}
    events: list[Json] = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, block in enumerate(message["content"]):
        empty, deltas = _split(block)
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    closing = {key: value for key, value in usage.items() if key != "cache_creation"}
    delta = {key: message[key] for key in _AT_THE_END if key in message}
    return [*events, {"type": "message_delta", "delta": delta, "usage": closing}, {"type": "message_stop"}]


def _split(block: Json) -> tuple[Json, list[Json]]:
    """The fields that are empty when the block starts, and the deltas that fill them."""
    kind = block["type"]
    if kind == "text":
        cited = [{"type": "citations_delta", "citation": citation} for citation in block.get("citations") or ()]
        return {"text": ""} | ({"citations": []} if cited else {}), [*cited, *_deltas("text", "text", block["text"])]
    if kind == "thinking":
        signature = {"type": "signature_delta", "signature": block["signature"]}
        return {"thinking": "", "signature": ""}, [*_deltas("thinking", "thinking", block["thinking"]), signature]
    if kind in _STREAMED_INPUT:
        text = as_text(block["input"]) if block["input"] else ""
        return {"input": {}}, list(_deltas("input_json", "partial_json", text))
    if kind == "compaction":
        fields: Json = {name: block[name] for name in ("content", "encrypted_content") if name in block}
        return dict.fromkeys(fields), [{"type": "compaction_delta", **fields}]
    return {}, []


def _deltas(kind: str, field: str, text: str) -> Iterator[Json]:
    size = max(_DELTA_LENGTH, len(text) // _MOST_DELTAS)
    for start in range(0, len(text), size):
        yield {"type": f"{kind}_delta", field: text[start : start + size]}


def error_body(platform: Platform, status: int, error: Json, request_id: str) -> Json | list[Json]:
    """Each cloud wraps an error in its own way."""
    message = error["message"]
    if platform is BEDROCK:
        return {"message": message}
    if platform is VERTEX:
        name = "FAILED_PRECONDITION" if message.startswith(VERTEX_POLICY) else _GOOGLE_STATUSES.get(status, "INTERNAL")
        return [{"error": {"code": status, "message": message, "status": name}}]
    return {"type": "error", "error": error, "request_id": request_id}
