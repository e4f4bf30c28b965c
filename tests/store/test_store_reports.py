"""Search, spending and the costliest runs, on both kinds of store."""

import asyncio
import time

import pytest
from handwritten import WrittenRun, listed, running

from goppi import tool
from goppi.core.entries import CallFinished, Replied, Usage
from goppi.core.values import DAY
from goppi.store.base import Spend
from goppi.store.charges import Charge
from goppi.store.locations import open_store
from goppi.store.trees import load_run
from goppi.testing import call

pytestmark = pytest.mark.parametrize("store", ["runs.db", "postgres"], indirect=True)


def reply(*content):
    return Replied(
        at=2,
        verdict="calls",
        stop_reason="tool_use",
        content=list(content),
        usage=Usage(),
        cost=0,
        seconds=0,
        context_tokens=0,
        model="model",
    )


def test_search_finds_every_kind_of_text_as_people_type_it(store):
    run = WrittenRun(store, prompt="부분환불을 요청합니다. 책이 찢어졌어요", context="Monday")
    arguments = {"id": "T-1234", "nested": [{"amount": 4200}], "repo": "GitHub", "nul": "a\0b"}
    run.add(
        reply(
            {"type": "thinking", "thinking": "pondering", "signature": "opaque"},
            {"type": "text", "text": "I Refunded the charges."},
            {"type": "tool_use", "id": "toolu_1", "name": "get_ticket", "input": arguments},
        ),
        CallFinished(
            at=2,
            call="toolu_1",
            outcome="ok",
            content=[{"type": "text", "text": "처리결과: ＯＫ, café a3f9c2"}],
            stored="whole",
        ),
        blobs={"whole": b"beyond the excerpt"},
    )
    run.end()
    WrittenRun(store, "other", prompt="환경 불만 a 3 f 9 c 2").end()
    found = [
        *(
            "환불",
            "환불은",
            "환불해주세요",
            "책",
            "결과를",
            "요청",
            "monday",
            "refund",
            "CHARGE",
            "pondering",
            "ok",
            "Café",
        ),
        *("get_ticket", "ticket", "T-1234", "4200", "github", "hub", "a3f9c2", "excerpt", "환불 refunds", '"refund*'),
    ]
    assert {text: listed(store, text=text) for text in found} == {text: ["run"] for text in found}
    for text in ["opaque", "toolu_1", "환불 zebra", "refund OR 환경", "NEAR(", "***", "\0", "\udc80", "x " * 9999]:
        assert listed(store, text=text) == []
    assert listed(store, text=" ") == ["other", "run"]


def test_search_follows_a_run_as_it_moves_resumes_and_is_pruned(store):
    run = WrittenRun(store, prompt="first")
    assert listed(store, text="first") == ["run"]
    run.add(reply({"type": "text", "text": "second"}))
    assert listed(store, text="first second") == ["run"]
    run.end("waiting")
    store.index()
    assert store.database.query("SELECT unindexed FROM runs") == [(None,)]
    store.claim("run", token := store.new_token())
    run.add(reply({"type": "text", "text": "third"}), token=token, totals=running(2, 0))
    store.drop_token(token)
    assert listed(store, text="first third", status="stopped") == ["run"]
    store.prune(run_ids=["run"])
    WrittenRun(store, prompt="fourth").end()
    assert (listed(store, text="first"), listed(store, text="fourth")) == ([], ["run"])


def test_a_run_that_moves_or_is_replaced_while_it_is_being_indexed_is_indexed_again(store, monkeypatch):
    moved, save = WrittenRun(store, "moved").end("waiting"), store._save_documents
    WrittenRun(store, "replaced", prompt="secret").end()

    def meanwhile(documents):
        store.claim("moved", token := store.new_token())
        moved.add(reply({"type": "text", "text": "later"}), token=token, releases=True)
        store.prune(run_ids=["replaced"])
        WrittenRun(store, "replaced", prompt="later").end()
        save(documents)

    with monkeypatch.context() as patch:
        patch.setattr(store, "_save_documents", meanwhile)
        store.index()
    assert (listed(store, text="later"), listed(store, text="secret")) == (["replaced", "moved"], [])


def test_search_and_filters_combine_across_pages(store):
    for number in range(620):
        WrittenRun(
            store, str(number), agent="rare" if number % 307 == 1 else "a", prompt=f"ticket {'odd' * (number % 2)}"
        )
    assert listed(store, text="odd ticket") == [str(number) for number in range(619, 0, -2)]
    assert listed(store, text="odd", agent="rare") == ["615", "1"]
    assert listed(store, text="odd", before="4") == ["3", "1"]


def charge(day, cost, item="tool"):
    usage = Usage(input=1, output=2, cache_read=3, cache_write=4, cache_write_1h=1, web_searches=1)
    return Charge(day=day, model="model", item=item, usage=usage, cost=cost, saved=-cost / 2)


def test_spending_is_summed_by_day_and_filtered(store):
    WrittenRun(store, "1", agent="a", owner="kim").end(charges=[charge(1, 0.1), charge(2, 0.5), charge(2, 1, "other")])
    WrittenRun(store, "2", agent="a", owner="").end(charges=[charge(1, 0.2)])
    WrittenRun(store, "3", agent="b").end(charges=[charge(3, 4)])
    assert store.spending()[0] == Spend(
        day=1,
        agent="a",
        model="model",
        item="tool",
        usage=Usage(input=2, output=4, cache_read=6, cache_write=8, cache_write_1h=2, web_searches=2),
        cost=0.3,
        saved=-0.15,
    )
    for filters, costs in [
        ({}, [0.3, 1, 0.5, 4]),
        ({"since": 2.9 * DAY}, [1, 0.5, 4]),
        ({"until": 2 * DAY}, [0.3]),
        ({"since": 2 * DAY, "until": 2 * DAY + 1}, [1, 0.5]),
        ({"since": -1e30, "until": float("inf")}, [0.3, 1, 0.5, 4]),
        ({"agent": "b"}, [4]),
        ({"owner": "kim"}, [0.1, 1, 0.5]),
        ({"owner": ""}, [0.2]),
        ({"owner": "kim", "agent": "b"}, []),
    ]:
        assert [spend.cost for spend in store.spending(**filters)] == costs
    store.prune(run_ids=["1", "3"])
    assert [(spend.cost, spend.usage.input) for spend in store.spending()] == [(0.2, 1)]
    store.prune(run_ids=["2"])
    assert store.database.query("SELECT * FROM spending") == []


def test_spending_counts_each_request_once_while_runs_run_park_resume_and_continue(store, scripted, desk):
    def check():
        total = sum(load_run(store, run.id).cost for run in store.runs())
        for filters in ({}, {"owner": "kim"}, {"since": time.time() - DAY}):
            assert sum(spend.cost for spend in store.spending(**filters)) == pytest.approx(total, abs=1e-7)
        totals.append(total)

    @tool
    def look(step: int) -> str:
        """Look at the sums."""
        check()
        return "seen"

    totals = []
    child, _ = scripted([call("look", step=0), "Report"], name="child", tools=[look])
    script = [call("child", task="Go"), call("refund", amount=1), call("look", step=1), "Done", "Again"]
    agent, _ = scripted(script, tools=[look, child.as_tool(), *desk], store=store.location)
    run = agent.run("Hi", owner="kim")
    check()
    agent.approve(run.id, run.pending[0].id)
    agent.resume(run.id)
    check()
    agent.run("More", after=run)
    check()
    assert len(totals) == 5 and 0 < totals[0] < totals[1] < totals[2] < totals[3] < totals[4]
    assert {spend.agent for spend in store.spending()} == {"agent", "child"}


def test_a_run_that_ended_with_its_process_is_counted_from_its_journal(store, scripted, desk):
    agent, _ = scripted([call("refund", amount=1)], tools=desk, store="whole.db")
    run = asyncio.run(agent.arun("Hi"))
    crashed = WrittenRun(store, "crashed")
    crashed.add(*open_store("whole.db").entries(run.id, 1)[:-1], totals=running(1, run.cost))
    store.drop_token(crashed.token)
    assert sum(spend.cost for spend in store.spending()) == pytest.approx(run.cost, abs=1e-7) != 0
    assert store.spending(agent="other") == store.spending(until=DAY) == []


def test_the_costliest_are_roots_at_what_they_cost_now(store):
    for run_id, agent, at, cost in [("old", "a", 3, 9), ("b", "b", 50, 5), ("cheap", "a", 50, 1)]:
        WrittenRun(store, run_id, agent=agent).end(at=at, cost=cost)
    WrittenRun(store, "child", parent="old").end(cost=8)
    resumed = WrittenRun(store, "resumed", agent="a").end("waiting", cost=0.5)
    store.claim("resumed", token := store.new_token())
    resumed.add(token=token, at=60, totals=running(3, 7))

    def costliest(*arguments):
        return [run.id for run in store.costliest(*arguments)]

    assert costliest(2) == ["old", "resumed"] and costliest(9) == ["old", "resumed", "b", "cheap"]
    assert costliest(9, 50) == ["resumed", "b", "cheap"] and costliest(9, 50, "a") == ["resumed", "cheap"]
    assert costliest(0) == []
