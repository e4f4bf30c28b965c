"""Whatever a server sends, the run ends in an orderly way, its bill is sane, and its journal can be read again."""

import asyncio
import copy
import json
import re
import socket
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from test_stream import CALL, STOP, closed, delta, ending, opened, start, text
from wire import KEY, read, sse

from goppi import Agent, Retries, RunError, tool
from goppi.agent import config_of
from goppi.claude.errors import Failure
from goppi.claude.stream import Reader
from goppi.claude.transports.base import Transport

COUNTS = {
    "input_tokens": 5,
    "output_tokens": 7,
    "cache_read_input_tokens": 10,
    "cache_creation_input_tokens": 20,
    "cache_creation": {"ephemeral_1h_input_tokens": 20},
    "server_tool_use": {"web_search_requests": 1},
}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "tool_search_tool_bm25", "input": {}}
VALID = [
    start(id="msg_1", model="claude-sonnet-5-6", usage=COUNTS, diagnostics={"cache_miss_reason": {"type": "x"}}),
    opened(0, {"type": "thinking", "thinking": ""}),
    delta(0, "thinking", thinking="Hm"),
    delta(0, "signature", signature="sig"),
    closed(0),
    opened(1, {"type": "fallback", "to": {"model": "claude-opus-5"}, "trigger": {"category": "cyber"}}),
    opened(2, SEARCH),
    opened(3, {"type": "tool_search_tool_result", "tool_use_id": "s", "content": {"tool_references": []}}),
    opened(4, {"type": "text", "text": "", "citations": None}),
    delta(4, "text", text="Looking"),
    delta(4, "citations", citation={"cited_text": "a"}),
    opened(5, CALL | {"name": "look", "caller": {"type": "direct"}}),
    delta(5, "input_json", partial_json='{"what": "a"}'),
    delta(5, "new", note=1),
    closed(5),
    {
        "type": "message_delta",
        "delta": {
            "stop_reason": "tool_use",
            "stop_details": {"category": None, "resumption": {"type": "unavailable", "token": "t"}},
            "container": {"id": "c"},
        },
        "context_management": {"applied_edits": []},
        "usage": COUNTS | {"iterations": [COUNTS | {"type": "message", "model": "claude-opus-5"}]},
    },
    STOP,
]
GOOD = sse(start(), *text("Fine"), ending(), STOP)
DEEP = json.loads("[" * 300 + "]" * 300)
REMOVED = object()
WORDS = ["", "\0", "refusal", "pause_turn", "max_tokens", "available", "compaction", "tool_result", "image", "text"]
VALUES = [REMOVED, None, True, 3, -100_000, 10**30, 1.5, [], [1], ["a"], {}, {"a": 1}, DEEP, "tool_use", *WORDS]
FIELDS = ["id", "name", "type", "input", "text", "content", "usage", "model", "caller", "tool_use_id", "stop_reason"]


def places_in(value, path=()):
    """Every place that holds a value, and in each object the places of fields that goppi reads somewhere."""
    if isinstance(value, dict):
        yield from ((*path, name) for name in FIELDS if name not in value)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places_in(item, (*path, key))


def mutated(changes):
    events = json.loads(json.dumps(VALID))
    for (*parents, last), value in changes:
        with suppress(LookupError, TypeError):  # An earlier change has removed this place.
            holder = events
            for key in parents:
                holder = holder[key]
            if value is REMOVED:
                del holder[last]
            else:
                holder[last] = value if value is DEEP else copy.deepcopy(value)
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


class Canned(Transport):
    """Sends these bodies in turn, and good ones after them."""

    def __init__(self, *bodies):
        self.bodies = list(bodies)

    async def send(self, body, betas, reader):
        reader.begin(200, {})
        reader.feed(self.bodies.pop(0) if self.bodies else GOOD)


@tool(effect="write")
async def look(what: str = "") -> str:
    """Look."""
    return "Seen"


async def play(*bodies):
    """The run as it ended, after checking it against what the store gives back."""
    server = Canned(*bodies)
    agent = Agent(client=server, tools=[look], store=":memory:", retries=Retries(seconds=0))
    events = []
    with suppress(RunError):
        await agent.arun("Hi", on_event=events.append)
    run = events[-1].run
    assert (await agent.aget(run.id)).to_dict() == run.to_dict()
    assert 0 <= run.cost < 1 and all(isinstance(event.text, str) for event in events if event.type == "text")
    # A change of model rewrites the whole history, which reads more of each block.
    other = Agent(client=server, tools=[look], store=":memory:", model="claude-opus-5")
    config_of(other).inherit(config_of(agent), {})
    assert (await other.arun("More", after=run.id)).text == "Fine"
    return run


@settings(max_examples=250)
@given(st.lists(st.tuples(st.sampled_from(list(places_in(VALID))), st.sampled_from(VALUES)), min_size=1, max_size=3))
@example([((0, "message", "model"), 3)])
@example([((15, "delta", "stop_reason"), 3)])
@example([((15, "delta", "container", "id"), 3)])
@example([((15, "delta", "usage"), "text")])
@example([((6, "content_block", "id"), REMOVED)])
@example([((13, "delta", "input"), [1])])
def test_no_change_to_a_stream_breaks_the_journal_or_the_bill(changes):
    asyncio.run(play(mutated(changes)))


def test_the_stream_that_is_mutated_is_a_good_one():
    run = asyncio.run(play(mutated([])))
    assert run.status == "done" and [(call.input, call.text) for call in run.turns[0].calls] == [
        ({"what": "a"}, "Seen")
    ]


@pytest.mark.parametrize(
    "usage",
    [
        {"server_tool_use": {"web_search_requests": -100_000}},
        {"cache_creation": {"ephemeral_1h_input_tokens": -5}},
        {"output_tokens": 10**30},
    ],
)
def test_a_count_that_cannot_be_true_is_a_broken_stream(usage):
    run = asyncio.run(play(sse(start(), *text("Hi"), ending(usage=usage), STOP)))
    assert (run.status, run.reason) == ("failed", "broken_stream")


def test_numeric_ids_are_taken_as_text():
    call = opened(0, CALL | {"id": 7, "name": "look"})
    assert read(sse(start(id=12), ending(), STOP))["id"] == "12"
    run = asyncio.run(play(sse(start(id=12), call, ending("tool_use"), STOP)))
    assert run.status == "done" and [call.id for call in run.turns[0].calls] == ["7"]


@pytest.mark.parametrize(
    ("arguments", "outcome"), [('{"what": "a"}', "ok"), (None, "ok"), ([1], "invalid"), ("what", "invalid")]
)
def test_arguments_that_come_as_text_are_parsed_and_others_are_explained_to_the_model(arguments, outcome):
    call = opened(0, CALL | {"name": "look", "input": arguments})
    run = asyncio.run(play(sse(start(), call, ending("tool_use"), STOP)))
    assert [call.outcome for call in run.turns[0].calls] == [outcome]


def test_arguments_that_are_nested_too_deeply_are_explained_to_the_model():
    events = opened(0, CALL | {"name": "look"}), delta(0, "input_json", partial_json=json.dumps({"what": DEEP}))
    run = asyncio.run(play(sse(start(), *events, ending("tool_use"), STOP)))
    assert run.status == "done" and "not a valid JSON object" in run.turns[0].calls[0].text


@pytest.mark.parametrize("content", [3, "Hi", [None], [{"type": "text", "text": 3}], DEEP], ids=range(5))
def test_a_server_that_does_not_stream_is_checked_too(content):
    body = json.dumps({"type": "message", "stop_reason": "end_turn", "content": content}).encode()
    with pytest.raises(Failure):
        read(body, headers={"content-type": "application/json"})


def test_a_request_id_that_is_not_text_is_left_out():
    async def answer(reader, writer):
        await reader.readexactly(int(re.findall(rb"Length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[0]))
        head = b"HTTP/1.1 200 OK\r\nrequest-id: \xff\xfe\r\ncontent-length: %d\r\n\r\n" % len(GOOD)
        writer.write(head + GOOD)
        writer.close()

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = await asyncio.start_server(answer, sock=listener)
            run = await Agent(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", api_key=KEY).arun("Hi")
            server.close()
        return run

    run = asyncio.run(main())
    assert (run.text, run.turns[0].request_id) == ("Fine", None)


# At these sizes, work that grows with the square would take far longer than a test may.


def test_many_lines_without_a_blank_one_are_read_in_linear_time():
    comments = [b": " + b"x" * 60 + b"\n"] * 300_000
    assert read(*comments, GOOD)["content"][0]["text"] == "Fine"


def test_many_citations_are_read_in_linear_time():
    citation = sse(delta(0, "citations", citation={}))
    events = sse(start(), opened(0, {"type": "text"})), citation * 400_000, sse(ending(), STOP)
    assert len(read(*events)["content"][0]["citations"]) == 400_000


def test_a_frame_may_end_between_two_chunks():
    reader = Reader()
    reader.begin(200, {})
    for chunk in (GOOD[:-1], b"\r", b"\n"):
        reader.feed(chunk)
    assert reader.complete
