"""A journal of each released format still opens, reads the same and resumes. `format_fixture.py` makes them."""

import itertools
import sqlite3
from contextlib import closing
from typing import get_args

import pytest
from format_fixture import FOLDER, make_agent, run_workflow
from helpdesk import results

from goppi.core.entries import Entry
from goppi.store.locations import open_store
from goppi.store.postgres.copy import copy_store
from goppi.store.sqlite import schema
from goppi.store.trees import load_run
from goppi.testing import ScriptedModel


def restore(version):
    with closing(sqlite3.connect("runs.db")) as db:
        db.execute("PRAGMA synchronous = OFF")
        db.executescript((FOLDER / f"{version}.sql").read_text(encoding="utf-8"))
    return open_store("runs.db")


VERSIONS = range(1, len(schema.MIGRATIONS) + 1)


@pytest.fixture(params=itertools.product(VERSIONS, ["sqlite", "postgres"]), ids=str)
def store(request):
    version, kind = request.param
    if kind == "sqlite":
        return restore(version)
    copy_store(restore(version), store := open_store(request.getfixturevalue("postgres").empty_store()), lambda _: None)
    return store


def test_the_newest_journal_has_every_type_of_entry():
    store = restore(len(schema.MIGRATIONS))
    assert {type(entry) for run in store.runs(children=True) for entry in store.load(run.id).entries} == set(
        get_args(Entry.__value__)
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_an_upgraded_journal_has_the_tables_of_a_new_one(version):
    def tables(store):
        with closing(sqlite3.connect(store.location)) as db:  # The parts of the search index come and go.
            return sorted(db.execute("SELECT name, sql FROM sqlite_master WHERE name NOT GLOB 'search_[0-9]*'"))

    assert tables(restore(version)) == tables(open_store("new.db"))


def test_a_kept_journal_reads_as_it_was_written(store):
    assert [(run.id, run.status, run.reason, run.turns, run.prompt) for run in store.runs(agent="support")] == [
        ("cancelled", "stopped", "cancelled", 1, "Refund me"),
        ("done", "done", None, 1, "Hi"),
        ("waiting", "waiting", None, 3, "환불해 주세요"),
    ]
    assert load_run(store, "done").text == "Hello."
    cancelled = load_run(store, "cancelled")
    assert (cancelled.base.run_id, cancelled.detail) == ("done", "it was cancelled by operator.")
    state = store.load("waiting").state()
    run = state.snapshot()
    assert (run.agent, state.started.owner, run.limits.usd, len(run.broken_attempts)) == ("support", "customer-1", 3, 2)
    assert run.cost == next(store.runs(status="waiting")).cost > 0  # The row has the sum that the old release made.
    calls = [call for turn in run.turns for call in turn.calls]
    assert [
        (c.name, c.input, c.result, c.needs, [(d.verdict, d.by, d.reason) for d in c.decisions]) for c in calls
    ] == [
        ("get_ticket", {"ticket_id": "T-1"}, "T-1: 결제 오류", None, []),
        ("add_note", {"text": "메모"}, "noted", None, []),
        ("refund", {"amount": 1}, "refunded 1", None, [("approved", "operator", "small")]),
        ("refund", {"amount": 2}, None, None, [("denied", "operator", "too much")]),
        ("refund", {"amount": 3}, None, "approval", []),
    ]


def test_a_kept_waiting_run_resumes_to_its_end(store):
    done = []
    with ScriptedModel(["끝났습니다."]) as model:  # It checks the stored thinking against the prefix that is sent.
        agent = make_agent(model, store.location, done)
        agent.approve("waiting", agent.get("waiting").pending[0].id)
        assert agent.resume("waiting").text == "끝났습니다."
    (request,) = model.requests
    assert results(request) == ["Not run: the call was denied: too much", "refunded 3"] and done == [3]
    assert [message["content"][0]["type"] for message in request.messages[1::2]] == ["thinking"] * 3


def test_a_kept_cancelled_conversation_can_be_continued(store):
    with ScriptedModel(["Yes."]) as model:
        assert make_agent(model, store.location, done := []).run("Still there?", after="cancelled").text == "Yes."
    assert model.requests[0].prompt == "Hi" and model.requests[0].turn == 3 and not done


def test_a_kept_long_run_has_its_upkeep_its_whole_results_and_its_place_in_the_reports(store):
    run = load_run(store, "long")
    assert run.text == "Read." and run.compactions and run.renewals and run.turns[1].cache_miss
    assert store.blob(run.turns[4].calls[0].stored).count(b"lorem") == 9000
    assert [found.id for found in store.runs(text="결제를 refunds")] == ["waiting"]
    assert sum(spend.cost for spend in store.spending()) == pytest.approx(sum(found.cost for found in store.runs()))


def test_a_kept_workflow_runs_again_without_a_request_or_a_step(store):
    with ScriptedModel([]) as model:
        assert run_workflow(store.location, model, pytest.fail) == ["Led.", "Led."]
