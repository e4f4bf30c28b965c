"""Stores that the release with format 1 wrote open whole, and their waiting runs finish.

`waiting_fixture.py` made them, on SQLite and on PostgreSQL. The model is the stand-in.
"""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from format_fixture import FOLDER
from waiting_fixture import ORDERS, make_agent, script

from goppi.store.locations import open_store
from goppi.store.sqlite import schema
from goppi.store.trees import load_run
from goppi.testing import ScriptedModel

REFUNDED = "Done: refunded {}: 2 of MUG-7, damaged"


def restore_file():
    with closing(sqlite3.connect("runs.db")) as db:
        db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL")
        db.executescript((FOLDER / "1-waiting-sqlite.sql").read_text(encoding="utf-8"))
    return "runs.db"


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    if request.param == "sqlite":
        return restore_file()
    postgres = request.getfixturevalue("postgres")
    postgres.execute((FOLDER / "1-waiting-postgres.sql").read_text(encoding="utf-8"), url := postgres.empty_store())
    return url


@pytest.fixture
def effects():
    return []


@pytest.fixture
def agent(location, effects):
    with ScriptedModel(script) as model:
        yield make_agent(model, location, lambda *effect: effects.append(effect))


def approve_and_resume(agent, run_id):
    (pending,) = agent.get(run_id).pending
    assert pending.needs == "approval"
    agent.approve(run_id, pending.id)
    return agent.resume(run_id)


def test_it_opens_whole_in_the_new_format(location):
    store = open_store(location)
    version = "SELECT * FROM pragma_user_version" if location == "runs.db" else "SELECT version FROM store"
    assert store.database.query(version) == [(len(schema.MIGRATIONS),)]
    assert {run.id: run.status for run in store.runs()} == {
        **dict.fromkeys(["settlement", "approval", "subagent", "map", "chain"], "waiting"),
        "first": "done",
        "submitted": "stopped",
    }
    runs = list(store.runs(children=True))
    assert len(runs) == 11
    assert [load_run(store, run.id).cost for run in runs] == pytest.approx([run.cost for run in runs])
    assert sum(spend.cost for spend in store.spending()) == pytest.approx(sum(run.cost for run in store.runs()))
    assert [run.id for run in store.runs(text="세종대로")] == ["approval", "settlement"]


def test_its_interrupted_run_is_due_and_a_waiting_one_once_it_is_decided(agent, location):
    store = open_store(location)
    assert [run_id for run_id, _ in store.due_runs()] == ["submitted"]
    agent.approve("subagent", agent.get("subagent").pending[0].id)
    assert {run_id for run_id, _ in store.due_runs()} == {"submitted", "subagent"}
    assert [store.is_due(run_id) for run_id in ("submitted", "subagent", "approval")] == [True, True, False]


def test_its_waiting_runs_finish_with_each_effect_once(agent, effects):
    assert approve_and_resume(agent, "approval").text == "Done: shipped to 04524 by February"
    assert approve_and_resume(agent, "subagent").text == f"Done: {REFUNDED.format('D-1')}"
    assert approve_and_resume(agent, "chain").text == REFUNDED.format("E-1")
    assert "김민아" in agent.resume("submitted").text

    (unknown,) = agent.get("settlement").pending
    assert unknown.needs == "settlement"
    agent.settle("settlement", unknown.id, "The courier has it")
    assert agent.resume("settlement").text == "Done: The courier has it"

    first, _, third = agent.map(ORDERS, run_id="map")
    agent.approve(first.id, first.pending[0].id)
    agent.deny(third.id, third.pending[0].id, "too late")
    first, second, third = agent.map(ORDERS, run_id="map")
    assert first.text == REFUNDED.format("A-1") and "A-2" in second.text and "too late" in third.text

    assert effects == [
        ("ship", "C-1", "mina"),
        ("refund", "D-1", "jun"),
        ("refund", "E-1", "jun"),
        ("refund", "A-1", None),
    ]
    assert {run.status for run in open_store(agent.store).runs(children=True)} == {"done"}


def test_copying_it_to_postgres_leaves_the_file_as_it_was(postgres, effects):
    before, url = Path(restore_file()).read_bytes(), postgres.empty_store()
    printed = subprocess.check_output([sys.executable, "-m", "goppi", "copy", "runs.db", url, "--json"])
    assert json.loads(printed)["copied"] == 11
    assert [(file.name, file.read_bytes()) for file in Path().glob("runs.db*")] == [("runs.db", before)]
    assert [run_id for run_id, _ in open_store(url).due_runs()] == ["submitted"]
    with ScriptedModel(script) as model:
        agent = make_agent(model, url, lambda *effect: effects.append(effect))
        assert approve_and_resume(agent, "chain").text == REFUNDED.format("E-1")
