"""Whether the API refuses what the stand-in refuses, and names the same block in the same words.

Each request goes to both. Another status or another block fails the test, because goppi acts on those. Other words
make it an expected failure whose reason has the API's words, to be copied into the stand-in.
"""

import os
import re

import pytest
from media import jpeg, pdf, png
from raw import DEFAULT, HELLO, document, picture, send

from goppi.claude.errors import Failure
from goppi.claude.headers import WORKSPACE
from goppi.core.values import text_block
from goppi.testing import ScriptedModel

SMALL_WINDOW = "claude-haiku-4-5"
EMPTY = {"type": "object", "properties": {}}
CLOSED = EMPTY | {"additionalProperties": False}
PING = {"name": "ping", "description": "Ping.", "input_schema": EMPTY}
CALL = {"type": "tool_use", "id": "toolu_01", "name": "ping", "input": {}}
REFERENCE = {"type": "tool_reference", "tool_name": "pong"}
FOUND = {"type": "search_result", "source": "faq", "title": "Hours", "content": [text_block("We open at nine.")]}
CITABLE = FOUND | {"citations": {"enabled": True}}
NOTICE = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "We open at nine."}}
CITES_FOUND = {
    "type": "search_result_location",
    "source": "faq",
    "title": "Hours",
    "search_result_index": 0,
    "start_block_index": 0,
    "end_block_index": 1,
}
CITES_NOTICE = {
    "type": "char_location",
    "document_title": None,
    "document_index": 0,
    "start_char_index": 0,
    "end_char_index": 16,
}
HANDED_OVER = {"type": "fallback", "from": {"model": "claude-fable-5"}, "to": {"model": "claude-opus-5"}}
UNION = {"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}]}
MARK = {"cache_control": {"type": "ephemeral"}}
DOT = picture(png())
TALL = picture(png(400, 9000))
PLACE = re.compile(r"(messages|tools)\.\d+(\.content\.\d+)?(\.tool_result\.content\.\d+)?")


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def shown(*blocks):
    return {"messages": [user(*blocks, text_block("Say OK."))]}


def answered(*results, call=CALL, before=()):
    blocks = [{"type": "tool_result", "tool_use_id": call["id"], **result} for result in results or [{"content": "x"}]]
    return {"messages": [HELLO, assistant(*before, call), user(*blocks)], "tools": [PING]}


def after_two_prompts(fields):
    """The API merges the two, so the path shows whether it counts messages before or after that."""
    return fields | {"messages": [HELLO, *fields["messages"]]}


def twice(fields):
    return fields | {"messages": fields["messages"] * 2}


def citing(citation, *sources):
    reply = text_block("At nine.") | {"citations": [citation | {"cited_text": "We open at nine."}]}
    return {"messages": [user(*sources, text_block("When?")), assistant(reply), HELLO]}


def output(schema):
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


REFUSED = {
    "a call with no result": {"messages": [HELLO, assistant(CALL), HELLO], "tools": [PING]},
    "a result for an unknown call": answered({"content": "x"}, {"content": "x", "tool_use_id": "toolu_02"}),
    "two calls with one id": answered(before=[CALL]),
    "an id of Claude's in two replies": twice(answered()),
    "another maker's id with a colon": answered(call=CALL | {"id": "functions.ping:0"}),
    "a call with a long name": answered(call=CALL | {"name": "x" * 230}),
    "two tools with one name": {"tools": [PING, PING]},
    "an empty error result": answered({"content": "", "is_error": True}),
    "an image in an error result": answered({"content": [DOT], "is_error": True}),
    "an empty text block": shown(text_block("")),
    "an empty user message": {"messages": [user()]},
    "final assistant text that ends in a space": {
        "model": SMALL_WINDOW,
        "messages": [HELLO, assistant(text_block("Hi "))],
    },
    "anyOf at the top of a schema": {"tools": [PING | {"input_schema": EMPTY | {"anyOf": [EMPTY]}}]},
    "a Korean key at the top of a schema": {"tools": [PING | {"input_schema": EMPTY | {"properties": {"주문": {}}}}]},
    "anyOf beside $defs in an output": output(UNION | {"$defs": {"A": CLOSED}}),
    "a reference beside text": answered({"content": [REFERENCE, text_block("x")]})
    | {"tools": [PING, PING | {"name": "pong", "defer_loading": True}]},
    "a search result beside text": answered({"content": [FOUND, text_block("x")]}),
    "citations beside an output format": shown(CITABLE) | output(CLOSED),
    "a citation without its search result": citing(CITES_FOUND),
    "a citation without its document": citing(CITES_NOTICE),
    "a call before a fallback block": {
        "model": "claude-opus-5",
        "betas": "server-side-fallback-2026-07-01",
        "tools": [PING],
        "messages": [HELLO, assistant(CALL, HANDED_OVER, text_block("Hi")), HELLO],
    },
    "a tall image in a result": answered({"content": [TALL]}),
    "a wide image among 21": shown(picture(png(2001, 8)), *[DOT] * 20),
    "101 images in a small window": shown(*[DOT] * 101) | {"model": SMALL_WINDOW},
    "an image of over 10 MB as base64": shown(picture(png(1700, 1700, noise=True))),
    "a JPEG that is said to be a PNG": shown(picture(jpeg())),
    "a truncated image": shown(picture(png(64, 64, noise=True)[:6000])),
    "a locked PDF in a result": answered({"content": [document(pdf(password="secret"))]}),
    "a web page that is said to be a PDF": shown(document(b"<html>Please sign in</html>")),
    "101 pages in a small window": shown(document(pdf(101))) | {"model": SMALL_WINDOW},
    "a tall image after two prompts": after_two_prompts(answered({"content": [TALL]})),
    "a locked PDF after two prompts": after_two_prompts(shown(document(pdf(password="secret")))),
    "a long name after two prompts": after_two_prompts(answered(call=CALL | {"name": "x" * 230})),
    "a citation without its source after two prompts": after_two_prompts(citing(CITES_FOUND)),
}
ACCEPTED = {
    "a call and its result": answered(),
    "another maker's id in two replies": twice(answered(call=CALL | {"id": "call_0"})),
    "a call with a name of 200 characters": answered(call=CALL | {"name": "ls -l " + "x" * 194}),
    "a Korean key below the top of a schema": {
        "tools": [PING | {"input_schema": EMPTY | {"properties": {"order": EMPTY | {"properties": {"주문": {}}}}}}]
    },
    "a union below the root of an output": output(CLOSED | {"properties": {"value": UNION}, "$defs": {"A": CLOSED}}),
    "a citation with its search result": citing(CITES_FOUND, CITABLE),
    "a citation with its document": citing(CITES_NOTICE, NOTICE | {"citations": {"enabled": True}}),
    "an image of 8,000 pixels": shown(picture(png(8, 8000))),
    "a wide image among 20": shown(picture(png(2001, 8)), *[DOT] * 19),
    "101 images in a large window": shown(*[DOT] * 101),
    "an image of 7 MB as base64": shown(picture(png(1300, 1300, noise=True))),
    "a PDF": shown(document(pdf())),
}


def place_in(message):
    return found[0] if (found := PLACE.match(message)) else None


def assert_refused_as_by_the_stand_in(fields):
    real = send(**fields)
    simulated = send(client=ScriptedModel(["OK"]), **fields)
    assert isinstance(real, Failure), "the API accepted it"
    assert (real.status, place_in(real.message)) == (simulated.status, place_in(simulated.message)), real.message
    if real.message != simulated.message:
        pytest.xfail(f"the API says: {real.message}")


def accepted(**fields):
    reply = send(**fields)
    assert not isinstance(reply, Failure), reply.message
    return reply


@pytest.mark.parametrize("case", REFUSED)
def test_the_api_refuses(case):
    assert_refused_as_by_the_stand_in(REFUSED[case])


@pytest.mark.parametrize("case", ACCEPTED)
def test_the_api_accepts(case):
    accepted(**ACCEPTED[case])


@pytest.fixture(scope="module")
def thought():
    """A question, the thinking about it, and the answer."""
    question = user(text_block("Think it through: is 391 a prime?"))
    first, *rest = accepted(messages=[question], max_tokens=4000, output_config={"effort": "max"})["content"]
    assert first["type"] == "thinking" and rest, "the model did not think and answer, so nothing can be checked"
    return question, first, rest


def test_an_assistant_message_may_not_end_in_thinking(thought):
    question, thinking, _ = thought
    assert_refused_as_by_the_stand_in({"messages": [question, assistant(thinking), HELLO]})


def test_a_wrong_signature_is_named_as_it_was_sent(thought):
    question, thinking, answer = thought
    forged = thinking | {"signature": thinking["signature"][::-1]}
    assert_refused_as_by_the_stand_in({"messages": [HELLO, question, assistant(forged, *answer), HELLO]})


@pytest.mark.skipif("GOPPI_LIVE_OTHER_KEY" not in os.environ, reason="GOPPI_LIVE_OTHER_KEY is not set")
def test_another_organization_cannot_send_our_thinking(thought):
    question, thinking, answer = thought
    messages = [question, assistant(thinking, *answer), HELLO]
    accepted(messages=messages)
    refusal = send(messages=messages, api_key=os.environ["GOPPI_LIVE_OTHER_KEY"])
    assert str(refusal).startswith("messages.1.content.0: Invalid `signature` in `thinking` block")


def test_a_key_for_many_workspaces_needs_the_header(monkeypatch):
    if WORKSPACE not in os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").lower():
        pytest.skip(f"ANTHROPIC_CUSTOM_HEADERS has no {WORKSPACE}")
    monkeypatch.delenv("ANTHROPIC_CUSTOM_HEADERS")
    assert f"{WORKSPACE} is required" in str(send())


def test_a_web_citation_needs_its_search():
    tools = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]
    question = user(text_block("Search the web once for the height of Hallasan, and cite it in one sentence."))
    content = accepted(messages=[question], tools=tools, max_tokens=2000, thinking={"type": "disabled"})["content"]
    cited = [block for block in content if block.get("citations")]
    assert cited, "the model cited nothing, so nothing was checked"
    assert_refused_as_by_the_stand_in({"messages": [question, assistant(*cited), HELLO], "tools": tools})


def test_a_container_that_is_gone_is_not_found():
    tools = [{"type": "code_execution_20260120", "name": "code_execution"}]
    refusal = send(model=DEFAULT, tools=tools, container="container_011CAAAAAAAAAAAAAAAAAAAA")
    assert isinstance(refusal, Failure) and refusal.status == 404 and "Container not found" in refusal.message


@pytest.fixture(scope="module")
def answer_to_code():
    """Makes requests that answer a call which a program on the server is waiting for."""
    tools = [
        {"type": "code_execution_20260120", "name": "code_execution"},
        PING | {"allowed_callers": ["code_execution_20260120"]},
    ]
    # Without thinking, the stand-in can read the reply too.
    fields = {"model": "claude-sonnet-5", "thinking": {"type": "disabled"}, "tools": tools}
    question = user(text_block("Write a program that calls ping once, and run it."))
    reply = accepted(messages=[question], max_tokens=1000, **fields)
    call = reply["content"][-1]
    assert call["type"] == "tool_use", "the program made no call, so nothing can be checked"

    def request(result=None, after=(), container=True):
        block = {"type": "tool_result", "tool_use_id": call["id"], "content": "pong"} | (result or {})
        messages = [question, assistant(*reply["content"]), user(block, *after)]
        return fields | {"messages": messages} | ({"container": reply["container"]["id"]} if container else {})

    return request


@pytest.mark.parametrize(
    "change",
    [{"result": MARK}, {"result": {"content": [DOT]}}, {"after": [text_block("Also")]}, {"container": False}],
    ids=["a cache marker", "an image", "text after the result", "no container"],
)
def test_an_answer_to_a_program_is_refused_with(answer_to_code, change):
    assert_refused_as_by_the_stand_in(answer_to_code(**change))


def test_a_plain_answer_to_a_program_is_accepted(answer_to_code):
    accepted(**answer_to_code())
