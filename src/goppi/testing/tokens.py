"""The stand-in's own token counts, and a request as the sequence of blocks that the API sees."""

from dataclasses import dataclass
from hashlib import blake2b

import msgspec

from goppi.core.values import Json, as_blocks, encode

_MEDIA_TOKENS = 1_600
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def text_tokens(text: str) -> int:
    """Four ASCII characters to a token, and one token for any other character."""
    plain = len(text) if text.isascii() else len(text.encode("ascii", "ignore"))
    return (plain + 3) // 4 + len(text) - plain


def block_tokens(block: Json) -> int:
    match block.get("type"):
        case "text":
            return text_tokens(block["text"])
        case "thinking":
            return text_tokens(block["thinking"])
        case "tool_result":
            return 5 + sum(map(block_tokens, as_blocks(block.get("content", ""))))
        case "tool_use":
            arguments = block["input"] if isinstance(block["input"], str) else encode(block["input"]).decode()
            return 5 + text_tokens(block["name"] + arguments)
        case "image" | "document" if block["source"]["type"] != "text":
            return _MEDIA_TOKENS
        case "fallback":
            return 0
    return text_tokens(encode(block).decode())


@dataclass(frozen=True, slots=True)
class Position:
    section: str  # tools, system, or a message's role
    block: Json
    data: bytes  # Without its cache marker.
    tokens: int


def positions(body: Json) -> list[Position]:
    """In prefix order. Deferred tools stand outside the prefix."""
    blocks = [("tools", tool) for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    blocks += [("system", block) for block in as_blocks(body.get("system") or [])]
    blocks += [(m["role"], block) for m in body["messages"] for block in as_blocks(m.get("content") or [])]
    deferred = {tool.get("name"): tool for tool in body.get("tools", ()) if tool.get("defer_loading")}
    return [position(section, _loaded(block, deferred) if deferred else block) for section, block in blocks]


def _loaded(block: Json, deferred: dict[str, Json]) -> Json:
    """A reference stands for the whole definition, from there on."""
    if block.get("type") == "tool_reference":
        return block | {"definition": deferred.get(block["tool_name"])}
    if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
        return block | {"content": [_loaded(part, deferred) for part in block["content"]]}
    if block.get("type") == "tool_search_tool_result":
        return block | {"loaded": [_loaded(part, deferred) for part in block["content"].get("tool_references", ())]}
    return block


def position(section: str, block: Json) -> Position:
    bare = {key: value for key, value in block.items() if key != "cache_control"} if "cache_control" in block else block
    return Position(section, block, section.encode() + _encode_sorted(bare), block_tokens(bare))


def chain(previous: bytes, data: bytes) -> bytes:
    return blake2b(previous + data, digest_size=12).digest()
