"""The stand-in's own rules, on raw requests: a test that passes against it proves only as much as these do."""

import asyncio
import time

import pytest
from long_runs import OLD_HAIKU, filler
from raw_requests import FORMAT, MARK, TOOL, ask, assistant, user

from goppi import Agent
from goppi.testing import Clock, Fault, ScriptedModel, call
from goppi.testing.rules import Refused

SUMMARISE = {"compaction": {"type": "summarize"}}


@pytest.fixture
def model():
    return ScriptedModel(lambda _: "ok")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"max_tokens": 0, "stream": True}, "cannot be streamed"),
        ({"max_tokens": 0, **FORMAT}, "output format"),
        ({"max_tokens": 0, "model": OLD_HAIKU, "tools": [TOOL], "tool_choice": {"type": "any"}}, "forced"),
        (SUMMARISE | {"betas": ""}, "Extra inputs"),
        (SUMMARISE | {"model": OLD_HAIKU}, "does not support compaction"),
        (SUMMARISE | {"stop_sequences": ["x"]}, "stop_sequences"),
        (SUMMARISE | {"context_management": {}}, "context_management"),
        (SUMMARISE | FORMAT, "output format"),
        (SUMMARISE | {"output_config": {"task_budget": {"total": 30_000, "remaining": 1}}}, "remaining"),
        ({"compaction": {"type": "summarize", "instructions": "x" * 16_385}}, "instructions"),
        (SUMMARISE | {"messages": [user("Hi"), assistant([call("look") | {"id": "a"}])]}, "without `tool_result`"),
        ({"tools": [TOOL | {"defer_loading": True}]}, "All tools cannot be deferred"),
    ],
)
def test_it_refuses_what_the_api_does(model, fields, said):
    assert said in ask(model, **fields)["error"]["message"]
    with pytest.raises(AssertionError, match="refused 1"):
        model.verify()


def test_a_summary_is_one_signed_block_that_goes_back_first_and_unaltered(model):
    reply = ask(model, user(filler(100)), **SUMMARISE)
    (block,) = reply["content"]
    assert reply["stop_reason"] == "compaction" and reply["usage"]["input_tokens"] == 0 and model.usage.input == 100
    assert ask(model, assistant([block]), user("On"))["status"] == 200
    assert ask(model, assistant([block]), user("On"), betas="")["status"] == 400
    assert ask(model, user("Hi"), assistant([block]), user("On"))["status"] == 400
    for change in ({"content": "Another"}, {"encrypted_content": None}):
        assert ask(model, assistant([block | change]), user("On"))["status"] == 400


def test_thinking_stays_valid_only_directly_behind_the_servers_summary(model):
    first = [user("One"), assistant(ask(model, user("One"))["content"])]
    kept = [user("Two"), assistant(ask(model, *first, user("Two"))["content"]), user("Three")]
    summary = assistant(ask(model, *first, **SUMMARISE)["content"])
    assert ask(model, summary, *kept)["status"] == 200
    for refused in (ask(model, summary, *kept, system="New"), ask(model, user("My own summary"), *kept)):
        assert "bound to a different conversation" in refused["error"]["message"]


def test_an_entry_lasts_five_minutes_from_its_last_use_and_renewals_take_no_step(clock):
    model, reads = ScriptedModel([]), []
    for wait in (0, 280, 280, 301):
        clock.advance(wait)
        reads.append(ask(model, user(filler(600), **MARK), max_tokens=0)["usage"]["cache_read_input_tokens"])
    assert reads == [0, 600, 600, 0] and model.bill == pytest.approx(1_200 * (2.5 + 0.1) / 1e6)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model": OLD_HAIKU}, "model_changed"),
        ({"tools": [TOOL]}, "tools_changed"),
        ({"system": "New"}, "system_changed"),
        ({"messages": [user("Other")]}, "messages_changed"),
        ({"diagnostics": {"previous_message_id": "msg_0"}}, "previous_message_not_found"),
        ({"messages": [user("Hi"), assistant("ok"), user("More")]}, None),
    ],
)
def test_diagnostics_name_the_first_part_that_changed(model, change, reason):
    first = ask(model, diagnostics={"previous_message_id": None})
    found = ask(model, **{"diagnostics": {"previous_message_id": first["id"]}} | change)["diagnostics"]
    assert (found and found["cache_miss_reason"]["type"]) == reason


def test_a_deferred_tool_costs_nothing_until_it_is_referred_to(model):
    tools = [TOOL, TOOL | {"name": "big", "description": filler(1_000), "defer_loading": True}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "big"}]}
    loading = [user("Hi"), assistant([call("look") | {"id": "a"}]), {"role": "user", "content": [result]}]
    assert ask(model, tools=tools)["usage"]["input_tokens"] < 100
    assert ask(model, *loading, tools=tools)["usage"]["input_tokens"] > 1_000
    assert ask(model, *loading, tools=[TOOL])["status"] == 400


def test_rate_limits_decide_on_a_429_which_takes_no_step():
    class Alternating:
        def __init__(self):
            self.seen = []

        def admit(self, body, usage, now):
            self.seen.append(usage["input_tokens"])
            if len(self.seen) == 1:
                raise Refused("Slow down", 429, {"retry-after": "3"})
            return {"left": "9"}

        def spent(self, output_tokens, now):
            self.seen.append(output_tokens)

    with ScriptedModel([filler(7)], rate_limits=Alternating()) as model:
        assert ask(model)["headers"]["retry-after"] == "3" and ask(model)["headers"]["left"] == "9"
    assert model.rate_limited == 1 and model.rate_limits.seen == [1, 1, 7]


def test_a_clock_fires_timers_in_order_and_on_time(clock):
    async def fired_at(seconds):
        await asyncio.sleep(seconds)
        return time.time() - began

    async def main():
        timers = [asyncio.create_task(fired_at(seconds)) for seconds in (1_000, 2_000, 9_000)]
        await clock.asleep(3_000)
        return [round(timer.result(), -2) if timer.done() else None for timer in timers]

    began = time.time()
    assert asyncio.run(main()) == [1_000, 2_000, None]


def test_a_running_clock_skips_the_wait_before_a_retry(clock):
    began = time.monotonic()
    with clock.running():
        assert Agent(client=ScriptedModel([Fault.status(429, retry_after=100), "ok"])).run("Hi").text == "ok"
    assert time.monotonic() - began >= 100


def test_a_running_clock_neither_moves_nor_skips_while_a_loop_is_busy(clock):
    async def work():
        async with asyncio.timeout(60):
            began = time.time()
            time.sleep(0.5)
            return time.time() - began

    with clock.running():
        assert 0 < asyncio.run(work()) < 0.25


def test_the_date_comes_back_after_a_clock_and_monotonic_time_never_does():
    with Clock() as clock:
        clock.advance(86_400)
        date, ticks = time.time(), time.monotonic()
        with pytest.raises(ValueError, match="-1"):
            clock.advance(-1)
    assert time.time() < date and time.monotonic() >= ticks
    with pytest.raises(RuntimeError, match="only inside"):
        clock.sleep(1)
