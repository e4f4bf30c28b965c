"""`goppi copy`, from a SQLite file to a real PostgreSQL."""

import json
import subprocess
import sys

import pytest
from handwritten import DECISION, WrittenRun, listed
from servers import Postgres

from goppi import Conflict, StoreError
from goppi.core.entries import Base, Resumed
from goppi.store.locations import open_store
from goppi.store.postgres import copy as copy_module
from goppi.testing import call


@pytest.fixture
def old():
    return open_store("runs.db")


@pytest.fixture
def new(postgres):
    return open_store(postgres.empty_store())


def copy(old, new):
    return dict(copy_module.copy_store(old, new, lambda _: None))


def everything(store):
    runs = list(store.runs(children=True))
    return runs, [store.load(run.id) for run in runs], store.spending(), store.costliest(9), store.due_runs()


def goppi(*words):
    return subprocess.run([sys.executable, "-m", "goppi", *words], capture_output=True, text=True, check=False)


def test_a_store_is_copied_whole_and_its_runs_go_on_there(old, new, scripted, desk):
    script = ["Hello", call("refund", amount=1), call("refund", amount=2), "Done"]
    agent, _ = scripted(script, tools=desk, store="runs.db")
    run = agent.run("환불\0", after=agent.run("Hi", owner="kim"))
    agent.approve(run.id, run.pending[0].id)
    agent.approve(run.id, agent.resume(run.id).pending[0].id)
    old.release("crashed", WrittenRun(old, "crashed", owner="\uffff0\0", blobs={"digest": bytes(range(256))}).token)
    (used,) = [entry.approval_key for entry in old.entries(run.id) if hasattr(entry, "approval_key")]

    done = goppi("copy", "runs.db", new.url)
    assert (done.returncode, done.stdout) == (0, f"Checked 3 runs against {new.location}: 3 copied.\n")
    assert everything(new) == everything(old) and new.blob("digest") == bytes(range(256))
    assert listed(new, text="환불") == [run.id]
    with pytest.raises(Conflict, match="already"):
        new.post(run.id, used, DECISION)
    assert agent.replace(store=new.url).resume(run.id).text == "Done"
    assert desk.done == [("refund", 1), ("refund", 2)]

    before, again = everything(new), goppi("copy", "runs.db", new.url, "--json")
    assert json.loads(again.stdout) == {"copied": 0, "updated": 0, "unchanged": 2, "ahead": 1}
    assert everything(new) == before


def test_a_second_copy_brings_over_what_has_happened_since(old, new, scripted, desk):
    script = [call("refund", amount=1), call("refund", amount=2), "Done"]
    agent, _ = scripted(script, tools=desk, store="runs.db")
    first, second = agent.run("One"), agent.run("Two")
    agent.approve(first.id, first.pending[0].id)
    assert copy(old, new) == {"copied": 2} and listed(new, text="done") == []
    agent.resume(first.id)
    agent.deny(second.id, second.pending[0].id)
    WrittenRun(old, "third", base=Base(run_id=first.id, length=2)).end()
    assert copy(old, new) == {"updated": 1, "unchanged": 1, "copied": 1}
    assert everything(new) == everything(old) and listed(new, text="done") == [first.id]


def test_an_ending_that_is_yet_to_be_announced_is_copied_once(old, new):
    WrittenRun(new, "its own").end()
    WrittenRun(old).end(announces=True)
    copy(old, new)
    taken = new.outbox.take(["agent"], 9, 9, 9)
    assert taken == [("run", 1, 1)]
    new.outbox.remove(taken[0])
    copy(old, new)
    assert new.outbox.take(["agent"], 9, 9, 9) == []


def test_a_copy_that_is_cut_short_or_damaged_leaves_only_whole_runs(old, new, monkeypatch):
    for number in range(450):
        WrittenRun(old, str(number)).end()
    WrittenRun(new, "its own").end()
    load, loads = copy_module._load, []

    def lose_an_entry(db, table, rows):
        loads.append(table)
        load(db, table, list(rows)[:-1] if table == "entries" and loads.count(table) == 2 else rows)

    monkeypatch.setattr(copy_module, "_load", lose_an_entry)
    with pytest.raises(StoreError, match="copy of 399 differs"):
        copy(old, new)
    assert len(listed(new)) == 201
    assert copy(old, new) == {"unchanged": 200, "copied": 250}
    assert listed(new) == [*listed(old), "its own"]


def test_a_run_with_another_journal_there_stops_the_copy(old, new):
    ours, theirs = WrittenRun(old), WrittenRun(new)
    ours.add(Resumed(at=2), releases=True)
    theirs.add(Resumed(at=3), releases=True)
    WrittenRun(old, "heir", base=Base(run_id="run", length=2)).end()
    with pytest.raises(Conflict, match="Run run has another journal"):
        copy(old, new)
    assert listed(new) == ["run"] and new.entries("run") == theirs.entries


def test_a_store_in_use_is_not_copied(old, new):
    _live = WrittenRun(old)
    with pytest.raises(Conflict, match="stop the processes"):
        copy(old, new)


def test_wrong_arguments_are_usage_errors(old, postgres):
    url = postgres.url()
    for words, why in [((url, "runs.db"), "and then a URL"), (("missing.db", url), "no store at missing.db")]:
        done = goppi("copy", *words)
        assert done.returncode == 2 and why in done.stderr and Postgres.PASSWORD not in done.stderr
