"""Images and documents: the API's limits for them, and the repairs that keep a request within those limits."""

import base64
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

lazy from PIL import Image, ImageOps, UnidentifiedImageError

from goppi.claude.models import Model, Platform
from goppi.claude.repairs.drafts import MEDIA, Draft, Editor, Part
from goppi.core.entries import Repaired
from goppi.core.values import Json, encode

_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
_JPEG_QUALITY = 85
_SHRINK_STEP = 0.7  # Each further try has about half the pixels.

_LONGEST_SIDE = 8_000  # In pixels.
_MANY_IMAGES = 20
_LONGEST_SIDE_OF_MANY = 2_000
_LEAST_IMAGE_BYTES = 200_000  # A smaller image is hard to read, so older ones are removed instead.
# Each repair loses the cache from its first edit on, so it should make enough room for several turns.
_FILLED_AFTER_REPAIR = 0.75


class UnsendablePrompt(Exception):
    """The API refuses part of the run's own prompt. Without that part, the model would answer another question."""


def _most_images(model: Model) -> int:
    return 100 if model.window <= 200_000 else 600


def _data_of(part: Part) -> str:
    source = part.block.get("source")
    return str(source["data"]) if isinstance(source, dict) and source.get("type") == "base64" else ""


def bytes_of_media(draft: Draft) -> int:
    return sum(len(_data_of(part)) for part in draft.parts)


def wants_citations(draft: Draft) -> bool:
    settings = (part.block.get("citations") for part in draft.parts if part.kind in ("document", "search_result"))
    return any(isinstance(setting, dict) and setting.get("enabled") for setting in settings)


def undecodable(draft: Draft) -> Iterator[Part]:
    for part in draft.parts:
        if part.kind == "image" and (data := _data_of(part)):
            try:
                _decode_whole(data)
            except _Unreadable:
                yield part


class MediaLimits:
    """Checks a request before it is sent. Keep one for each run, since it remembers the images it has measured."""

    def __init__(self, platform: Platform, model: Model) -> None:
        self._platform = platform
        self._model = model
        self._headers: dict[int, _ImageHeader | None] = {}

    def checks(self, setup_bytes: int) -> list[Callable[[Draft], Repaired | None]]:
        """The checks, in order. Apply each one's repair to the draft before calling the next."""
        room = self._platform.request_bytes - setup_bytes
        check_total = partial(self._check_total, room=room)
        return [self._check_links, _check_results, self._check_count, self._check_sizes, check_total]

    def _check_links(self, draft: Draft) -> Repaired | None:
        if self._platform.takes_links:
            return None
        links = [part for part in draft.parts if part.kind in MEDIA and part.block["source"]["type"] in ("url", "file")]
        why = f"{self._platform.name} takes no URL or uploaded file, only the bytes themselves"
        if any(part.path in draft.prompt for part in links):
            raise UnsendablePrompt(why)
        return draft.without_parts(links, why)

    def _check_count(self, draft: Draft) -> Repaired | None:
        count = sum(part.kind == "image" for part in draft.parts)
        most = _most_images(self._model)
        if count <= most:
            return None
        why = f"a request may hold only {most} images"
        removable = [part for part in draft.removable if part.kind == "image"]
        if count - len(removable) > most:
            raise UnsendablePrompt(why)
        older = sum(not draft.is_new(part) for part in removable)
        excess = max(count - most, min(older, count - int(most * _FILLED_AFTER_REPAIR)))
        return draft.without_parts(removable[:excess], why)

    def _check_sizes(self, draft: Draft) -> Repaired | None:
        found = [part for part in draft.parts if part.kind == "image"]
        longest = _LONGEST_SIDE_OF_MANY if len(found) > _MANY_IMAGES else _LONGEST_SIDE
        editor = Editor(draft)
        most_bytes = self._platform.image_bytes
        for part in filter(_data_of, found):
            header = self._header(part)
            if len(_data_of(part)) > most_bytes or (header and header.longest_side > longest):
                _shrink(draft, editor, part, longest, most_bytes)
            elif header and header.media_type != part.block["source"]["media_type"]:
                editor.put(part.path, _image(part, header.media_type, _data_of(part)))
        return editor.repair("images were converted to keep within the API's limits")

    def _check_total(self, draft: Draft, room: int) -> Repaired | None:
        media = bytes_of_media(draft)
        excess = len(encode(draft.messages)) - room if media else 0
        own = sum(len(_data_of(part)) for part in draft.parts if part.kind == "document" and part.path in draft.prompt)
        if own > room:
            megabytes = self._platform.request_bytes // 2**20
            raise UnsendablePrompt(f"its documents, as base64, are over the {megabytes} MB that a request may have")
        return fitted(draft, int((media - excess) * _FILLED_AFTER_REPAIR)) if 0 < excess < media else None

    def _header(self, part: Part) -> _ImageHeader | None:
        """None if Pillow cannot read the image. It is then sent as it is, and the API decides."""
        key = hash(data := _data_of(part))
        if key not in self._headers:
            self._headers[key] = None
            with suppress(_Unreadable):
                self._headers[key] = _read_header(data)
        return self._headers[key]


def fitted(draft: Draft, most_bytes: int) -> Repaired | None:
    """Bring all the media together down to `most_bytes`: first by shrinking images, and then by removing the oldest."""
    editor = Editor(draft)
    why = "the request was too large"
    sizes = {part.path: len(_data_of(part)) for part in draft.parts if _data_of(part)}
    pictures = [part for part in draft.parts if part.kind == "image" and part.path in sizes]
    documents = sum(sizes.values()) - sum(sizes[part.path] for part in pictures)
    share = max(_LEAST_IMAGE_BYTES, (most_bytes - documents) // max(1, len(pictures)))
    for part in pictures:
        if sizes[part.path] > share:
            sizes[part.path] = _shrink(draft, editor, part, _LONGEST_SIDE_OF_MANY, share)
    excess = sum(sizes.values()) - most_bytes
    # A file that is too large even alone is removed first, so that no other is removed for its sake.
    removable = [part for part in draft.removable if sizes.get(part.path)]
    for part in sorted(removable, key=lambda part: sizes[part.path] <= most_bytes):
        if excess <= 0:
            break
        editor.remove(part, why)
        excess -= sizes[part.path]
    return editor.repair(why)


def _check_results(draft: Draft) -> Repaired | None:
    editor = Editor(draft)
    editor.fix_results()
    return editor.repair("search results cannot stand beside other content, so they went as text")


def _shrink(draft: Draft, editor: Editor, part: Part, longest_side: int, most_bytes: int) -> int:
    """Shrink the image, or remove it if it cannot be read. Returns its new size in bytes."""
    try:
        media_type, data = _shrunk(_data_of(part), longest_side, most_bytes)
    except _Unreadable as error:
        why = f"the image is too large to send, and cannot be shrunk ({error})"
        if part.path in draft.prompt:
            raise UnsendablePrompt(why) from None
        editor.remove(part, why)
        return 0
    editor.put(part.path, _image(part, media_type, data))
    return len(data)


def _image(part: Part, media_type: str, data: str) -> Json:
    return part.block | {"source": {"type": "base64", "media_type": media_type, "data": data}}


# Reading and shrinking images. Pillow is imported lazily, so that only a run with images waits for that.


class _Unreadable(Exception):
    pass


class _TooManyPixels(_Unreadable):
    """Pillow will not open it, since decoding it could fill the memory."""


class _ImageHeader(NamedTuple):
    media_type: str
    longest_side: int


@contextmanager
def _opened(data: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(base64.b64decode(data)), formats=["PNG", "JPEG", "GIF", "WEBP"]) as image:
            yield image
    except UnidentifiedImageError:  # Pillow's message has a memory address in it, so we give our own.
        raise _Unreadable("it is not a PNG, JPEG, GIF or WebP image") from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise _TooManyPixels("it has too many pixels") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise _Unreadable(str(error)) from None


def _read_header(data: str) -> _ImageHeader:
    try:
        with _opened(data) as image:
            return _ImageHeader(_MEDIA_TYPES[image.format or ""], max(image.size))
    except _TooManyPixels:
        return _ImageHeader("", sys.maxsize)


def _decode_whole(data: str) -> None:
    """Decode the whole image, to find out whether the file was cut short."""
    with _opened(data) as image:
        image.load()


def _shrunk(data: str, longest_side: int, most_bytes: int) -> tuple[str, str]:
    """The media type and base64 of a copy that is within both limits. A screenshot stays a PNG if that fits."""
    with _opened(data) as original:
        is_photo = original.format in ("JPEG", "MPO")
        original.draft("RGB", (longest_side, longest_side))  # A JPEG is then decoded at a smaller size.
        image = ImageOps.exif_transpose(original)  # The copy will lack the tag that says which way is up.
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
        image = _scaled(image, int(max(image.size) * _SHRINK_STEP))
    return "image/jpeg", data


def _scaled(image: Image.Image, longest_side: int) -> Image.Image:
    scale = min(1, longest_side / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3)


def _encoded(image: Image.Image, format: str) -> str:
    image.save(buffer := io.BytesIO(), format, quality=_JPEG_QUALITY)
    return base64.b64encode(buffer.getbuffer()).decode()
