"""Whatever a tool returns or raises, as content that makes a valid request."""

import base64
import inspect
import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from goppi.core import notes
from goppi.core.errors import SetupError
from goppi.core.values import Content, Json, encode, sendable, text_block, well_formed
from goppi.tools.context import ToolError
from goppi.tools.data import Media, as_json, few_enough, listed, load_rows, unescape_json

MAX_TEXT_CHARACTERS = 100_000_000
MAX_ERROR_CHARACTERS = 20_000
MAX_IMAGE_BYTES = 32 * 2**20  # The runtime shrinks an image that the API would refuse.
MAX_DOCUMENT_BYTES = 24 * 2**20
_IMAGE_TYPES = {b"\x89PNG\r\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF8[79]a": "gif", b"RIFF....WEBP": "webp"}
# The fields that a block must have, and those that it may. A dict with any other is data.
_BLOCK_FIELDS = {
    "text": ({"text"}, {"citations"}),
    "image": ({"source"}, set()),
    "document": ({"source"}, {"title", "context", "citations"}),
    "search_result": ({"source", "title", "content"}, {"citations"}),
    "tool_reference": ({"tool_name"}, set()),
}
_SOURCE_FIELDS = {
    "base64": ("media_type", "data"),
    "text": ("media_type", "data"),
    "url": ("url",),
    "file": ("file_id",),
    "content": ("content",),
}
Source: TypeAlias = bytes | str | os.PathLike[str]


class Image(Media):
    """A PNG, JPEG, GIF or WebP image for a prompt or a result: its bytes, its path or its URL."""

    def __init__(self, source: Source) -> None:
        if _is_url(source):
            self.block = {"type": "image", "source": {"type": "url", "url": source}}
            return
        data = _read(source, MAX_IMAGE_BYTES, "An image")
        if not (kind := _image_type(data)):
            raise SetupError("An image must be PNG, JPEG, GIF or WebP")
        self.block = {"type": "image", "source": _base64(data, f"image/{kind}")}


class Document(Media):
    """A PDF or a UTF-8 text for a prompt or a result: its bytes, its path, or the URL of a PDF."""

    def __init__(self, source: Source, *, title: str | None = None) -> None:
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


def _read(source: Source, limit: int, what: str) -> bytes:
    if not isinstance(source, bytes | str | os.PathLike):
        raise SetupError(f"{what} takes bytes, a path or a URL, not {type(source).__name__}")
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise SetupError(f"{what} cannot be read from the path {str(source)!r:.200}: {error.strerror}") from None
    if len(data) > limit:
        raise SetupError(f"{what} may have {limit // 2**20} MB at most")
    return data


def _image_type(data: bytes) -> str | None:
    return next((kind for start, kind in _IMAGE_TYPES.items() if re.match(start, data, re.DOTALL)), None)


def _base64(data: bytes, media_type: str) -> Json:
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


def prompt_blocks(prompt: Any) -> list[Json]:
    blocks = []
    for part in prompt if isinstance(prompt, list | tuple) else [prompt]:
        block = text_block(part) if isinstance(part, str) else part.block if isinstance(part, Media) else part
        if not isinstance(block, dict) or not isinstance(block.get("type"), str) or not _has_its_fields(block):
            raise SetupError(f"A prompt is text, or a list of text, Image, Document and content blocks: {part!r:.100}")
        blocks.append(block)
    if not (blocks := sendable(blocks)):
        raise SetupError("The prompt is empty")
    try:
        encode(blocks)
    except TypeError as error:
        raise SetupError(f"A prompt's blocks must hold only JSON values: {error}") from None
    return blocks


def drained(value: Any) -> Any:
    """The contents of a file, a cursor or a generator; any other value as it is."""
    if isinstance(value, io.BytesIO | io.StringIO):  # Just written, so its position is at the end.
        return value.getvalue()
    if isinstance(value, io.RawIOBase | io.BufferedIOBase | io.TextIOBase):
        with value:
            return value.read(MAX_TEXT_CHARACTERS + 1)  # Past every limit, so a cut one is refused.
    return listed(value) if isinstance(value, Iterator) else value


async def adrained(value: Any) -> Any:
    if inspect.isawaitable(value):
        value = await value
    if not inspect.isasyncgen(value):
        return load_rows(drained(value))
    items = []
    async for item in value:
        items.append(item)
        few_enough(items)
    return items


def result_content(value: Any) -> Content:
    """Raises `ToolError` if the value cannot be sent."""
    value = drained(value)
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        if len(data) > MAX_TEXT_CHARACTERS:
            raise ToolError(f"it is over the limit of {MAX_TEXT_CHARACTERS:,} bytes; ask for less")
        is_pdf = data.startswith(b"%PDF-")
        value = Image(data) if _image_type(data) else Document(data) if is_pdf else data.decode("utf-8-sig", "replace")
    if isinstance(value, str):
        return _text(value)
    parts = value if isinstance(value, list | tuple) else [value]
    suspects = (part for part in parts if type(part) is not dict or "type" in part)
    has_media = any(isinstance(part, Media) or (_is_block(part) and part["type"] != "text") for part in suspects)
    if has_media or (parts is value and parts and all(map(_is_block, parts))):
        blocks = sendable([_block(part) for part in parts])
        if len({block["type"] == "tool_reference" for block in blocks}) > 1:
            raise ToolError("tool references cannot be mixed with other content")
        if not all(isinstance(part, Image | str) for part in parts):
            encode(blocks)  # Raises here, where it costs one result and not the run.
        return blocks or notes.NO_OUTPUT
    return notes.NO_OUTPUT if value is None else _text(as_json(value))


def error_content(error: BaseException) -> str:
    """Text alone, and never empty: the API refuses other error results."""
    if isinstance(error, BaseExceptionGroup):  # Its own message only counts the errors.
        return "\n".join(map(error_content, error.exceptions))[:MAX_ERROR_CHARACTERS]
    for_the_model = isinstance(error, ToolError) or type(error).__name__ == "ToolError"  # Or the SDK's.
    is_data = len(error.args) == 1 and isinstance(error.args[0], dict | list)
    message = str(error)
    if is_data:
        with suppress(Exception):  # The error itself must reach the model, whatever it holds.
            message = as_json(error.args[0])
    message = well_formed(unescape_json(message)[:MAX_ERROR_CHARACTERS]).strip()
    return message if for_the_model and message else f"{type(error).__name__}: {message}".removesuffix(": ")


def _has_its_fields(block: Json) -> bool:
    needed = _BLOCK_FIELDS.get(block["type"], (set(),))[0]
    kinds = {"text": str, "source": str if block["type"] == "search_result" else dict}
    if not all(isinstance(block.get(name), kinds.get(name, str | list)) for name in needed):
        return False
    if block["type"] not in ("image", "document"):
        return True
    source = block["source"]
    fields = _SOURCE_FIELDS.get(str(source.get("type")))
    return fields is not None and all(isinstance(source.get(name), str | list) for name in fields)


def _is_block(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("type"), str) or value["type"] not in _BLOCK_FIELDS:
        return False
    needed, optional = _BLOCK_FIELDS[value["type"]]
    return _has_its_fields(value) and value.keys() <= {"type", "cache_control", *needed, *optional}


def _block(part: Any) -> Json:
    if isinstance(part, Media):
        return part.block
    if not _is_block(part):
        return text_block(_text(part if isinstance(part, str) else as_json(part)))
    block: Json = part
    return block | {"text": _text(block["text"])} if block["type"] == "text" and block["text"].strip() else block


def _text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ToolError(f"its {len(text):,} characters are over the limit of {MAX_TEXT_CHARACTERS:,}; ask for less")
    return notes.NO_OUTPUT if not text or text.isspace() else well_formed(unescape_json(text))
