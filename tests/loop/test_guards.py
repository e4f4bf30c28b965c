import asyncio
import itertools
import threading

import pytest
from helpdesk import last_text, outcomes, results

from goppi import Limits, RunError, SetupError, tool
from goppi.testing import Fault, Reply, call


def stopped(action, *args, **options):
    with pytest.raises(RunError) as caught:
        action(*args, **options)
    assert caught.value.run.status == "stopped"
    return caught.value.run


def busy(request):
    if request.body.get("tool_choice") == {"type": "none"}:
        return "I looked at some tickets."
    return call("get_ticket", ticket_id=f"T-{request.turn}")


def test_the_turn_cap_ends_with_one_summary_and_unchanged_tools(scripted, desk):
    agent, model = scripted(busy, tools=desk, limits=Limits(turns=3))
    run = stopped(agent.run, "Go")
    assert (run.reason, run.partial_text, len(desk.done)) == ("turns", "I looked at some tickets.", 3)
    assert ["tool_choice" in request.body for request in model.requests] == [False, False, False, True]
    assert model.requests[3].body["tools"] == model.requests[0].body["tools"]


def test_an_answer_on_the_last_turn_is_done(scripted, desk):
    agent, _ = scripted([call("get_ticket", ticket_id="T-1"), "Open"], tools=desk, limits=Limits(turns=2))
    assert agent.run("Go").text == "Open"


def test_a_summary_that_calls_a_tool_runs_nothing(scripted, desk):
    agent, _ = scripted(lambda r: ["Next", call("add_note", text=str(r.turn))], tools=desk, limits=Limits(turns=1))
    assert stopped(agent.run, "Go").reason == "turns"
    assert desk.done == [("add_note", "1")]


def test_resume_changes_only_the_limits_given(scripted, desk):
    agent, model = scripted(lambda r: "Done" if r.turn > 4 else busy(r), tools=desk, limits=Limits(turns=2, usd=3))
    run = stopped(agent.run, "Go")
    assert stopped(agent.resume, run.id).reason == "turns"
    assert len(model.requests) == 3
    run = agent.resume(run.id, limits=Limits(turns=9))
    assert (run.text, run.limits) == ("Done", Limits(turns=9, usd=3))


@pytest.mark.parametrize("where", ["model", "tool", "retry"])
def test_the_deadline_cuts_in_anywhere_and_gets_no_summary(scripted, where):
    @tool(effect="read")
    async def hang():
        await asyncio.Event().wait()

    step = {"model": Fault.stall(after="Let"), "tool": call("hang"), "retry": Fault.status(429, retry_after=60)}[where]
    agent, model = scripted(lambda _: step, tools=[hang], limits=Limits(seconds=0.5))
    assert stopped(agent.run, "Go").reason == "seconds"
    assert len(model.requests) <= 1


def test_time_spent_waiting_does_not_count(scripted, desk, monkeypatch):
    import time

    agent, _ = scripted([call("refund", amount=1), "Done"], tools=desk, limits=Limits(seconds=600))
    run = agent.run("Go")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 7 * 86_400)
    agent.approve(run.id, run.pending[0].id)
    assert agent.resume(run.id).text == "Done"


def test_the_task_budget_is_sent_unchanged_with_its_beta(scripted, desk):
    agent, model = scripted([call("get_ticket", ticket_id="T"), "Done"], tools=desk, limits=Limits(tokens=50_000))
    agent.run("Go")
    assert [r.body["output_config"]["task_budget"] for r in model.requests] == [{"type": "tokens", "total": 50_000}] * 2


@pytest.mark.parametrize("given", [{"turns": 0}, {"turns": 1.5}, {"usd": float("nan")}, {"usd": "5"}, {"tokens": 99}])
def test_a_limit_that_cannot_work_is_refused(given):
    with pytest.raises(SetupError, match=next(iter(given))):
        Limits(**given)


def test_polling_proceeds_with_fresh_data(scripted):
    progress = itertools.count()

    @tool(effect="read")
    def status() -> str:
        return f"{next(progress)}%"

    agent, model = scripted([call("status")] * 12 + ["Done"], tools=[status])
    assert agent.run("Go").text == "Done"
    assert [results(request) for request in model.requests[1:]] == [[f"{n}%"] for n in range(12)]


def test_a_cycle_gets_a_warning_and_then_a_stop(scripted, desk):
    agent, model = scripted(lambda r: call("get_ticket", ticket_id="ABC"[r.turn % 3]), tools=desk)
    run = stopped(agent.run, "Go")
    assert run.reason == "loop"
    assert ["same result" in results(request)[0] for request in model.requests[1:6]] == [False] * 3 + [True] * 2
    assert len(run.turns) < 15


def test_a_repeated_write_is_held_then_runs_then_stops_the_run(scripted, desk):
    agent, model = scripted(lambda _: call("add_note", text="x"), tools=desk)
    run = stopped(agent.run, "Go")
    assert (run.reason, outcomes(run), len(desk.done)) == ("loop", ["ok", "held", "ok", "held"], 2)
    assert results(model.requests[2])[0].startswith("Not run") and "noted" in results(model.requests[2])[0]


def test_twins_in_one_reply_run_once(scripted, desk):
    agent, _ = scripted([[call("add_note", text="x")] * 3, "Done"], tools=desk)
    assert outcomes(agent.run("Go")) == ["ok", "held", "held"]


def test_a_write_may_repeat_after_a_different_one(scripted, desk):
    agent, _ = scripted([call("add_note", text=text) for text in "aba"] + ["Done"], tools=desk)
    assert outcomes(agent.run("Go")) == ["ok"] * 3


def test_an_idempotent_write_may_repeat(scripted):
    agent, _ = scripted([call("put"), call("put"), "Done"], tools=[tool(lambda: "ok", name="put", idempotent=True)])
    assert outcomes(agent.run("Go")) == ["ok", "ok"]


def test_the_same_bad_call_over_and_over_stops_the_run(scripted, desk):
    agent, _ = scripted(lambda _: call("nonesuch"), tools=desk)
    assert stopped(agent.run, "Go").reason == "loop"


def test_reads_run_together_and_writes_keep_their_place(scripted):
    log, both = [], threading.Barrier(2, timeout=30)

    @tool(effect="read")
    def look(name: str):
        if name != "late":
            both.wait()
        log.append(name)
        return name

    @tool
    def write():
        log.append("write")

    reply = [call("look", name="a"), call("look", name="b"), call("write"), call("look", name="late")]
    agent, model = scripted([reply, "Done"], tools=[look, write])
    agent.run("Go")
    assert sorted(log[:2]) == ["a", "b"] and log[2:] == ["write", "late"]
    assert results(model.requests[1]) == ["a", "b", "(no output)", "late"]


def test_a_read_starts_while_the_reply_streams_and_a_write_does_not(scripted, desk):
    reply = Reply(call("get_ticket", ticket_id="T"), call("add_note", text="x"), "More words", pace=0.002)
    agent, _ = scripted([reply, "Done"], tools=desk)
    order = [getattr(event, "name", "turn") for event in agent.stream("Go") if event.type in ("tool_call", "turn")]
    assert order == ["get_ticket", "turn", "add_note", "turn"]


def test_an_early_read_is_dropped_unless_the_reply_ends_in_tool_use(scripted, desk):
    cut = Reply(call("get_ticket", ticket_id="T"), call("get_ticket", '{"t'), stop_reason="max_tokens", pace=0.001)
    agent, model = scripted([cut, "Done"], tools=desk)
    assert outcomes(agent.run("Go")) == []
    assert last_text(model.requests[1]) == "Go"
