"""The stand-in's rules for images and PDFs, on real files."""

import base64
import zlib

import pytest
from long_runs import OLD_HAIKU
from media import image, jpeg, pdf, png
from PIL import Image
from raw_requests import answered, ask, result, said, text, user

from goppi.testing import ScriptedModel

TOO_LARGE = "At least one of the image dimensions exceed max allowed size"


def block(kind, data, media_type):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def picture(data, media_type="image/png"):
    return block("image", data, media_type)


def document(data):
    return block("document", data, "application/pdf")


def verdict(*blocks, platform="claude", **fields):
    """The list in which the refusal went and its words, or None for a request that was accepted."""
    model = ScriptedModel(["ok"], platform=platform)
    words = said(ask(model, user([*blocks, text("What is this?")]), **fields))
    assert model.refusals + model.unforeseen == ([words] if words else [])
    return words and ("avoidable" if model.refusals else "unforeseen", words)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_each_format_is_taken_whole_and_cannot_be_processed_when_truncated(kind):
    data = image(kind, 64, 64, noise=True)
    media_type = f"image/{kind.lower()}"
    assert verdict(picture(data, media_type)) is None
    assert verdict(picture(data[: len(data) // 2], media_type)) == ("unforeseen", "Could not process image")


def test_a_tall_image_in_a_result_is_refused_with_its_whole_path():
    model = ScriptedModel(["ok"])
    assert said(ask(model, *answered(result([picture(png(400, 9000))])))) == (
        f"messages.2.content.0.tool_result.content.0.image.source.base64.data: {TOO_LARGE}: 8000 pixels"
    )
    assert said(ask(model, *answered(result([picture(png(4, 8000))])))) is None
    with pytest.raises(AssertionError, match="refused 1"):
        model.verify()


@pytest.mark.parametrize("side", [10_000, 60_000])
def test_an_image_that_claims_a_huge_size_is_refused_without_being_unpacked(side):
    data = png()
    header = b"IHDR" + side.to_bytes(4) * 2 + data[24:29]
    claimed = data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]
    assert verdict(picture(claimed))[1].endswith("8000 pixels")


def test_past_twenty_images_each_must_be_smaller():
    small, wide = picture(png()), picture(png(2001, 4))
    assert verdict(wide, *[small] * 19) is None
    assert verdict(picture(png(2000, 4)), *[small] * 20) is None
    assert verdict(wide, *[small] * 20) == (
        "avoidable",
        f"messages.0.content.0.image.source.base64.data: {TOO_LARGE} for many-image requests: 2000 pixels",
    )


@pytest.mark.parametrize(("fields", "most"), [({"model": OLD_HAIKU}, 100), ({}, 600)])
def test_the_number_of_images_and_pages_depends_on_the_models_window(fields, most):
    small = picture(png())
    assert verdict(*[small] * most, **fields) is None
    assert verdict(*[small] * (most + 1), **fields) == (
        "avoidable",
        f"Too much media: 0 document pages + {most + 1} images > {most}",
    )
    longest = document(pdf(most))
    assert verdict(longest, **fields) is None
    assert verdict(longest, document(pdf()), **fields) == (
        "unforeseen",
        f"messages.0.content.1.pdf.source.base64.data: A maximum of {most} PDF pages may be provided.",
    )
    assert verdict(longest, small, **fields)[1] == f"Too much media: {most} document pages + 1 images > {most}"


@pytest.mark.parametrize(("platform", "megabytes"), [("claude", 10), ("foundry", 10), ("bedrock", 5), ("vertex", 5)])
def test_an_images_size_is_counted_in_base64(platform, megabytes):
    largest = png().ljust(megabytes * 2**20 * 3 // 4, b"\0")
    assert verdict(picture(largest), platform=platform) is None
    kind, words = verdict(picture(largest + b"\0"), platform=platform)
    assert kind == "avoidable"
    assert words.startswith(f"messages.0.content.0.image.source.base64: image exceeds {megabytes} MB maximum")


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (picture(jpeg()), "the image/png media type, but the image appears to be a image/jpeg image"),
        (picture(image("BMP"), "image/bmp"), "image.source.base64.media_type: Input should be 'image/jpeg'"),
        (picture(b""), "image cannot be empty"),
        ({"type": "image", "source": picture(b"")["source"] | {"data": "data:image/png,"}}, "invalid base64 data"),
        (block("document", pdf(), "text/plain"), "media_type: Input should be 'application/pdf'"),
        ({"type": "document", "source": {"type": "content", "content": [picture(png(4, 8001))]}}, TOO_LARGE),
    ],
)
def test_a_block_that_the_client_got_wrong_is_its_fault(sent, words):
    kind, message = verdict(sent)
    assert kind == "avoidable" and words in message


def test_an_unreadable_file_does_not_hide_a_fault_of_the_client():
    assert verdict(picture(b"not an image"), picture(png(4, 8001)))[0] == "avoidable"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pdf(password="secret"), "The PDF specified is password protected."),
        (pdf()[:200], "The PDF specified was not valid."),
        (b"<html>Please sign in</html>", "The PDF specified was not valid."),
    ],
    ids=["locked", "truncated", "html"],
)
def test_a_pdf_that_cannot_be_read_is_named_and_fails_no_test(data, words):
    assert verdict(document(data)) == ("unforeseen", f"messages.0.content.0.pdf.source.base64.data: {words}")


def test_pages_in_compressed_objects_are_counted():
    def packed(pages):
        objects = zlib.compress(b"<</Type/Pages>>" + b"<</Type/Page/Parent 1 0 R>>" * pages)
        return document(
            b"%PDF-1.5\n2 0 obj<</Type/ObjStm/Filter/FlateDecode>>stream\n" + objects + b"\nendstream\n%%EOF"
        )

    assert verdict(packed(100), model=OLD_HAIKU) is None
    assert "100 PDF pages" in verdict(packed(101), model=OLD_HAIKU)[1]


def test_an_image_that_is_sent_again_is_not_decoded_again(monkeypatch):
    opened, real_open = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.append(file) or real_open(file))
    with ScriptedModel(["ok"] * 3) as model:
        for _ in range(3):
            ask(model, user([picture(png())]))
    assert len(opened) == 1
