"""Images, documents and other content blocks. Prompts and results can both contain them."""

import base64
import io
import os
import re
from typing import Any

from goppi.core.errors import SetupError
from goppi.core.values import Json

MAX_IMAGE_BYTES = 32 * 2**20  # The runtime shrinks an image that the API would refuse.
MAX_DOCUMENT_BYTES = 24 * 2**20
_IMAGE_TYPES = {b"\x89PNG\r\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF8[79]a": "gif", b"RIFF....WEBP": "webp"}
# The required and the optional fields of each block type. A dict with any other field is treated as plain data.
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
type Source = bytes | str | os.PathLike[str]


class Media:
    """An image or a document. It is a separate content block, so it cannot be part of JSON text."""

    block: Json


class Image(Media):
    """A PNG, JPEG, GIF or WebP image for a prompt or a result: its bytes, its path or its URL."""

    def __init__(self, source: Source) -> None:
        if _is_url(source):
            self.block = {"type": "image", "source": {"type": "url", "url": source}}
            return
        data = _read(source, MAX_IMAGE_BYTES, "An image")
        if not (kind := image_type(data)):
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


def image_type(data: bytes) -> str | None:
    return next((kind for start, kind in _IMAGE_TYPES.items() if re.match(start, data, re.DOTALL)), None)


def _base64(data: bytes, media_type: str) -> Json:
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


def has_required_fields(block: Json) -> bool:
    required = _BLOCK_FIELDS.get(block["type"], (set(),))[0]
    kinds = {"text": str, "source": str if block["type"] == "search_result" else dict}
    if not all(isinstance(block.get(name), kinds.get(name, str | list)) for name in required):
        return False
    if block["type"] not in ("image", "document"):
        return True
    source = block["source"]
    fields = _SOURCE_FIELDS.get(str(source.get("type")))
    return fields is not None and all(isinstance(source.get(name), str | list) for name in fields)


def is_block(value: Any) -> bool:
    """Whether a value that a tool returned is a content block, and not data that happens to have a `type`."""
    if not isinstance(value, dict) or not isinstance(value.get("type"), str) or value["type"] not in _BLOCK_FIELDS:
        return False
    required, optional = _BLOCK_FIELDS[value["type"]]
    return has_required_fields(value) and value.keys() <= {"type", "cache_control", *required, *optional}
