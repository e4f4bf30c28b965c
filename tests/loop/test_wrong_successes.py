"""Runs that would report success wrongly, stop falsely, hang or cost more than they need."""

import logging
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpdesk import until

from goppi import Agent, Conflict, Context, Limits, Retries, RunError, ToolError, tool
from goppi.agent import config_of
from goppi.core import calls
from goppi.testing import Clock, Fault, Reply, ScriptedModel, call

REFUSAL = Reply(stop_reason="refusal", stop_details={"type": "refusal", "category": "cyber"})


@pytest.mark.parametrize("stop_reason", ["end_turn", "stop_sequence"])
def test_a_whole_call_runs_whatever_a_gateway_calls_the_end_of_its_reply(scripted, desk, stop_reason):
    reply = Reply("I will save that now.", call("add_note", text="x"), stop_reason=stop_reason)
    assert scripted([reply, "Saved."], tools=desk)[0].run("Go").text == "Saved."
    assert desk.done == [("add_note", "x")]


def test_a_tool_that_breaks_is_logged_once_for_each_kind_of_error(scripted, caplog):
    @tool(effect="read")
    def query(sql: str, ctx: Context):
        if sql == "meant":
            raise ToolError("No such table.")
        return {}[sql] if sql == "other" else ctx.deps.execute(sql).fetchall()

    script = [*(call("query", sql=sql) for sql in ("SELECT 1", "SELECT 2", "meant", "other")), "Done"]
    with closing(sqlite3.connect(":memory:")) as database, caplog.at_level(logging.WARNING, "goppi"):
        scripted(script, tools=[query])[0].run("Go", deps=database)
    assert [record.exc_info[0] for record in caplog.records] == [sqlite3.ProgrammingError, KeyError]
    assert "Tool query raised ProgrammingError" in caplog.text and "Traceback" in caplog.text


@pytest.mark.parametrize("way", ["replace", "argument"])
def test_a_run_can_go_on_with_another_model(scripted, desk, way):
    agent, model = scripted([call("refund", amount=1), "Done"], tools=desk, thinking=True)
    run = agent.run("Go")
    agent.approve(run.id, run.pending[0].id)
    other = "claude-haiku-4-5"
    run = agent.replace(model=other).resume(run.id) if way == "replace" else agent.resume(run.id, model=other)
    assert model.requests[1].body["model"] == run.model == agent.get(run.id).model == other
    assert model.requests[1].body["thinking"]["type"] == "enabled" and run.cost == pytest.approx(model.bill)


def test_an_agent_that_was_only_defined_with_another_model_says_that_the_run_keeps_its_own(scripted, caplog):
    agent, model = scripted([Fault.status(401), "Done"])
    with pytest.raises(RunError):
        agent.replace(model="claude-haiku-5-5").run("Go", run_id="r")
    assert agent.resume("r").model == model.requests[1].body["model"] == "claude-haiku-5-5"
    assert "keeps its model" in caplog.text


def test_a_refusal_before_any_output_is_free(scripted):
    with pytest.raises(RunError) as refused:
        scripted([REFUSAL])[0].run("Go")
    assert refused.value.run.cost == 0


def test_a_reply_is_billed_at_the_rates_of_the_model_that_gave_it(scripted):
    usage = {"input_tokens": 0, "output_tokens": 1000}
    assert scripted([Reply("Hi", model="claude-opus-5-6", usage=usage)])[0].run("Go").cost == pytest.approx(0.02)


@pytest.mark.parametrize("waits_in", ["the tool", "another tool", "the model"])
def test_slow_polling_goes_on(scripted, waits_in):
    statuses = ["RUNNING"] * 7 + ["DONE"]

    @tool(effect="read")
    async def status():
        await clock.asleep(60 * (waits_in == "the tool"))
        return statuses.pop(0)

    @tool(effect="read")
    async def wait():
        await clock.asleep(15)

    def script(request):
        if not statuses:
            return "Finished"
        if waits_in == "another tool" and request.turn % 2:
            return call("wait")
        clock.advance(60 * (waits_in == "the model"))
        return call("status")

    with Clock() as clock:
        agent, model = scripted(script, tools=[status, wait])
        assert agent.run("Go").text == "Finished"
    assert "will be stopped" not in repr(model.requests)


def test_a_stream_of_nothing_but_pings_ends_at_the_limit(scripted):
    agent, model = scripted([Fault.pings(every=100)], retries=Retries())
    with Clock() as clock, clock.running(), pytest.raises(RunError, match="had not ended after 7200 seconds"):
        agent.run("Go")
    assert model.request_count == 1


@pytest.mark.parametrize("seconds", [None, 600])
def test_news_of_a_cancel_that_was_already_obeyed_does_not_stop_the_resumed_run(scripted, monkeypatch, seconds):
    release = threading.Event()

    @tool(effect="read")
    def look():
        release.wait(30)

    agent, _ = scripted([call("look"), "Done"], tools=[look], limits=Limits(seconds=seconds))
    agent.cancel(agent.submit("Go", run_id="r").id)
    polls = []
    monkeypatch.setattr(config_of(agent).writer().store, "cancelled_runs", lambda: polls.append(1) or ["r"])
    with ThreadPoolExecutor() as pool:
        resumed = pool.submit(agent.resume, "r")
        until(lambda: len(polls) > 3 or resumed.done())
        release.set()
        assert resumed.result().text == "Done"


def test_parking_many_calls_takes_work_in_proportion_to_them(scripted, desk, monkeypatch):
    digests = []
    monkeypatch.setattr(calls, "call_key", lambda *args, key=calls.call_key: digests.append(1) or key(*args))
    amounts = [*range(200), 7]
    run = scripted([[call("refund", amount=amount) for amount in amounts]], tools=desk)[0].run("Go")
    assert [pending.repeat for pending in run.pending] == [False] * 200 + [True]
    assert len(digests) <= 2 * len(amounts)


def test_deciding_many_calls_reads_their_journal_once_and_still_sees_it_move_on(scripted, desk, monkeypatch):
    agent, _ = scripted([[call("refund", amount=amount) for amount in range(50)], "Fine"], tools=desk)
    run, store, loads = agent.run("Go"), config_of(agent).writer().store, []
    monkeypatch.setattr(store, "load", lambda run_id, load=store.load: loads.append(1) or load(run_id))
    for pending in run.pending[:-1]:
        agent.approve(run.id, pending.id)
    assert len(loads) == 1
    agent.cancel(run.id)
    agent.run("Never mind", after=run)
    with pytest.raises(Conflict, match="not waiting"):
        agent.approve(run.id, run.pending[-1].id)


def test_a_map_with_no_tools_caches_only_what_its_items_share(scripted):
    documents = [f"Document {number}: " + "word " * 4000 for number in range(10)]
    bills = {}
    for cache in (True, False):
        agent, model = scripted(lambda _: "A summary", cache=cache)
        agent.map(documents)
        bills[cache] = model.bill
    assert bills[True] == pytest.approx(bills[False])

    agent, model = scripted(lambda _: "A summary", system="A policy. " * 1000)
    runs = agent.map(documents, context="A glossary. " * 1000)
    assert sum(run.usage.cache_write > 0 for run in runs) == 1 and all(run.usage.input > 4000 for run in runs)


def test_the_advice_for_a_refused_item_redoes_only_that_one(caplog):
    def script(request):
        return REFUSAL if (request.prompt, request.body["model"]) == ("7", "claude-sonnet-5-6") else "Done"

    agent, prompts = Agent(client=(model := ScriptedModel(script))), list(map(str, range(20)))
    (refused,) = [run for run in agent.map(prompts, run_id="m") if run.status != "done"]
    advice = str(RunError(refused))
    assert f"agent.resume({refused.id!r}, model=...)" in advice and "may redo them all" in advice
    agent.resume(refused.id, model="claude-opus-5-6")
    assert {run.status for run in agent.map(prompts, run_id="m")} == {"done"} and model.request_count == 21
    assert not caplog.records

    agent.replace(model="claude-opus-5-6").map(prompts, run_id="m")
    assert "paid for again" in caplog.text
