"""Whatever a tool returns or raises, as content that makes a valid request."""

import base64
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from goppi.core import notes
from goppi.core.errors import SetupError
from goppi.core.values import Content, Json, describe, sendable, text_block, well_formed
from goppi.tools.context import ToolError

MAX_TEXT_CHARACTERS = 4_000_000  # More than any context window holds.
MAX_IMAGE_BYTES = 5 * 2**20
MAX_DOCUMENT_BYTES = 24 * 2**20
_IMAGE_TYPES = {b"\x89PNG\r\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF8[79]a": "gif", b"RIFF....WEBP": "webp"}
_ESCAPES = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})+")
# The fields that a block must have, and those that it may. A dict with any other is data.
_BLOCK_FIELDS = {
    "text": ({"text"}, {"citations"}),
    "image": ({"source"}, set()),
    "document": ({"source"}, {"title", "context", "citations"}),
    "search_result": ({"source", "title", "content"}, {"citations"}),
    "tool_reference": ({"tool_name"}, set()),
}


class _Media:
    block: Json


class Image(_Media):
    """A PNG, JPEG, GIF or WebP image for a prompt or a result: its bytes, its path or its URL."""

    def __init__(self, source: bytes | str | os.PathLike[str]) -> None:
        if _is_url(source):
            self.block = {"type": "image", "source": {"type": "url", "url": source}}
            return
        data = _read(source, MAX_IMAGE_BYTES, "An image")
        if not (kind := _image_type(data)):
            raise SetupError("An image must be PNG, JPEG, GIF or WebP")
        self.block = {"type": "image", "source": _base64(data, f"image/{kind}")}


class Document(_Media):
    """A PDF or a UTF-8 text for a prompt or a result: its bytes, its path, or the URL of a PDF."""

    def __init__(self, source: bytes | str | os.PathLike[str], *, title: str | None = None) -> None:
        if _is_url(source):
            origin = {"type": "url", "url": source}
        elif (data := _read(source, MAX_DOCUMENT_BYTES, "A document")).startswith(b"%PDF-"):
            origin = _base64(data, "application/pdf")
        else:
            try:
                origin = {"type": "text", "media_type": "text/plain", "data": data.decode("utf-8-sig")}
            except UnicodeDecodeError as error:
                raise SetupError(f"A document must be a PDF or UTF-8 text: {error}") from None
            if not origin["data"]:
                raise SetupError("The document is empty")
        self.block = {"type": "document", "source": origin} | ({"title": title} if title else {})


def _is_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("https://", "http://"))


def _read(source: bytes | str | os.PathLike[str], limit: int, what: str) -> bytes:
    size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
    if size > limit:
        raise SetupError(f"{what} may have {limit // 2**20} MB, and this one has {size / 2**20:.1f} MB")
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def _image_type(data: bytes) -> str | None:
    return next((kind for start, kind in _IMAGE_TYPES.items() if re.match(start, data, re.DOTALL)), None)


def _base64(data: bytes, media_type: str) -> Json:
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


def prompt_blocks(prompt: Any) -> list[Json]:
    blocks = []
    for part in prompt if isinstance(prompt, list | tuple) else [prompt]:
        block = text_block(part) if isinstance(part, str) else part.block if isinstance(part, _Media) else part
        if not isinstance(block, dict) or "type" not in block or not _has_its_fields(block):
            raise SetupError(f"A prompt is text, or a list of text, Image, Document and content blocks: {part!r:.100}")
        blocks.append(block)
    if not (blocks := sendable(blocks)):
        raise SetupError("The prompt is empty")
    return blocks


def result_content(value: Any) -> Content:
    """Raises `ToolError` if the value cannot be sent."""
    if isinstance(value, bytes | bytearray):
        data = bytes(value)
        is_pdf = data.startswith(b"%PDF-")
        value = Image(data) if _image_type(data) else Document(data) if is_pdf else data.decode(errors="replace")
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, Iterator):
        value = list(value)
    parts = value if isinstance(value, list | tuple) else [value]
    has_media = any(isinstance(part, _Media) or (_is_block(part) and part["type"] != "text") for part in parts)
    if has_media or (parts is value and parts and all(map(_is_block, parts))):
        return sendable([_block(part) for part in parts]) or notes.NO_OUTPUT
    return notes.NO_OUTPUT if value is None else _text(_as_json(value))


def error_content(error: BaseException) -> str:
    """Text alone, and never empty: the API refuses other error results."""
    for_the_model = isinstance(error, ToolError) or type(error).__name__ == "ToolError"  # Or the SDK's.
    message = str(error) if len(error.args) != 1 or not isinstance(error.args[0], dict | list) else error.args[0]
    message = describe(result_content(message[:20_000] if isinstance(message, str) else message)) if message else ""
    return message if for_the_model and message else f"{type(error).__name__}: {message}".removesuffix(": ")


def _has_its_fields(block: Json) -> bool:
    needed = _BLOCK_FIELDS.get(block["type"], (set(),))[0]
    kinds = {"text": str, "source": str if block["type"] == "search_result" else dict}
    return all(isinstance(block.get(name), kinds.get(name, str | list)) for name in needed)


def _is_block(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("type"), str) or value["type"] not in _BLOCK_FIELDS:
        return False
    needed, optional = _BLOCK_FIELDS[value["type"]]
    return _has_its_fields(value) and value.keys() <= {"type", "cache_control", *needed, *optional}


def _block(part: Any) -> Json:
    if isinstance(part, _Media):
        return part.block
    if not _is_block(part):
        return text_block(_text(part if isinstance(part, str) else _as_json(part)))
    block: Json = part
    return block | {"text": _text(block["text"])} if block["type"] == "text" and block["text"].strip() else block


def _text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ToolError(f"its {len(text):,} characters are over the limit of {MAX_TEXT_CHARACTERS:,}; ask for less")
    if "\\u" in text and text.lstrip().startswith(("{", "[")):
        text = _unescape_json(text)
    return notes.NO_OUTPUT if not text or text.isspace() else well_formed(text)


def _unescape_json(text: str) -> str:
    """Escapes cost several times the tokens. Only they change, so numbers and layout stay exact."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return _ESCAPES.sub(lambda run: json.dumps(json.loads(f'"{run[0]}"'), ensure_ascii=False)[1:-1], text)


def _as_json(value: Any) -> str:
    from pydantic_core import to_json

    def plain(unknown: Any) -> Any:
        if isinstance(unknown, msgspec.Struct):
            return msgspec.structs.asdict(unknown)
        return dict(unknown) if hasattr(unknown, "keys") else str(unknown)  # Such as a sqlite3.Row.

    try:
        return to_json(value, fallback=plain).decode()
    except ValueError:  # Lone surrogates, or bytes that are not UTF-8.
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=plain)
