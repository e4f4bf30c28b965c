"""A message as the API streams it."""

from collections.abc import Iterator

from goppi.core.values import Json, encode

_PIECE = 16  # Characters in a delta, unless that would make very many.
_MOST_PIECES = 200
_STREAMED_INPUT = ("tool_use", "server_tool_use", "mcp_tool_use")
_AT_THE_END = ("stop_reason", "stop_sequence", "stop_details", "container")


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
    kind = block["type"]
    if kind == "text":
        cited = [{"type": "citations_delta", "citation": citation} for citation in block.get("citations") or ()]
        return {"text": ""} | ({"citations": []} if cited else {}), [*cited, *_deltas("text", "text", block["text"])]
    if kind == "thinking":
        signature = {"type": "signature_delta", "signature": block["signature"]}
        return {"thinking": "", "signature": ""}, [*_deltas("thinking", "thinking", block["thinking"]), signature]
    if kind in _STREAMED_INPUT:
        arguments = block["input"]
        text = arguments if isinstance(arguments, str) else encode(arguments).decode() if arguments else ""
        return {"input": {}}, list(_deltas("input_json", "partial_json", text))
    if kind == "compaction":
        fields: Json = {name: block[name] for name in ("content", "encrypted_content") if name in block}
        return dict.fromkeys(fields), [{"type": "compaction_delta", **fields}]
    return {}, []


def _deltas(kind: str, field: str, text: str) -> Iterator[Json]:
    size = max(_PIECE, len(text) // _MOST_PIECES)
    for start in range(0, len(text), size):
        yield {"type": f"{kind}_delta", field: text[start : start + size]}
