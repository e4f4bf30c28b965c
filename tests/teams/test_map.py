import asyncio
import sqlite3
import sys
import threading
from contextlib import closing
from unittest import mock

import pytest
from helpdesk import until

from goppi import Conflict, Limits, SetupError, tool
from goppi.agent import config_of
from goppi.store.locations import open_store
from goppi.testing import Fault, Reply, call


def echo(request):
    return Fault.status(400, "Bad") if request.prompt == "bad" else request.prompt.upper()


def test_order_is_kept_and_a_failure_spares_its_siblings(scripted):
    agent, model = scripted(lambda r: Reply(r.prompt.upper(), latency=0.05) if r.prompt == "a" else echo(r))
    runs = agent.map(["a", "bad", "", "b", "b", 7], run_id="job")
    assert [run.status for run in runs] == ["done", "failed", "failed", "done", "done", "failed"]
    assert [run.partial_text for run in runs] == ["A", "", "", "B", "B", ""] and runs[3].id != runs[4].id
    assert "The prompt is empty" in runs[2].detail
    whole = agent.get("job")
    assert (whole.kind, whole.status, whole.detail) == ("map", "stopped", "3 of its 6 runs did not finish.")
    assert whole.cost == pytest.approx(model.bill) and [run.id for run in open_store().runs()] == ["job"]


def test_the_same_id_goes_on_and_matches_items_by_their_prompts(scripted):
    agent, model = scripted([Fault.status(400), "B", "C", "A"])
    agent.map(["a", "b"], run_id="job", concurrency=1)
    assert [run.text for run in agent.map(["c", "b", "a"], run_id="job", concurrency=1)] == ["C", "B", "A"]
    assert (agent.get("job").status, agent.get("job").cost) == ("done", pytest.approx(model.bill))
    with pytest.raises(Conflict, match="running it again"):
        agent.resume("job")
    with pytest.raises(Conflict, match="belongs to"):
        agent.replace(name="other").map(["a"], run_id="job")


def test_prompts_are_taken_only_as_there_is_room(scripted):
    taken, answered, ahead = [], [], []

    def prompts():
        for n in range(30):
            taken.append(n)
            ahead.append(len(taken) - len(answered))
            yield str(n)

    agent, _ = scripted(lambda r: answered.append(r) or Reply(r.prompt, latency=0.002))
    assert [run.text for run in agent.map(prompts(), concurrency=4)] == list(map(str, range(30)))
    assert max(ahead) <= 4


def test_a_database_cursor_and_an_async_generator_are_iterables_too(scripted):
    async def later():
        yield "x"

    agent, _ = scripted(echo)
    with closing(sqlite3.connect(":memory:")) as db:
        assert [run.text for run in agent.map(db.execute("VALUES ('a'), ('b')"))] == ["A", "B"]
    assert [run.text for run in asyncio.run(agent.amap(later()))] == ["X"]
    assert agent.map([]) == []


def test_an_iterable_that_raises_loses_no_work(scripted):
    def prompts():
        yield "a"
        raise OSError("gone")

    agent, _ = scripted([Reply("A", latency=0.05)])
    with pytest.raises(OSError, match="gone"):
        agent.map(prompts(), run_id="job")
    assert agent.get("job").status == "failed" and agent.map(["a"], run_id="job")[0].text == "A"


def test_one_cap_holds_over_all_items_and_can_be_raised(scripted):
    agent, model = scripted(lambda r: Reply("ok", usage={"output_tokens": 1000}, latency=0.002), max_tokens=2000)
    prompts = [f"Item {n}" for n in range(40)]
    runs = agent.map(prompts, limits=Limits(usd=0.2), run_id="job")
    assert 0.15 < model.bill <= 0.2 and {run.reason for run in runs} == {None, "usd"}
    assert all("$0.2 on job" in run.detail for run in runs if run.reason)
    agent.map(prompts, limits=Limits(usd=0.2), run_id="job")
    assert model.bill <= 0.2
    assert {run.status for run in agent.map(prompts, limits=Limits(usd=1), run_id="job")} == {"done"}
    assert agent.get("job").cost == pytest.approx(model.bill)


@pytest.mark.parametrize("limits", [None, Limits(usd=1)])
def test_a_waiting_item_is_approved_and_resumed_by_itself(scripted, desk, limits):
    agent, model = scripted(lambda r: call("refund", amount=int(r.prompt)) if r.turn == 1 else "Paid", tools=desk)
    runs = agent.map(["1", "2"], run_id="job", limits=limits)
    assert agent.get("job").status == "waiting" and len(agent.get("job").pending) == 2
    for run in runs:
        agent.approve(run.id, run.pending[0].id)
        assert agent.resume(run.id).text == "Paid"
    whole = agent.get("job")
    assert (whole.status, whole.pending, whole.cost) == ("done", [], pytest.approx(model.bill))
    assert [(run.status, run.cost) for run in open_store().runs()] == [("done", whole.cost)]


def test_resuming_items_one_by_one_reads_the_map_once_and_misses_nothing_done_meanwhile(scripted, desk):
    agent, model = scripted(lambda r: call("refund", amount=int(r.prompt)) if r.turn == 1 else "Paid", tools=desk)
    store = config_of(agent).writer().store
    for prompts in (list("1234"), list("56789")):
        runs = agent.map(prompts, run_id="job", limits=Limits(usd=9))
        for run in runs:
            agent.approve(run.id, run.pending[0].id)
        with mock.patch.object(store, "load", wraps=store.load) as load:
            assert [agent.resume(run.id).text for run in runs[:3]] == ["Paid"] * 3
        assert [each.args for each in load.call_args_list].count(("job",)) == 1
        assert agent.map(prompts[3:-1], run_id="job", limits=Limits(usd=9)) == [agent.get(r.id) for r in runs[3:-1]]
        assert agent.resume(runs[-1].id).text == "Paid"
        assert agent.get("job").cost == pytest.approx(model.bill) == next(store.runs()).cost
        store.prune(run_ids=["job"])  # The next map with its id is another.
        model.bill = 0


@pytest.mark.parametrize("reason", ["cancelled", "seconds"])
def test_a_cancel_or_the_deadline_stops_every_item(scripted, reason):
    began = []

    @tool(effect="read")
    async def hang():
        began.append(True)
        await asyncio.sleep(3600)

    agent, model = scripted(lambda _: call("hang"), tools=[hang])
    thread = threading.Thread(target=lambda: reason == "cancelled" and until(lambda: began) and agent.cancel("job"))
    thread.start()
    runs = agent.map(
        list("abcd"), run_id="job", concurrency=2, limits=Limits(seconds=0.3 if reason == "seconds" else None)
    )
    thread.join()
    assert [run.reason for run in [*runs, agent.get("job")]] == [reason] * 5 and model.request_count <= 2


def test_an_interrupted_map_goes_on(scripted):
    agent, model = scripted(["A", Fault.stall(), "B"])

    async def interrupt():
        task = asyncio.create_task(agent.amap(["a", "b"], run_id="job", concurrency=1))
        while model.request_count < 2:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(interrupt())
    assert agent.get("job").reason == "interrupted"
    assert [run.text for run in agent.map(["a", "b"], run_id="job")] == ["A", "B"]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_at_a_terminal(scripted, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    scripted(echo)[0].map(["a", "bad", "c"])
    assert ("2/3 done, 1 failed, $" in capsys.readouterr().err) == terminal


@pytest.mark.parametrize("options", [{"prompts": "one"}, {"concurrency": 0}, {"limits": 5}, {"run_id": ""}])
def test_bad_arguments(scripted, options):
    with pytest.raises(SetupError):
        scripted([])[0].map(**{"prompts": ["a"]} | options)


@pytest.mark.parametrize("limits", [None, Limits(usd=1)])
@pytest.mark.parametrize("threads", [True, False])
def test_waiting_items_are_resumed_side_by_side(scripted, desk, limits, threads):
    agent, model = scripted(lambda r: call("refund", amount=int(r.prompt)) if r.turn == 1 else "Paid", tools=desk)
    runs = agent.map(list("123456"), run_id="job", limits=limits)
    for run in runs:
        agent.approve(run.id, run.pending[0].id)

    async def resume(run):
        return await (asyncio.to_thread(asyncio.run, agent.aresume(run.id)) if threads else agent.aresume(run.id))

    async def resume_all():
        return await asyncio.gather(*map(resume, runs))

    assert [run.text for run in asyncio.run(resume_all())] == ["Paid"] * 6
    assert [(run.status, run.cost) for run in open_store().runs()] == [("done", pytest.approx(model.bill))]


def test_none_lifts_the_turns_of_each_item(scripted, desk):
    agent, _ = scripted([call("add_note", text="x"), "Noted"], tools=desk, limits=Limits(turns=1))
    assert agent.map(["a"], limits=Limits(turns=None))[0].text == "Noted"


def test_a_halted_map_stops_reading_an_endless_iterable(scripted):
    agent, _ = scripted(lambda _: Fault.stall())
    runs = agent.map(iter(lambda: "again", None), concurrency=2, limits=Limits(seconds=0.2))
    assert runs and {run.reason for run in runs} == {"seconds"}
