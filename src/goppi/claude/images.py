"""Measuring and shrinking the images in a request. Importing this imports Pillow, so only a run with images does."""

import base64
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
_JPEG_QUALITY = 85
_SMALLER = 0.7  # Each further try has about half the pixels.


class Unreadable(Exception):
    pass


class TooManyPixels(Unreadable):
    """Pillow will not open it, since decoding it could fill the memory."""


class Header(NamedTuple):
    media_type: str
    longest_side: int


@contextmanager
def _opened(data: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(base64.b64decode(data)), formats=["PNG", "JPEG", "GIF", "WEBP"]) as image:
            yield image
    except UnidentifiedImageError:  # Its message has an address in memory.
        raise Unreadable("it is not a PNG, JPEG, GIF or WebP image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooManyPixels("it has too many pixels") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise Unreadable(str(error)) from None


def header(data: str) -> Header:
    try:
        with _opened(data) as image:
            return Header(_MEDIA_TYPES[image.format or ""], max(image.size))
    except TooManyPixels:
        return Header("", sys.maxsize)


def check(data: str) -> None:
    """Decode all of it, which finds a file that was cut short."""
    with _opened(data) as image:
        image.load()


def shrunk(data: str, longest_side: int, most_bytes: int) -> tuple[str, str]:
    """The media type and the base64 of a version that keeps to both limits. A screenshot stays a PNG if that fits."""
    with _opened(data) as original:
        is_photo = original.format in ("JPEG", "MPO")
        original.draft("RGB", (longest_side, longest_side))  # A JPEG is then decoded at a smaller size.
        image = ImageOps.exif_transpose(original)  # The copy loses the tag that says which way is up.
        if image.mode.startswith("I"):  # Converting sixteen-bit grey would turn nearly all of it white.
            image = image.point(lambda value: value / 256)
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return _within(_scaled(image, longest_side), most_bytes, is_photo=is_photo)


def _within(image: Image.Image, most_bytes: int, *, is_photo: bool) -> tuple[str, str]:
    if not is_photo and len(data := _encoded(image, "PNG")) <= most_bytes:
        return "image/png", data
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    while len(data := _encoded(image, "JPEG")) > most_bytes and max(image.size) > 1:
        image = _scaled(image, int(max(image.size) * _SMALLER))
    return "image/jpeg", data


def _scaled(image: Image.Image, longest_side: int) -> Image.Image:
    scale = min(1, longest_side / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3)


def _encoded(image: Image.Image, format: str) -> str:
    image.save(buffer := io.BytesIO(), format, quality=_JPEG_QUALITY)
    return base64.b64encode(buffer.getbuffer()).decode()
