import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wire import read, sse

from goppi.claude.errors import Failure
from goppi.claude.prices import Pricer
from goppi.claude.stream import Reader

STOP = {"type": "message_stop"}
CALL = {"type": "tool_use", "id": "a", "name": "f", "input": {}}


def start(**fields):
    return {"type": "message_start", "message": {"type": "message", "usage": {"input_tokens": 5}, **fields}}


def opened(index, block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def delta(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", **fields}}


def closed(index, **fields):
    return {"type": "content_block_stop", "index": index, **fields}


def ending(reason="end_turn", **fields):
    return {"type": "message_delta", "delta": {"stop_reason": reason, "container": None}, **fields}


def text(words):
    return opened(0, {"type": "text", "text": ""}), delta(0, "text", text=words), closed(0)


WHOLE = sse(start(), *text("안녕 🎉"), ending(), STOP)


def test_stream_usage_is_replaced_not_added():
    first = {"input_tokens": 7, "cache_read_input_tokens": 1000, "output_tokens": 1}
    last = {"input_tokens": None, "cache_read_input_tokens": 1000, "output_tokens": 20}
    usage = Pricer("claude-opus-5").bill(read(sse(start(usage=first), ending(usage=last), STOP))["usage"]).usage
    assert (usage.input, usage.cache_read, usage.output) == (7, 1000, 20)


@given(st.text(), st.integers(1, 50), st.sampled_from([b"\n", b"\r\n"]))
def test_any_text_survives_any_chunking_and_line_end(words, size, line_end):
    data = sse(start(), *text(words), ending(), STOP).replace(b"\n", line_end)
    assert read(*(data[at : at + size] for at in range(0, len(data), size)))["content"][0]["text"] == words


def test_a_stream_cut_at_any_byte_is_a_failure_worth_retrying():
    for length in range(len(WHOLE) - 2):
        with pytest.raises(Failure) as raised:
            read(WHOLE[:length])
        assert (raised.value.kind, raised.value.retryable) == ("broken_stream", True)


@pytest.mark.parametrize(
    "data",
    [
        WHOLE[:-2],
        b"\xef\xbb\xbf" + WHOLE,
        b": keep data: alive\n\n\n" + WHOLE,
        WHOLE.replace(b"data: ", b"data:"),
        WHOLE.replace(b"\n\n", b"\nid: 1\n\n"),
        WHOLE.replace(b', "index"', b',\ndata: "index"'),
        sse({"type": "ping"}, {"type": "new_event"}) + WHOLE,
        WHOLE + b"data: [DONE]\n\n",
        WHOLE + sse(delta(0, "text", text="late"), {"type": "error", "error": {}}),
    ],
    ids=["no last blank", "BOM", "comment", "no space", "id", "many lines", "unknown event", "DONE", "after the end"],
)
def test_other_servers_framing_reads_the_same(data):
    assert read(data) == read(*data.splitlines(keepends=True)) == read(WHOLE)


@pytest.mark.parametrize(
    "events",
    [
        [start(), *text("a"), STOP],
        [*text("a"), ending(), STOP],
        [start(), delta(3, "text", text="a"), ending(), STOP],
        [start(), opened(0, CALL), opened(1, CALL), ending(), STOP],
        [start(), opened(0, {"type": "tool_use"}), ending(), STOP],
        [start(usage={"input_tokens": "5"}), ending(), STOP],
        [start(), ending(usage={"output_tokens": -5}), STOP],
        [start(), ending(usage={"iterations": [{"input_tokens": -1}]}), STOP],
    ],
    ids=["no reason", "no start", "no block", "same id", "no id", "text count", "negative", "negative iteration"],
)
def test_a_malformed_stream_is_a_failure_that_can_still_be_billed(events):
    reader = Reader()
    with pytest.raises(Failure, match=r"malformed|stop reason"):
        read(sse(*events), reader=reader)
    assert Pricer("claude-opus-5").bill(reader.message.get("usage", {})).cost >= 0


@pytest.mark.parametrize(
    "arguments", ['{"a":1,"b":"hel', "[1]", '{"a":NaN}', '{"a":"\\ud83d"}', "[" * 100_000], ids=range(5)
)
def test_broken_arguments_are_never_filled_in(arguments):
    calls = []
    reader = Reader(on_call=lambda block, whole: calls.append((block["input"], whole)))
    events = opened(0, CALL), delta(0, "input_json", partial_json=arguments), closed(0)
    read(sse(start(), *events, ending("tool_use"), STOP), reader=reader)
    assert calls == [({}, False)] and reader.malformed == {"a": arguments}


def test_overlapping_calls_are_announced_in_order():
    calls = []
    events = [opened(0, CALL), opened(1, CALL | {"id": "b"})]
    events += [delta(index, "input_json", partial_json=f'{{"n":{index}}}') for index in (1, 0)]
    reader = Reader(on_call=lambda block, whole: calls.append((block["id"], block["input"], whole)))
    read(sse(start(), *events, closed(1), closed(0), ending("tool_use"), STOP), reader=reader)
    assert calls == [("a", {"n": 0}, True), ("b", {"n": 1}, True)]


def test_an_incomplete_block_is_left_out():
    reader = Reader(on_call=lambda *_: pytest.fail("a cut call was announced"))
    cut = opened(1, CALL), delta(1, "input_json", partial_json='{"a'), closed(1, incomplete=True)
    message = read(sse(start(), *text("a"), *cut, ending("max_tokens"), STOP), reader=reader)
    assert message["content"] == [{"type": "text", "text": "a"}] and not reader.malformed


def test_unknown_blocks_and_deltas_are_kept():
    events = opened(0, {"type": "new", "body": "a"}), delta(0, "new", body="b"), delta(0, "new", body="c", n=1)
    assert read(sse(start(), *events, ending(), STOP))["content"] == [{"type": "new", "body": "abc", "n": 1}]


def test_the_closing_event_adds_fields_and_its_nulls_erase_none():
    edits = {"applied_edits": [{"type": "clear_thinking_20251015"}]}
    message = read(sse(start(container={"id": "c"}), ending(context_management=edits), STOP))
    assert (message["type"], message["container"], message["context_management"]) == ("message", {"id": "c"}, edits)


def test_a_fallback_names_the_model_that_answered():
    block = {"type": "fallback", "from": {"model": "first"}, "to": {"model": "second"}}
    assert read(sse(start(model="first"), opened(0, block), closed(0), ending(), STOP))["model"] == "second"


def test_a_server_that_does_not_stream_still_gives_text_events():
    texts = []
    body = {"type": "message", "stop_reason": "end_turn", "content": [{"type": "text", "text": "Hi"}]}
    read(json.dumps(body).encode(), headers={"content-type": "application/json"}, reader=Reader(texts.append))
    assert texts == ["Hi"]


def test_an_endless_response_is_refused(monkeypatch):
    monkeypatch.setattr("goppi.claude.stream.MAX_RESPONSE_BYTES", 1000)
    with pytest.raises(Failure, match="the response is over"):
        read(*[b"x" * 100] * 11)
