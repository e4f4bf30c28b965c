"""An MCP result, as what a tool returns or raises."""

import base64
import json
from typing import Any

import mcp_types as types

from goppi.core.values import text_block
from goppi.tools.context import ToolError
from goppi.tools.results import Document, Image

_ATTACHED = "(attached)"
_SHORTEST_MEDIA = 64  # Characters of base64. Anything shorter could occur in other text by chance.


def read_result(result: types.CallToolResult) -> Any:
    parts = [_part(block) for block in result.content]
    if (structured := result.structured_content) is not None:
        texts = [part for part in parts if isinstance(part, str)]
        if not _repeats(structured, texts) and not _repeats(structured, list(map(_as_json, result.content))):
            parts.append(json.dumps(structured, ensure_ascii=False, separators=(",", ":")))
    # Servers repeat an image in their structured data, and often that data in a text block.
    for data in filter(None, map(_base64_of, result.content)):
        if len(data) >= _SHORTEST_MEDIA:
            parts = [part.replace(data, _ATTACHED) if isinstance(part, str) else part for part in parts]
    if result.is_error:
        message = "\n".join(part for part in parts if isinstance(part, str))
        raise ToolError(message.strip() or "The MCP server reported an error, with no message.")
    if len(parts) <= 1:
        return parts[0] if parts else None
    return [text_block(part) if isinstance(part, str) else part for part in parts]


def _as_json(block: types.ContentBlock) -> str:
    return block.model_dump_json(by_alias=True, exclude_none=True)


def _base64_of(block: types.ContentBlock) -> str | None:
    match block:
        case types.ImageContent() | types.AudioContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.blob
    return None


def _part(block: types.ContentBlock) -> str | Image | Document:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _media(block.data, block.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"{resource.uri}:\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return _media(resource.blob, resource.mime_type or "binary data")
    return _as_json(block)


def _media(data: str, kind: str) -> str | Image | Document:
    """What the API cannot take becomes a note, so that the rest of the result is not lost."""
    try:
        if kind.startswith("image/"):
            return Image(base64.b64decode(data))
        if kind.startswith("text/") or kind in ("application/pdf", "application/json"):
            return Document(base64.b64decode(data))
    except ValueError as error:
        return f"[Left out: {kind}. {error}]"
    return f"[Left out: {kind}, which the model cannot read]"


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Most servers send their data twice, often with a wrapper such as `{"result": ...}` round one copy."""
    values = [_parsed(text) for text in texts]
    wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    return bool(texts) and any(data in (texts, values, *texts, *values) for data in [structured, *wrapped])


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
