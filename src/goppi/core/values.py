"""JSON values and content blocks, as the API and the journal hold them."""

from hashlib import blake2b
from typing import Any, Literal

import msgspec

type Json = dict[str, Any]
type Content = str | list[Json]
type Effect = Literal["read", "write", "irreversible"]

DAY = 86_400  # Seconds.
ONLY_AMONG_THEIR_KIND = ("search_result", "tool_reference")  # In a result, the API refuses any other block beside them.

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def digest(value: object) -> str:
    """A name for a JSON value that ignores the order of keys."""
    return blake2b(_encode_sorted(value), digest_size=16).hexdigest()


def copied(value: Any) -> Any:
    """A JSON value that shares nothing with the original."""
    return value if isinstance(value, str) else decode(encode(value))


def well_formed(value: Any) -> Any:
    """`value` with each lone surrogate replaced, since no UTF-8 document can hold one."""
    if isinstance(value, str):
        try:
            if not value.isascii():
                value.encode()
            return value
        except UnicodeEncodeError:
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {well_formed(key): well_formed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed(item) for item in value]
    return value


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def as_blocks(content: Content) -> list[Json]:
    return [text_block(content)] if isinstance(content, str) else content


def text_of(blocks: list[Json]) -> str:
    return "".join([block["text"] for block in blocks if block["type"] == "text"])


def describe(content: Content) -> str:
    """Content as plain text, with a placeholder for each block that is not text."""
    return "\n".join(b["text"] if b["type"] == "text" else f"[{b['type']}]" for b in as_blocks(content))


def unmarked(block: Json) -> Json:
    return {key: value for key, value in block.items() if key != "cache_control"}


def uncited(block: Json) -> Json:
    return text_block(block["text"]) if block["type"] == "text" and "citations" in block else block


def sendable(blocks: list[Json]) -> list[Json]:
    """Blocks from a user or a tool, made safe to send. The API refuses blank text and a fifth cache marker."""
    return [unmarked(block) for block in well_formed(blocks) if block["type"] != "text" or block["text"].strip()]
