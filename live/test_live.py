"""What goppi assumes of the Claude API without having seen it in recorded traffic. Run with `make test-live`.

It uses ANTHROPIC_API_KEY and spends at most $1 on runs, and under a cent on raw requests.
The ordinary test suite runs this file against the stand-in, so the two are held to the same rules.
"""

import asyncio
import os
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import goppi
from goppi import Agent, Limits, Tool, tool
from goppi.claude.failures import Failure
from goppi.claude.stream import Reader
from goppi.claude.transport import connect
from goppi.core.values import encode, text_block

CHEAP, DEFAULT = "claude-haiku-5-5", "claude-sonnet-5-6"
EMPTY = {"type": "object", "properties": {}}
PING = {"name": "ping", "description": "Ping.", "input_schema": EMPTY}
CALL = {"type": "tool_use", "id": "toolu_01", "name": "ping", "input": {}}
HELLO = {"role": "user", "content": "Hello"}


def unseen(words):
    """Text that no earlier request has put into the cache."""
    return f"{os.urandom(4).hex()} " + "The desk opens at nine and shuts at five. " * (words // 9)


def send(**fields):
    """One raw request: its message, or the `Failure`."""

    async def exchange():
        reader = Reader()
        body = {"model": CHEAP, "max_tokens": 16, "messages": [HELLO]} | fields
        await connect(None, None, None).send([encode(body)], "", reader)
        return reader.finish()

    try:
        return asyncio.run(exchange())
    except Failure as failure:
        return failure


def answered(*results, calls=(CALL,)):
    blocks = [{"type": "tool_result", "tool_use_id": CALL["id"], **result} for result in results]
    return {"messages": [HELLO, {"role": "assistant", "content": calls}, {"role": "user", "content": blocks}]}


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("live") / "runs.db"


@pytest.fixture
def run(store):
    def under_one_cap(prompt, **options):
        with goppi.workflow("live", limits=Limits(usd=1), store=store):
            result = Agent(**{"max_tokens": 2000, "effort": "low"} | options).run(prompt)
        assert result.broken_attempts == []
        return result

    return under_one_cap


REFERENCE = {"type": "tool_reference", "tool_name": "pong"}
REFUSED = {
    "a result for an unknown call": answered({"content": "x"}, {"content": "x", "tool_use_id": "toolu_02"}),
    "two calls with one id": answered({"content": "x"}, calls=(CALL, CALL)),
    "two tools with one name": {"tools": [PING, PING]},
    "an empty error result": answered({"content": "", "is_error": True}),
    "an empty text block": {"messages": [{"role": "user", "content": [text_block(""), text_block("Hello")]}]},
    "an empty user message": {"messages": [{"role": "user", "content": []}]},
    "anyOf at the top of a schema": {"tools": [PING | {"input_schema": EMPTY | {"anyOf": [EMPTY]}}]},
    "a reference beside text": answered({"content": [REFERENCE, text_block("x")]})
    | {"tools": [PING, PING | {"name": "pong", "defer_loading": True}]},
    "final assistant text that ends in a space": {
        "model": "claude-haiku-4-5",
        "messages": [HELLO, {"role": "assistant", "content": "Hi "}],
    },
}


def test_the_request_that_the_others_vary_is_accepted():
    assert not isinstance(send(tools=[PING], **answered({"content": "x"})), Failure)


@pytest.mark.parametrize("case", REFUSED)
def test_what_goppi_takes_care_never_to_send_is_refused(case):
    assert getattr(send(**{"tools": [PING]} | REFUSED[case]), "status", 200) == 400


def test_an_assistant_message_may_not_end_in_thinking():
    question = {"role": "user", "content": "Think it through: is 391 a prime?"}
    reply = send(messages=[question], max_tokens=2000, output_config={"effort": "max"})
    thoughts = [block for block in reply["content"] if block["type"] == "thinking"]
    assert thoughts, "the model did not think, so nothing was checked"
    assert getattr(send(messages=[question, {"role": "assistant", "content": thoughts}, HELLO]), "status", 200) == 400


@pytest.mark.parametrize("model", [DEFAULT, "claude-opus-5-6"])
def test_a_prefix_under_1024_tokens_is_cached(run, model):
    usage = run("Say OK.", model=model, system=unseen(480)).usage
    assert 512 <= usage.prompt < 1024, "the sample has the wrong size, so nothing was checked"
    assert usage.cache_write > 0


def test_a_request_with_no_room_for_a_reply_renews_the_cache():
    system = [text_block(unseen(900)) | {"cache_control": {"type": "ephemeral"}}]
    assert send(system=system)["usage"]["cache_creation_input_tokens"] > 0
    assert send(system=system, max_tokens=0)["usage"]["cache_read_input_tokens"] > 0


def test_the_default_model_takes_a_task_budget(run):
    assert run("Say OK.", limits=Limits(tokens=20_000)).status == "done"


def test_the_default_model_takes_goppis_strict_schemas_and_a_loose_one_with_any_keyword(run):
    class Item(BaseModel):
        code: Annotated[str, Field(pattern=r"^[A-Z]+$", max_length=8)]
        count: Annotated[int, Field(ge=1)] = 1

    def order(items: list[Item], speed: Literal["slow", "fast"], day: date | None = None):
        """Place an order."""

    loose = Tool(lambda **_: None, name="loose", input_schema={"type": "object", "x-vendor": True})
    assert run("Say OK, and call no tool.", tools=[order, loose]).status == "done"


def test_a_deferred_tool_is_found_and_called(run):
    fillers = [tool(lambda: "", name=f"filler_{n}", description="Does nothing.", effect="read") for n in range(20)]
    wanted = tool(lambda: "맑음", name="weather", description="서울의 날씨를 알려줍니다.", effect="read")
    result = run("Search your tools for the weather in Seoul, and call that.", tools=[*fillers, wanted])
    assert [call.name for turn in result.turns for call in turn.calls][-2:] == ["search_tools", "weather"]


def test_a_run_reads_its_cache_and_goes_on_after_the_servers_compaction(run):
    @tool(effect="read")
    def page(number: int):
        """Call this to read a page."""
        return unseen(1200)

    result = run("Read pages 1 to 5, one in each reply. Then say OK.", tools=[page], compact_at=8_000)
    assert [each.summary["type"] for each in result.compactions][:1] == ["compaction"]
    assert result.usage.cache_read > 0 and [turn.cache_miss for turn in result.turns if turn.cache_miss] == []
