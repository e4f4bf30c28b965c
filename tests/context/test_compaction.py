import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpdesk import results
from hypothesis import given, settings
from hypothesis import strategies as st
from long_runs import (
    HAIKU,
    OLD_HAIKU,
    SONNET,
    SYSTEM,
    assert_billed,
    blocks,
    filler,
    page,
    reading,
    summaries_of,
    turns_of,
)
from pydantic import BaseModel

from goppi import Agent, Limits, RunError, SetupError, tool
from goppi.claude.models import lookup
from goppi.core import compaction
from goppi.testing import Fault, Reply, ScriptedModel, call, thinking
from goppi.testing.history import check_history
from goppi.testing.model import SUMMARY

LONG = Limits(turns=None, usd=None)
both_ways = pytest.mark.parametrize("name", [SONNET, OLD_HAIKU], ids=["server", "own"])


class Verdict(BaseModel):
    ok: bool


# With this, the API cannot compact, and goppi asks for a summary itself.
MANAGED = {"request": {"context_management": {"edits": []}}, "betas": ["context-management-2025-06-27"]}


def texts(request):
    return [block["text"] for block in blocks(request) if block["type"] == "text"]


@both_ways
@pytest.mark.parametrize("http", [False, True])
def test_the_task_and_the_newest_call_survive_and_the_journal_keeps_everything(scripted, name, http):
    agent, model = scripted(reading(20), model=name, system=SYSTEM, tools=[page], compact_at=15_000, http=http)
    events = []
    run = agent.run("Read it all", context="Now: 22:31", on_event=events.append)
    assert len(run.compactions) == len(summaries_of(model)) == sum(event.type == "compaction" for event in events) > 1
    assert all(("compaction" in request.body) == (name == SONNET) for request in summaries_of(model))
    for number, request in enumerate(turns_of(model)[1:]):
        assert texts(request)[-2:] == ["Now: 22:31", "Read it all"] and texts(request).count("Read it all") == 1
        assert results(request)[0].startswith(f"page {number}:")
    assert SUMMARY in str(model.requests[-1].messages[0]) and "page 0:" not in str(model.requests[-1].body)
    assert SUMMARY not in "".join(event.text for event in events if event.type == "text")
    stored = agent.get(run.id)
    assert [turn.calls[0].text[:7] for turn in stored.turns[:10]] == [f"page {n}:" for n in range(10)]
    assert max(turn.usage.prompt for turn in run.turns) < 15_000 and not any(turn.cache_miss for turn in run.turns)
    assert all(done.cost > 0 and done.usage.cache_read > 0.95 * done.usage.prompt for done in run.compactions)
    assert_billed(model, stored)


def test_it_comes_before_the_window_is_full(scripted):
    run = scripted(reading(40, 6_000), model=OLD_HAIKU, tools=[page], limits=LONG)[0].run("Read")
    assert len(run.compactions) == 1 and not run.broken_attempts
    assert 130_000 < max(turn.usage.prompt for turn in run.turns) < 200_000 - 32_000


@pytest.mark.parametrize("text", [filler(6_000), "가" * 6_000], ids=["english", "hangul"])
def test_it_comes_before_the_dearer_tier_in_any_script(scripted, text):
    @tool(effect="read")
    def page(number: int, tokens: int) -> str:
        return f"{number} {text}"

    agent, model = scripted(reading(35), model=HAIKU, tools=[page], limits=LONG)
    run = agent.run("Read")
    assert 60_000 < max(paid.usage.prompt for paid in run.turns + run.compactions) <= 100_000
    assert_billed(model, run)


def test_one_wide_turn_does_not_leave_a_run_in_the_dearer_tier(scripted):
    wide = [call("page", number=100 + number, tokens=6_000) for number in range(20)]
    script = [*reading(8, 6_000)[:-1], wide, *reading(4)]
    run = scripted(script, model=HAIKU, tools=[page])[0].run("Read")
    assert [turn.number for turn in run.turns if turn.usage.prompt > 100_000] == [10]


def test_a_long_first_reply_is_not_taken_for_what_no_summary_can_remove(scripted):
    script = [[filler(9_000), call("page", number=99)], *reading(12)]
    run = scripted(script, tools=[page], compact_at=8_000)[0].run("Read")
    assert max(turn.usage.prompt for turn in run.turns[2:]) < 8_000


@pytest.mark.parametrize("where", ["system", "prompt", "later prompt"])
def test_nothing_is_compacted_where_a_summary_could_not_get_below_the_tier(scripted, where):
    def sized(place):
        return filler(110_000) if where == place else "Read"

    agent, _ = scripted(reading(2) * 3, model=HAIKU, system=sized("system"), tools=[page])
    runs = [agent.run(sized("prompt"))]
    if where != "prompt":
        runs.append(agent.run(sized("later prompt"), after=runs[0]))
    for _ in range(3 - len(runs)):
        runs.append(agent.run("Read"))
    assert not any(run.compactions for run in runs)


@both_ways
def test_a_prompt_that_is_too_long_is_compacted_and_sent_again(scripted, name):
    agent, model = scripted(ScriptedModel(reading(20, 1_100), window=8_000), model=name, tools=[page])
    run = agent.run("Read")
    assert run.text == "done" and len(run.compactions) == model.overflows > 1
    assert_billed(model, run)


@both_ways
def test_a_history_too_long_to_summarise_at_once_is_taken_in_parts(scripted, name):
    agent, model = scripted([*reading(20), "short"], model=name, tools=[page])
    first = agent.run("Read")
    model.window = 7_000
    second = agent.run("And now?", after=first)
    assert second.text == "short" and len(second.compactions) > 1 and texts(model.requests[-1])[-1] == "And now?"
    assert_billed(model, first, second)


@both_ways
def test_a_reply_that_fills_the_window_is_dropped_and_asked_for_again(scripted, name, desk):
    full = [filler(3_000), call("add_note", text="cut")]
    script = ScriptedModel([*reading(6)[:-1], full, "done"], window=8_000)
    agent, model = scripted(script, model=name, tools=[page, desk])
    events = []
    run = agent.run("Read", on_event=events.append)
    assert run.turns[-2].stop_reason == "model_context_window_exceeded" and run.text == "done" and not desk.done
    assert [event.turn for event in events if event.type == "retry"] == [7] and len(run.compactions) == 1
    assert_billed(model, run)


def test_a_long_answer_keeps_its_first_part_when_the_rest_fills_the_window(scripted):
    parts = [Reply("One, ", stop_reason="max_tokens"), Reply("tw", stop_reason="model_context_window_exceeded"), "two."]
    assert scripted([*reading(2)[:-1], *parts], tools=[page])[0].run("Count").text == "One, two."


def test_a_task_that_can_never_fit_stops_with_the_reason(scripted):
    agent, model = scripted(ScriptedModel([], window=1_000))
    with pytest.raises(RunError, match="too long for the model") as stop:
        agent.run(filler(2_000))
    assert stop.value.run.reason == "context_window" and model.request_count == 1


@pytest.mark.parametrize("options", [{}, MANAGED], ids=["server", "own"])
def test_thinking_is_never_sent_behind_a_prefix_that_it_is_not_bound_to(scripted, options):
    agent, model = scripted(reading(14), tools=[page], compact_at=9_000, **options)
    run = agent.run("Read")  # The stand-in checks every signature.
    assert run.compactions and not run.broken_attempts
    assert any(block["type"] == "thinking" for block in blocks(model.requests[-1]))


def test_a_model_with_a_thinking_budget_keeps_the_thinking_before_its_open_call(scripted):
    script = [*([thinking("Hm"), step] for step in reading(9)[:-1]), "done"]
    agent, model = scripted(script, model=OLD_HAIKU, thinking=True, tools=[page], compact_at=8_000)
    assert agent.run("Read").compactions
    assert all(request.messages[-2]["content"][0]["type"] == "thinking" for request in turns_of(model)[1:])


@pytest.mark.parametrize("name", [SONNET, "claude-opus-4-8", OLD_HAIKU])
def test_fields_that_shape_a_reply_stay_out_of_the_summary_request(scripted, name):
    request = {"stop_sequences": ["END"]} | ({} if name == SONNET else {"tool_choice": {"type": "any"}})
    script = [*reading(9)[:-1], '{"ok": true}']
    agent, model = scripted(script, model=name, tools=[page], compact_at=8_000, output=Verdict, request=request)
    run = agent.run("Read")
    assert run.output.ok and run.compactions and not any(done.usage.cache_write for done in run.compactions)
    assert not any(asked.body.keys() & {"output_config", *request} for asked in summaries_of(model))


@pytest.mark.parametrize("own", [False, True])
def test_the_task_budget_is_lowered_only_after_a_summary_that_the_api_cannot_see(scripted, own):
    options = MANAGED if own else {}
    agent, model = scripted(reading(9), tools=[page], compact_at=8_000, limits=Limits(tokens=50_000), **options)
    agent.run("Read")
    remaining = model.requests[-1].body["output_config"]["task_budget"].get("remaining")
    assert 40_000 < remaining < 48_000 if own else remaining is None


@pytest.mark.parametrize(
    "failure",
    [Fault.status(400, "compaction: Extra inputs are not permitted"), Reply("Cut", stop_reason="max_tokens"), Reply()],
    ids=["refused", "cut", "empty"],
)
def test_goppi_summarises_for_itself_when_the_server_gives_no_summary(scripted, failure):
    script = ScriptedModel(reading(9), summary=lambda request: failure if "compaction" in request.body else "Mine.")
    agent, model = scripted(script, tools=[page], compact_at=8_000)
    run = agent.run("Read")
    assert run.compactions[0].summary["text"].endswith("Mine.") and not run.cost_is_estimate
    assert_billed(model, run)


def test_a_call_in_place_of_a_summary_is_not_run(scripted, desk):
    script = ScriptedModel(
        reading(9),
        summary=lambda request: "Mine." if "tool_choice" in request.body else call("get_ticket", ticket_id="T"),
    )
    agent, model = scripted(script, model=OLD_HAIKU, tools=[page, desk], compact_at=8_000)
    run = agent.run("Read")
    assert run.compactions and not desk.done
    assert_billed(model, run)


def test_a_run_goes_on_without_a_summary_while_it_fits(scripted):
    script = ScriptedModel(reading(15), summary=Reply(stop_reason="refusal"))
    agent, model = scripted(script, tools=[page], compact_at=8_000)
    run = agent.run("Read")
    assert run.text == "done" and len(summaries_of(model)) == 3
    assert_billed(model, run)


@pytest.mark.parametrize("fault", [Fault.status(529, error_code="compaction_unavailable"), Fault.cut()])
def test_a_broken_summary_request_is_retried(scripted, fault):
    steps = [fault]
    script = ScriptedModel(reading(9), summary=lambda _: steps.pop() if steps else "Second try.")
    run = scripted(script, tools=[page], compact_at=8_000)[0].run("Read")
    assert run.compactions[0].summary["content"] == "Second try." and len(run.broken_attempts) == 1


@both_ways
@pytest.mark.parametrize("cents", range(4, 20, 3))
def test_summaries_stay_within_the_cap(name, cents):
    model = ScriptedModel(reading(60), summary=filler(1_900))
    agent = Agent(client=model, model=name, tools=[page], compact_at=8_000, limits=Limits(turns=None, usd=cents / 100))
    with pytest.raises(RunError) as stop:
        agent.run("Read")
    assert stop.value.run.reason == "usd" and model.bill <= cents / 100 and not model.refusals
    assert len(summaries_of(model)) == len(stop.value.run.compactions)
    assert_billed(model, stop.value.run)


@both_ways
def test_a_cancel_during_the_summary_leaves_a_run_that_resumes(scripted, name):
    steps = [Fault.stall()]

    async def cancel_midway():
        running = asyncio.create_task(agent.arun("Read", run_id="long"))
        while steps:
            await asyncio.sleep(0.005)
        await agent.acancel("long")
        with pytest.raises(RunError, match="cancelled"):
            await running

    script = ScriptedModel(reading(9), summary=lambda _: steps.pop() if steps else SUMMARY)
    agent, model = scripted(script, model=name, tools=[page], compact_at=8_000)
    asyncio.run(cancel_midway())
    assert not agent.get("long").compactions
    run = agent.resume("long")
    assert run.text == "done" and run.compactions and run.broken_attempts[0].unconfirmed > 0
    assert_billed(model, run)


@both_ways
def test_a_process_killed_during_the_summary_is_resumed_by_another(scripted, name):
    def summary(_):
        if process.poll() is not None:
            return SUMMARY
        process.kill()
        process.wait()
        return Fault.disconnect()

    program = (
        "import sys, goppi, long_runs\n"
        "goppi.Agent(base_url=sys.argv[1], api_key='dummy', model=sys.argv[2], tools=[long_runs.page], compact_at=8000)"
        ".run('Read', run_id='long')"
    )
    agent, model = scripted(ScriptedModel(reading(9), summary=summary), model=name, tools=[page], compact_at=8_000)
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parent)])
    with model.serve() as url:
        process = subprocess.Popen([sys.executable, "-c", program, url, name], env=os.environ | {"PYTHONPATH": paths})
        assert process.wait(100) != 0
    run = agent.resume("long")
    assert run.text == "done" and run.compactions and len(run.turns) == 10
    assert run.broken_attempts[0].error == "the process ended during the request"
    assert_billed(model, run)


@both_ways
def test_a_compacted_run_can_wait_be_continued_and_be_forked_at_any_turn(scripted, name, desk):
    script = [*reading(9)[:-1], call("refund", amount=1), "done", *["ok"] * 14]
    agent, model = scripted(script, model=name, tools=[page, desk], compact_at=8_000)
    run = agent.run("Read")
    agent.approve(run.id, run.pending[0].id)
    runs = [agent.replace().resume(run.id)]
    assert runs[0].compactions and desk.done == [("refund", 1)]
    for options in ({}, {"model": HAIKU if name == OLD_HAIKU else OLD_HAIKU}):
        runs.append(agent.replace(**options).run("And?", after=run.id))
        assert SUMMARY in str(model.requests[-1].messages[0])
    runs += [agent.fork(run.id, turn, "Instead") for turn in range(12)]
    assert_billed(model, *runs)


@both_ways
def test_a_long_chat_keeps_its_newest_question(scripted, name):
    agent, model = scripted([filler(1_000)] * 20, model=name, compact_at=6_000)
    runs = [agent.run("Question 0")]
    for number in range(1, 20):
        runs.append(agent.run(f"Question {number}", after=runs[-1]))
    assert [texts(request)[-1] for request in turns_of(model)] == [f"Question {number}" for number in range(20)]
    assert 5_000 < max(run.turns[0].usage.prompt for run in runs) < 6_000 and len(summaries_of(model)) < 7
    assert_billed(model, *runs)


def test_a_summary_of_an_expired_history_is_not_written_to_the_cache(scripted, clock):
    agent, _ = scripted([*reading(5), "ok"], tools=[page], compact_at=10_000)
    first = agent.run("Read")
    clock.advance(7_200)
    (done,) = agent.run(filler(3_000), after=first).compactions
    assert done.usage.input > 4_000 and not done.usage.cache_write


@pytest.mark.parametrize("size", [0, 999, 5e4, "50k", True])
def test_a_bad_compact_at_is_refused(size):
    with pytest.raises(SetupError, match="compact_at="):
        Agent(compact_at=size)


@pytest.mark.long
@pytest.mark.parametrize("name", [OLD_HAIKU, HAIKU])
def test_a_thousand_turns_finish_in_a_200k_window(scripted, name):
    script = ScriptedModel(reading(999), keeps_requests=False, window=200_000, summary=filler(1_000))
    agent, model = scripted(script, model=name, system=SYSTEM, tools=[page], limits=LONG)
    run = agent.run("Read it all")
    assert run.text == "done" and len(run.turns) == 1_000 and not model.overflows
    assert 5 <= len(run.compactions) <= 15 and run.usage.cache_read > 0.97 * run.usage.prompt
    assert_billed(model, agent.get(run.id))


def server_call(number):
    return {"type": "server_tool_use", "id": f"srvtoolu_{number}", "name": "web_search", "input": {}}


def server_result(number):
    return {"type": "web_search_tool_result", "tool_use_id": f"srvtoolu_{number}", "content": []}


def steps_of(kind, number):
    calls = [call("page", number=10 * number + n, tokens=10) for n in range(3)]
    return {
        "call": [calls[0]],
        "wide": [["Let me look.", *calls]],
        "unknown tool": [call(f"missing_{number}")],
        "cut": [Reply("Half", stop_reason="max_tokens"), calls[0]],
        "paused": [Reply(server_call(number), stop_reason="pause_turn"), [server_result(number), calls[0]]],
        "beside a server call": [[server_call(number), calls[0]], [server_result(number), calls[1]]],
    }[kind]


KINDS = st.lists(st.sampled_from(["call", "wide", "unknown tool", "cut", "paused", "beside a server call"]), max_size=6)


@settings(max_examples=15)
@given(KINDS, st.sampled_from([SONNET, OLD_HAIKU]))
def test_no_cut_parts_a_call_from_its_result(kinds, name):
    """The API says "too long" at each request in turn; then every other cut is checked too."""
    script = [step for number, kind in enumerate(["call", "call", *kinds]) for step in steps_of(kind, number)]
    too_long = Fault.status(400, "prompt is too long: 200001 tokens > 200000 maximum")
    for position in range(2, len(script) + 1):
        with ScriptedModel([*script[:position], too_long, *script[position:], "done"]) as model:
            run = Agent(client=model, model=name, tools=[page], store=":memory:").run("Read")
        assert run.text == "done" and len(run.compactions) == 1

    whole = turns_of(model)[-2].messages
    cuts = compaction.cut_points(whole)
    assert len(cuts) >= 2 + len(kinds)
    for cut in cuts:
        for part in (whole[:cut], [{"role": "user", "content": "A summary."}, *whole[cut:]]):
            check_history({"messages": part}, lookup(name))
            ids = [block.get("id") or block.get("tool_use_id") for message in part[1:] for block in message["content"]]
            assert all(ids.count(id) == 2 for id in ids if id)


def test_a_summary_from_a_server_that_reports_no_usage_is_not_free(scripted):
    nothing = dict.fromkeys(["input_tokens", "output_tokens", "cache_read_input_tokens"], 0)
    nothing |= {"cache_creation_input_tokens": 0, "cache_creation": None}
    model = ScriptedModel(reading(20), summary=Reply("So far, so good.", usage=nothing))
    run = scripted(model, model=OLD_HAIKU, system=SYSTEM, tools=[page], compact_at=15_000)[0].run("Read it all")
    assert run.compactions and all(compaction.cost > 0.01 for compaction in run.compactions)
    assert run.cost_is_estimate
