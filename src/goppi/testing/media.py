"""The API's rules for images, documents and search results."""

import base64
import io
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass

lazy from PIL import Image  # Most tests send no image, and should not wait for this import.

from goppi.claude.models import Model, Platform
from goppi.core.values import Json
from goppi.testing.history import Source
from goppi.testing.rules import Refused, Unforeseen, require

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_LONGEST_SIDE = 8_000
_MANY_IMAGES = 20
_LONGEST_SIDE_AMONG_MANY = 2_000
_PDF_PAGE = re.compile(rb"/Type\s*/Page(?![A-Za-z])")
_PDF_ENCRYPTED = re.compile(rb"/Encrypt\s*(\d+\s+\d+\s+R|<<)")
_PDF_PACKED_OBJECTS = re.compile(rb"/Type\s*/ObjStm.{0,300}?stream\r?\n", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class _File:
    """What the bytes of an image or a PDF turned out to be."""

    media_type: str | None = None
    longest_side: int = 0
    pages: int = 0
    problem: str | None = None  # Why it cannot be read.


class MediaRules:
    """The checks remember what they found in each file, because every request sends the files again."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._files: dict[tuple[str, int, int], _File] = {}

    def check(self, body: Json, sources: list[Source], model: Model) -> None:
        """What a client could have avoided is reported first, so that an unreadable file does not hide it."""
        most = 100 if model.window <= 200_000 else 600
        images = sum(block["type"] == "image" for _, block in sources)
        require(images <= most, f"Too much media: 0 document pages + {images} images > {most}")
        has_format = "format" in body.get("output_config", {})
        files = []
        for at, block in sources:
            if has_format and (block.get("citations") or {}).get("enabled"):
                raise Refused(f"{at}.{block['type']}.citations: Citations cannot be enabled with output_config.format")
            if not self._platform.takes_links:
                _refuse_links(at, block)
            match block:
                case {"type": "image", "source": {"type": "base64"} as source}:
                    files.append((at, self._image(f"{at}.image.source.base64", source, images)))
                case {"type": "document", "source": {"type": "base64"} as source}:
                    files.append((at, self._pdf(f"{at}.document.source.base64", source)))
        pages = 0
        for at, file in files:
            pages += file.pages
            if file.problem and file.media_type != "application/pdf":
                raise Unforeseen(file.problem)
            if file.problem or pages > most:
                problem = file.problem or f"A maximum of {most} PDF pages may be provided."
                raise Unforeseen(f"{at}.pdf.source.base64.data: {problem}")
        if pages + images > most:
            raise Unforeseen(f"Too much media: {pages} document pages + {images} images > {most}")

    def _image(self, at: str, source: Json, images: int) -> _File:
        declared = source["media_type"]
        size = len(source["data"])
        limit = self._platform.image_bytes
        if declared not in _IMAGE_TYPES:
            raise Refused(f"{at}.media_type: Input should be 'image/jpeg', 'image/png', 'image/gif' or 'image/webp'")
        require(size, f"{at}: image cannot be empty")
        require(size <= limit, f"{at}: image exceeds {limit >> 20} MB maximum: {size} bytes > {limit} bytes")
        file = self._read("image", at, source["data"])
        require(
            file.media_type in (None, declared),
            f"{at}: The image was specified using the {declared} media type, "
            f"but the image appears to be a {file.media_type} image",
        )
        too_large = f"{at}.data: At least one of the image dimensions exceed max allowed size"
        if images > _MANY_IMAGES and file.longest_side > _LONGEST_SIDE_AMONG_MANY:
            raise Refused(f"{too_large} for many-image requests: {_LONGEST_SIDE_AMONG_MANY} pixels")
        require(file.longest_side <= _LONGEST_SIDE, f"{too_large}: {_LONGEST_SIDE} pixels")
        return file

    def _pdf(self, at: str, source: Json) -> _File:
        require(source["media_type"] == "application/pdf", f"{at}.media_type: Input should be 'application/pdf'")
        return self._read("pdf", at, source["data"])

    def _read(self, kind: str, at: str, encoded: str) -> _File:
        key = kind, len(encoded), hash(encoded)  # The text itself is too large to keep.
        if key not in self._files:
            try:
                data = base64.b64decode(encoded, validate=True)
            except ValueError:
                raise Refused(f"{at}: invalid base64 data") from None
            self._files[key] = _read_image(data) if kind == "image" else _read_pdf(data)
        return self._files[key]


def _refuse_links(at: str, block: Json) -> None:
    match block:
        case {"type": "container_upload"}:
            raise Refused(f"{at}: Input tag 'container_upload' found using 'type' does not match any expected tag")
        case {"type": kind, "source": {"type": "url" | "file" as tag}}:
            expected = "'base64'" if kind == "image" else "'base64', 'content', 'text'"
            raise Refused(
                f"{at}.{kind}.source: Input tag '{tag}' found using 'type' does not match any of the expected tags: "
                + expected
            )


def _read_image(data: bytes) -> _File:
    try:
        with Image.open(io.BytesIO(data)) as image:
            if max(image.size) <= _LONGEST_SIDE:
                image.load()
            # Pillow has a name of its own for a JPEG that holds several pictures, as many phones write them.
            kind = "jpeg" if image.format == "MPO" else str(image.format).lower()
            return _File(media_type=f"image/{kind}", longest_side=max(image.size))
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        return _File(longest_side=_LONGEST_SIDE + 1)
    except OSError, SyntaxError, ValueError:
        return _File(problem="Could not process image")


def _read_pdf(data: bytes) -> _File:
    """Search the bytes for pages and for a password. The file is not parsed."""
    pages = len(_PDF_PAGE.findall(data))
    for packed in _PDF_PACKED_OBJECTS.finditer(data):
        with suppress(zlib.error):
            objects = zlib.decompressobj().decompress(data[packed.end() : data.find(b"endstream", packed.end())], 2**24)
            pages += len(_PDF_PAGE.findall(objects))
    is_whole = b"%PDF-" in data[:1024] and b"%%EOF" in data
    if is_whole and _PDF_ENCRYPTED.search(data):
        return _File(media_type="application/pdf", problem="The PDF specified is password protected.")
    if not (is_whole and pages):
        return _File(media_type="application/pdf", problem="The PDF specified was not valid.")
    return _File(media_type="application/pdf", pages=pages)
