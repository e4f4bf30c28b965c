"""A store that the system will not let grow, or be written at all. The model is the stand-in."""

import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpdesk import until
from processes import Ledger, context, run_to_end, started

from goppi import Agent, Context, NotFound, StoreError, tool
from goppi.store.locations import open_store
from goppi.testing import ScriptedModel, call

NOTES = 3
_PAGE = 4096


def make_agent(store, on_effect, on_request=lambda turn: None):
    @tool
    def note(number: int, ctx: Context) -> str:
        """Add a note."""
        on_effect(number)
        return "noted " * 500

    def script(request):
        on_request(request.turn)
        return call("note", number=request.turn) if request.turn <= NOTES else "Done"

    return Agent(tools=[note], client=ScriptedModel(script), store=store)


def run_out_of_room(folder, limit, mends):
    """The facts are kept in memory, since the limit is on every file."""
    facts, usual = [], resource.getrlimit(resource.RLIMIT_FSIZE)
    agent = make_agent(folder / "runs.db", lambda n: facts.append(("effect", n)), lambda n: facts.append(("asked", n)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        agent.run("Go", run_id="run")
    except StoreError as error:
        facts.append(("error", str(error)))
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    check_all_was_stored_first(agent, facts)
    if mends:
        agent.run("Go", run_id="run")
    for fact in facts:
        Ledger(folder).add(*fact)


def check_all_was_stored_first(agent, facts):
    try:
        state = open_store(agent.store).load("run").state()
    except NotFound:
        assert [kind for kind, _ in facts] == ["error"]
        return
    intended = [call.input["number"] for turn in state.turns for call in turn.calls if call.started_at]
    assert [number for kind, number in facts if kind == "effect"] == intended
    assert sum(kind == "asked" for kind, _ in facts) == len(state.turns) + bool(state.asked)


@pytest.mark.parametrize("pages", [7, pytest.param(1, marks=pytest.mark.long)])
def test_a_full_disk_stops_a_run_before_any_further_effect_and_it_resumes(tmp_path, pages):
    effects_at_stop = set()
    for step, limit in enumerate(range(0, 2**20, pages * _PAGE)):
        (folder := tmp_path / str(limit)).mkdir()
        ledger = Ledger(folder)
        assert run_to_end(run_out_of_room, folder, limit, step % 2) == 0  # Every other run resumes in its process.
        if not ledger.of("error"):
            break
        (error,) = ledger.of("error")
        assert str(folder) in error and "\n" not in error
        before = ledger.facts()[: ledger.facts().index(("error", error))]
        assert "goppi resume run" in error or not before
        effects_at_stop.add(sum(kind == "effect" for kind, _ in before))
        agent = make_agent(folder / "runs.db", lambda number, ledger=ledger: ledger.add("effect", number))
        assert agent.run("Go", run_id="run").text == "Done"
        assert ledger.of("effect") == [1, 2, 3]
    assert effects_at_stop == {0, 1, 2, 3}


def fill_the_disk_and_live_on(store, mended):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(StoreError, match="goppi resume run"):
        make_agent(store, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))).run("Go", run_id="run")
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    mended.set()
    until(lambda: False, 100)


def test_a_process_that_met_a_full_disk_releases_its_run_once_there_is_room(tmp_path):
    mended, done = context.Event(), []
    agent = make_agent(tmp_path / "runs.db", done.append)
    with started(fill_the_disk_and_live_on, agent.store, mended) as process:
        assert mended.wait(100)
        until(lambda: agent.get("run").status == "stopped")
        assert agent.resume("run").text == "Done" and process.is_alive()
    assert done == [2, 3]


def run_without_rights(store):
    done = []
    make_agent(":memory:", lambda number: None).run("Go")  # Import everything while the process still may.
    if os.getuid() == 0:
        os.setuid(65534)
    with pytest.raises(StoreError, match=rf"^Cannot .*{re.escape(str(store))}.*$"):
        make_agent(store, done.append, done.append).run("Go")
    assert not done


@pytest.mark.parametrize("exists", [False, True])
def test_an_unwritable_store_is_a_clear_error_before_any_request(exists):
    with tempfile.TemporaryDirectory() as name:  # Unlike tmp_path, another user can reach it.
        folder = Path(name).resolve()
        if exists:
            open_store(folder / "runs.db")
            (folder / "runs.db").chmod(0o444)
        folder.chmod(0o555)
        assert run_to_end(run_without_rights, folder / "runs.db") == 0


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_an_intent_is_synced_before_its_effect_and_nothing_else_waits_for_the_disk(tmp_path):
    code = f"""
import os, sys
sys.path[:] = {sys.path!r}
from test_full_disk import make_agent
make_agent("runs.db", lambda n: os.access("/EFFECT", 0), lambda n: os.access("/REQUEST", 0)).run("Go")
"""
    calls = "trace=fsync,fdatasync,pwrite64,access,faccessat"
    subprocess.run(["strace", "-fy", "-o", "trace", "-e", calls, sys.executable, "-c", code], check=True)
    marks = {r"sync\(.*-wal>": "S", r"pwrite64\(.*-wal>": "w", "/EFFECT": "E", "/REQUEST": "R"}
    lines = Path("trace").read_text(encoding="utf-8").splitlines()
    story = "".join(mark for line in lines for pattern, mark in marks.items() if re.search(pattern, line))
    assert re.search(f"(Rw+SEw+){{{NOTES}}}R", story), story
