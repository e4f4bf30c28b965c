import array
import base64
import io
import itertools
import json
import math
import sqlite3
from collections import namedtuple
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from media import pdf, png
from pydantic import BaseModel, SecretStr

from goppi import Document, Image, SetupError, Tool
from goppi.tools.results import result_content

PNG, PDF = png(), pdf()
IMAGE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()},
}
Row = namedtuple("Row", "id name")
CYCLE = []
CYCLE.append(CYCLE)


class Account(BaseModel):
    name: str
    password: SecretStr


@dataclass
class Price:
    amount: Decimal
    day: date


def returning(value):
    return Tool(lambda: value, name="get")


def kind(value):
    return type(value).__name__


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"문의": "결제 오류"}, '{"문의":"결제 오류"}'),
        (json.dumps({"문의": "결제 😀", "n": 1.10}), '{"문의": "결제 😀", "n": 1.1}'),
        (json.dumps(["\\ud55c", '"\x01']), '["\\\\ud55c", "\\"\\u0001"]'),
        ({"body": json.dumps(["한"])}, '{"body":"[\\"한\\"]"}'),
        ("[not JSON] \\ud55c", "[not JSON] \\ud55c"),
        ("한글".encode("utf-8-sig"), "한글"),
    ],
    ids=kind,
)
def test_hangul_reaches_the_model_literally(use, value, text):
    assert use(returning(value))["content"] == text


@given(st.recursive(st.text() | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_unescaping_never_changes_what_json_means(value):
    assert result_content(json.dumps([value])) == json.dumps([value], ensure_ascii=False)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *[(empty, "(no output)") for empty in (None, "", " \n", b"", [{"type": "text", "text": ""}])],
        (0, "0"),
        (False, "false"),
        ([], "[]"),
        ({"a": math.nan, "b": math.inf}, '{"a":NaN,"b":Infinity}'),
        ([2**200], f"[{2**200}]"),
        ("a\udc80", "a\ufffd"),
        (b"a\xff", "a\ufffd"),
        (memoryview(b"ab"), "ab"),
        ({"\udc80": b"\xff", (1, 2): date(2024, 1, 2)}, '{"\ufffd":"\ufffd","1,2":"2024-01-02"}'),
        (Account(name="김", password="x"), '{"name":"김","password":"**********"}'),
        (Price(Decimal("1.10"), date(2024, 1, 2)), '{"amount":"1.10","day":"2024-01-02"}'),
        (
            [Account.model_construct(name="\udc80", password=SecretStr("x"))],
            '[{"name":"\ufffd","password":"**********"}]',
        ),
        ([Row(1, "김")], '[{"id":1,"name":"김"}]'),
        ({"keys": {"a": 1}.keys(), "range": range(2)}, '{"keys":["a"],"range":[0,1]}'),
        (array.array("i", [1, 2]), "[1,2]"),
        (io.StringIO("a\nb"), "a\nb"),
        ({"type": "text", "text": "a record"}, '{"type":"text","text":"a record"}'),
        ({"type": "image", "source": {"camera": 1}}, '{"type":"image","source":{"camera":1}}'),
    ],
    ids=kind,
)
def test_any_value_makes_a_valid_result(use, value, text):
    result = use(returning(value))
    assert (result["content"], result.get("is_error", False)) == (text, False)


def test_generators_are_read_to_their_end(use):
    def numbers():
        yield from (1, 2)

    async def anumbers():
        yield 1
        yield 2

    assert use(numbers)["content"] == use(anumbers)["content"] == "[1,2]"


def test_a_file_or_a_buffer_just_written_gives_its_contents(use):
    Path("a.txt").write_text("한\n글", encoding="utf-8")
    assert use(Tool(lambda: Path("a.txt").open("rb"), name="read"))["content"] == "한\n글"  # noqa: SIM115
    buffer = io.BytesIO()
    buffer.write(PNG)
    assert use(returning(buffer))["content"] == [IMAGE]


def test_a_cursor_is_read_in_the_thread_that_made_it(use):
    def query():
        connection = sqlite3.connect(":memory:")
        connection.row_factory = sqlite3.Row

        def rows():
            yield from connection.execute("select '김' as name")
            connection.close()

        return rows()

    assert use(query)["content"] == '[{"name":"김"}]'


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (itertools.count(), "over 1,000,000 items"),
        (lambda: "x" * 100_000_001, "over the limit"),
        (CYCLE, "contains itself"),
        ({"a": object()}, "no useful form"),
        ({"chart": Image(PNG)}, "in a flat list"),
        ([{"type": "tool_reference", "tool_name": "get"}, "and text"], "cannot be mixed"),
        (IMAGE | {"source": IMAGE["source"] | {"path": Path("a")}}, "Path"),
    ],
    ids=kind,
)
def test_a_result_that_cannot_be_sent_says_that_the_call_ran(use, value, cause):
    result = use(returning(value() if callable(value) else value))
    assert result["is_error"]
    assert result["content"].startswith("The call ran, but")
    assert cause in result["content"]


def test_images_and_documents_become_blocks(use):
    for image in (Image(PNG), PNG, io.BytesIO(PNG), IMAGE):
        assert use(returning(image))["content"] == [IMAGE]
    blocks = use(returning(["차트", Image(PNG), {"n": 1}, Document(PDF)]))["content"]
    assert blocks[:3] == [{"type": "text", "text": "차트"}, IMAGE, {"type": "text", "text": '{"n":1}'}]
    assert blocks[3]["source"]["media_type"] == "application/pdf"


def test_a_prompt_takes_text_media_and_blocks(scripted):
    Path("메모.txt").write_bytes("환불\r\n".encode("utf-8-sig"))
    agent, model = scripted(["Done"], cache=False)
    agent.run(["보세요", " ", IMAGE, Document("메모.txt", title="메모")])
    document = {"type": "text", "media_type": "text/plain", "data": "환불\r\n"}
    assert model.requests[0].messages[0]["content"] == [
        {"type": "text", "text": "보세요"},
        IMAGE,
        {"type": "document", "source": document, "title": "메모"},
    ]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (lambda: " ", "empty"),
        (lambda: None, "A prompt is text"),
        (lambda: [{"role": "user", "content": "Hi"}], "A prompt is text"),
        (lambda: [{"type": ["text"]}], "A prompt is text"),
        (lambda: [IMAGE | {"source": IMAGE["source"] | {"data": PNG}}], "A prompt is text"),
        (lambda: [{"type": "new", "path": Path("a")}], "only JSON values"),
        (lambda: Image("missing.png"), "missing.png.*No such file"),
        (lambda: Image(io.BytesIO(PNG)), "not BytesIO"),
        (lambda: Image(PDF), "must be PNG"),
        (lambda: Image(PNG + bytes(32 * 2**20)), "32 MB at most"),
        (lambda: Document("한글".encode("cp949")), "PDF or UTF-8"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_request(scripted, prompt, message):
    with pytest.raises(SetupError, match=message):
        scripted([])[0].run(prompt())
