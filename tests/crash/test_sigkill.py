"""A real process is killed at each moment of a run, and another one finishes it. The model is the stand-in."""

import random
import shutil
import signal
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from processes import Ledger, run_to_end
from scenarios import FORBIDDEN, RUN_ID, SCENARIOS, live, make_agent

from goppi.core.values import describe
from goppi.store.locations import open_store
from goppi.testing import ScriptedModel

SEED = 3
pytestmark = pytest.mark.parametrize("name", SCENARIOS)


def play(name, folder, *kills):
    """Kill one process at each of `kills`, let a last one finish, and check all that was promised."""
    folder.mkdir()
    scenario, ledger, kept = SCENARIOS[name], Ledger(folder), []

    def script(request):
        ledger.add("asked", request.prompt, request.turn)
        return scenario.reply(request)

    try:
        with ScriptedModel(script) as model, model.serve() as url:  # Leaving it fails if a request was invalid.
            for number, fatal in enumerate(kills):
                assert run_to_end(live, name, folder, url, fatal) in (-signal.SIGKILL, 0)
                # In a copy, since opening the store recovers its WAL, which is the resume's job.
                copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-{number}"))
                for state in stored_states(copy):
                    kept += [turn.content for turn in state.turns]
                    for turn in state.turns:
                        ledger.add("finished", describe(state.prompt), turn.number)
            assert run_to_end(live, name, folder, url, None) == 0
        run = make_agent(name, folder, url).get(RUN_ID)
        assert run.text == scenario.plans[scenario.prompt][-1][0]
        states = stored_states(folder)
        turns = [turn for state in states for turn in state.turns]
        assert all(content in [turn.content for turn in turns] for content in kept), "a stored turn was lost"
        check_effects(scenario, ledger, turns)
        check_turns_and_decisions(ledger)
        check_money(states, model, run)
        with closing(sqlite3.connect(folder / "runs.db")) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    except AssertionError as error:
        error.add_note(f"Killed at {ledger.of('killed')}; see {ledger.path}")
        raise
    return ledger


def stored_states(folder):
    store = open_store(folder / "runs.db")
    return [store.load(listed.id).state() for listed in store.runs(children=True)]


def check_effects(scenario, ledger, turns):
    effects, began = Counter(ledger.of("effect")), ledger.of("began")
    for what in scenario.planned("refund", "send_reply"):
        assert effects[what] == (what != FORBIDDEN), f"{what} took effect {effects[what]} times"
        assert sum(w == what for w, _ in began) <= ledger.of("approving").count(what), f"{what} began unapproved"
    for what in scenario.planned("add_note"):
        assert sum(w == what for w, _ in began) <= 1, f"{what} began twice"
    for what in scenario.planned("set_status"):
        assert effects[what] and len({key for w, key in began if w == what}) == 1, f"{what} has not just one key"
    calls = [call for turn in turns for call in turn.calls]
    for call in calls:
        if call.name == "add_note":
            assert call.outcome == "unknown" or (call.outcome == "ok" and effects[call.input["what"]])
    assert sum(call.outcome == "unknown" for call in calls) <= len(ledger.of("killed"))
    assert "refund" not in [tool for _, needs, tool in ledger.of("shown") if needs == "settlement"]


def check_turns_and_decisions(ledger):
    closed = set()
    for kind, *subject in ledger.facts():
        if kind in ("finished", "decided"):
            closed.add(tuple(subject))
        elif kind in ("asked", "shown"):
            assert tuple(subject) not in closed, f"{subject} was {kind} again"
    asked = Counter(ledger.of("asked"))
    in_flight = Counter(prompt for prompt, _ in (asked - Counter(set(asked))).elements())
    assert max(in_flight.values(), default=0) <= len(ledger.of("killed"))


def check_money(states, model, run):
    """Only a request that was in flight can be paid for twice, and the cap counts that too."""
    assert {state.status for state in states} == {"done"}
    assert model.request_count <= sum(len(state.turns) + len(state.failed_requests) for state in states)
    assert run.cost - 1e-9 <= model.bill <= run.cost + sum(state.unconfirmed for state in states) + 1e-9


@pytest.fixture
def points(name, tmp_path):
    ledger = play(name, tmp_path / "unharmed")
    assert ledger.of("finished") and ledger.of("decided")
    return ledger.of("passed")[0]


def kind_of(point):
    return point.partition(" #")[0]


def sweep(name, tmp_path, plans):
    """The points at which processes really died. Threads make a few of them differ from run to run."""
    return [tuple(play(name, tmp_path / str(n), *kills).of("killed")) for n, kills in enumerate(plans)]


def second_kills(points, count):
    """A resume has the most to do after a kill near an effect, and does it among its first points."""
    chance = random.Random(SEED)
    delicate = [point for point in points if "effect" in point]
    return [(chance.choice(delicate if n % 3 else points), chance.randrange(30)) for n in range(count)]


def test_a_run_survives_a_kill_at_each_sort_of_point(name, points, tmp_path):
    chance = random.Random(SEED)
    kinds = ["before COMMIT", "after append", "mid-stream", "after post", "before INSERT OR IGNORE"]
    kinds += ["after effect add_note", "after effect set_status", "inside effect refund", "after effect send_reply"]
    plans = [[chance.choice([point for point in points if kind_of(point) == kind][:4])] for kind in kinds]
    assert sweep(name, tmp_path, plans) == [tuple(plan) for plan in plans]


def test_a_run_survives_a_second_kill_during_its_resume(name, tmp_path):
    plans = [("after effect refund #1", "reconciling #1"), ("inside effect send_reply #1", "after post #1")]
    assert sweep(name, tmp_path, plans) == plans


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_run_survives_a_kill_at_every_point(name, points, tmp_path):
    deaths = {death for death in sweep(name, tmp_path, [[point] for point in points]) if death}
    print(f"{len(deaths)} distinct kills: {Counter(kind_of(point) for (point,) in deaths)}")
    assert len(deaths) >= 200
    assert {kind_of(point) for (point,) in deaths} == set(map(kind_of, points))


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_run_survives_many_pairs_of_kills(name, points, tmp_path):
    pairs = {death for death in sweep(name, tmp_path, second_kills(points, 60)) if len(death) == 2}
    print(f"{len(pairs)} distinct pairs of kills")
    assert len(pairs) >= 40
