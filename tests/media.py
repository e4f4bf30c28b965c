"""Small makers of real images and PDFs, for tests that send media."""

import io
import random

from PIL import Image
from pypdf import PdfWriter


def png(width: int = 8, height: int = 8, noise: bool = False) -> bytes:
    """A PNG of one colour, or of noise, which takes three bytes a pixel because it cannot be compressed."""
    return image("PNG", width, height, noise)


def jpeg(width: int = 8, height: int = 8, noise: bool = False) -> bytes:
    return image("JPEG", width, height, noise)


def image(kind: str, width: int = 8, height: int = 8, noise: bool = False) -> bytes:
    """An image in any format that Pillow writes, such as "GIF", "WEBP" or "BMP"."""
    if noise:
        picture = Image.frombytes("RGB", (width, height), random.Random(0).randbytes(3 * width * height))
    else:
        picture = Image.new("RGB", (width, height), "steelblue")
    saved = io.BytesIO()
    picture.save(saved, kind, compress_level=1)
    return saved.getvalue()


def pdf(pages: int = 1, password: str | None = None) -> bytes:
    """A PDF of blank pages, locked if it is given a password."""
    writer = PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(width=200, height=200)
    if password is not None:
        writer.encrypt(password)
    saved = io.BytesIO()
    writer.write(saved)
    return saved.getvalue()
