"""What the parts of a reply must look like before goppi bills or stores them.

A journal that cannot be read again loses its run, so every field that goppi reads from a reply is checked here.
A part that a reply can do without is left out if it is wrong. Any other wrong part raises `ValueError`.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from goppi.core.replies import SERVER_CALLS
from goppi.core.values import Json

DEEPEST = 100  # Levels of JSON. Far more would overflow the stack of some later reader.
_Count = Annotated[int, Meta(ge=0, le=10**9)] | None
_Name = Annotated[str, Meta(max_length=2048)]  # The longest id of a model on Bedrock.


class _CacheCreation(Struct, gc=False):
    ephemeral_1h_input_tokens: _Count = None


class _ServerToolUse(Struct, gc=False):
    web_search_requests: _Count = None


class _Usage(Struct, gc=False):
    input_tokens: _Count = None
    output_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    cache_creation: _CacheCreation | None = None
    server_tool_use: _ServerToolUse | None = None
    model: _Name | None = None
    iterations: "list[_Usage] | None" = None


class _Block(Struct, gc=False):
    type: str
    id: str | None = None
    name: str | None = None
    tool_use_id: str | None = None
    caller: Json | None = None


class _Text(_Block):
    text: str = ""
    citations: list[Json] | None = None


class _Thinking(_Block):
    thinking: str = ""


class _Call(_Block, kw_only=True):
    id: str
    name: str
    input: Json


class _Compaction(_Block):
    content: str | None = None


class _FoundTools(_Block, kw_only=True):
    content: Json


class _Fallback(_Block):
    trigger: Json | None = None


class _Source(Struct, gc=False):
    data: str = ""


class _Media(_Block, kw_only=True):
    source: _Source


_BLOCKS: dict[str, type[_Block]] = {
    "text": _Text,
    "thinking": _Thinking,
    "compaction": _Compaction,
    "tool_search_tool_result": _FoundTools,
    "fallback": _Fallback,
    **dict.fromkeys(("tool_use", *SERVER_CALLS), _Call),
    **dict.fromkeys(("image", "document"), _Media),
}


class _Resumption(Struct, gc=False):
    token: str | None = None


class _StopDetails(Struct, gc=False):
    category: str | None = None
    resumption: _Resumption | None = None


class _Container(Struct, gc=False):
    id: str | None = None


class _Diagnostics(Struct, gc=False):
    cache_miss_reason: Json | None = None


class _Ending(Struct, gc=False):
    stop_reason: _Name | None = None


class _OptionalFields(Struct, gc=False):
    id: str | None = None
    model: _Name | None = None
    stop_details: _StopDetails | None = None
    container: _Container | None = None
    diagnostics: _Diagnostics | None = None
    context_management: Json | None = None


def checked_usage(usage: Json) -> Json:
    """Counts become money, so one that is negative, absurd or no number must not get that far."""
    msgspec.convert(usage, _Usage)
    return usage


def check_block(block: Json) -> None:
    kind = block["type"]
    if kind == "tool_result":
        raise ValueError("a reply holds a tool_result block, which only a request may")
    if kind in ("text", "thinking") and block.get(kind) is None:
        block[kind] = ""
    msgspec.convert(block, _BLOCKS.get(kind, _Block))


def check_message(message: Json) -> None:
    """For a message whose stream has ended. It is changed in place."""
    msgspec.convert(message, _Ending)
    for block in message["content"]:
        check_block(block)
    ids = [block["id"] for block in message["content"] if block["type"] == "tool_use"]
    if len(ids) != len(set(ids)):
        raise ValueError("two tool calls share an id")
    spell_out_id(message)
    for name in _OptionalFields.__struct_fields__:
        if (value := message.get(name)) is not None:
            try:
                msgspec.convert({name: value}, _OptionalFields)
            except msgspec.ValidationError:
                del message[name]


def spell_out_id(part: Json) -> None:
    """Some compatible servers number their messages and calls."""
    if isinstance(part.get("id"), int):
        part["id"] = str(part["id"])


def check_depth(value: object) -> None:
    level = [value]
    for _ in range(DEEPEST):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [inner for items in nested for inner in items]):
            return
    raise ValueError(f"its JSON is nested more than {DEEPEST} levels deep")
