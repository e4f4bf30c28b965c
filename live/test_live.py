"""What goppi assumes of the Claude API without having seen it in recorded traffic. Run with `make test-live`.

It uses ANTHROPIC_API_KEY. The runs share a cap of $0.80, and the raw requests should cost under ten cents.
Some checks need more than one key, and are skipped without it: docs/testing.md lists them.
The ordinary test suite runs this folder against the stand-in, so the two are held to the same rules.
"""

import asyncio
import os
from datetime import date
from typing import Annotated, Literal

import pytest
from media import pdf, png
from pydantic import BaseModel, Field
from raw import CHEAP, DEFAULT, document, picture, send

import goppi
from goppi import Agent, Limits, Tool, tool
from goppi.core.values import text_block


def unseen(words):
    """Text that no earlier request has put into the cache."""
    return f"{os.urandom(4).hex()} " + "The desk opens at nine and shuts at five. " * (words // 9)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("live") / "runs.db"


@pytest.fixture
def run(store):
    def under_one_cap(prompt, *, may_be_refused=False, **options):
        with goppi.workflow("live", limits=Limits(usd=0.8), store=store):
            result = Agent(**{"max_tokens": 2000, "effort": "low"} | options).run(prompt)
        assert may_be_refused or result.broken_attempts == []
        return result

    return under_one_cap


@pytest.mark.parametrize("model", [DEFAULT, "claude-opus-5-6"])
def test_a_prefix_under_1024_tokens_is_cached(run, model):
    usage = run("Say OK.", model=model, system=unseen(480)).usage
    assert 512 <= usage.prompt < 1024, "the sample has the wrong size, so nothing was checked"
    assert usage.cache_write > 0


def test_a_request_with_no_room_for_a_reply_renews_the_cache():
    system = [text_block(unseen(900)) | {"cache_control": {"type": "ephemeral"}}]
    assert send(system=system)["usage"]["cache_creation_input_tokens"] > 0
    assert send(system=system, max_tokens=0)["usage"]["cache_read_input_tokens"] > 0


def test_a_new_image_does_not_lose_the_cached_messages_before_it():
    """The documentation says that adding an image does. The stand-in takes that to mean an earlier one."""
    first = text_block(unseen(900)) | {"cache_control": {"type": "ephemeral"}}
    send(messages=[{"role": "user", "content": [first]}])
    reply = send(messages=[{"role": "user", "content": [first, picture(png())]}])
    assert reply["usage"]["cache_read_input_tokens"] > 0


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


BAD_FILES = {
    "a locked PDF": document(pdf(password="secret")),
    "a truncated image": picture(png(64, 64, noise=True)[:6000]),
    "a tall screenshot": picture(png(400, 9000)),
}


@pytest.mark.parametrize("file", BAD_FILES)
def test_a_run_goes_on_after_a_tool_returns_a_bad_file(run, file):
    @tool(effect="read")
    def attachment():
        """Call this to see the attachment."""
        return [BAD_FILES[file]]

    prompt = f"Look at the attachment once ({file}). Then say OK, whether or not you could read it."
    result = run(prompt, model=CHEAP, tools=[attachment], may_be_refused=True)
    assert result.status == "done" and [call.name for call in result.turns[0].calls] == ["attachment"]


@pytest.mark.skipif("GOPPI_LIVE_BEDROCK_MODEL" not in os.environ, reason="GOPPI_LIVE_BEDROCK_MODEL is not set")
def test_bedrock_refuses_diagnostics_and_takes_goppis_first_request():
    from anthropic import AsyncAnthropicBedrock, BadRequestError

    model = os.environ["GOPPI_LIVE_BEDROCK_MODEL"]

    def lookup(order: str):
        """Look up an order."""

    async def main():
        async with AsyncAnthropicBedrock() as client:
            hello = [{"role": "user", "content": "Hello"}]
            diagnostics = {"diagnostics": {"previous_message_id": None}}
            with pytest.raises(BadRequestError, match="diagnostics"):
                await client.messages.create(model=model, max_tokens=16, messages=hello, extra_body=diagnostics)
            agent = Agent(client=client, model=model, tools=[lookup], max_tokens=500, store=":memory:")
            return await agent.replace(limits=Limits(usd=0.1)).arun("Say OK, and call no tool.")

    assert asyncio.run(main()).status == "done"
