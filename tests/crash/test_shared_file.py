"""Real processes on one SQLite file. The model is the stand-in."""

import asyncio
import itertools
import os
import signal
import sqlite3
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, closing, suppress

import pytest
from helpdesk import results, until
from processes import Ledger, context, die, exit_code, run_to_end, started

from goppi import Agent, Conflict, Context, tool
from goppi.core.entries import Asked, CallFinished, Cancelled, Ended, Intended, Replied, Started
from goppi.store.locations import open_store
from goppi.store.sqlite import connection
from goppi.testing import ScriptedModel, call


def make_agent(folder, script, after_effect=lambda: None):
    ledger = Ledger(folder)

    def act(what: str, ctx: Context) -> str:
        """Do something."""
        ledger.add("effect", what, ctx.idempotency_key)
        after_effect()
        return f"did {what}"

    tools = [tool(name="note")(act), tool(name="refund", effect="irreversible")(act)]
    client = script if isinstance(script, ScriptedModel) else ScriptedModel(script, keeps_requests=False)
    return Agent(tools=tools, client=client, store=folder / "runs.db")


def one_call(name):
    return lambda request: call(name, what=request.prompt) if request.turn == 1 else results(request)[0]


def effects(folder):
    return [what for what, _ in Ledger(folder).of("effect")]


def work(folder, worker, count, ready):
    connection._CHECKPOINT_BYTES = 2**19  # Checkpoints then often meet other processes' commits.
    agent = make_agent(folder, one_call("note"))

    async def lane(first):
        for number in range(first, count, 5):
            await agent.arun(f"{worker}-{number}", run_id=f"{worker}-{number}")

    async def main():
        await asyncio.gather(*map(lane, range(5)))

    ready.wait(100)  # They also race to create the file.
    asyncio.run(main())


@pytest.mark.parametrize("total", [80, pytest.param(2000, marks=pytest.mark.long)])
def test_eight_processes_share_a_file_with_no_lock_error_or_lost_entry(tmp_path, total):
    ready, ids = context.Barrier(8), sorted(f"{worker}-{n}" for worker in range(8) for n in range(total // 8))
    with ExitStack() as stack:
        workers = [stack.enter_context(started(work, tmp_path, worker, total // 8, ready)) for worker in range(8)]
        assert list(map(exit_code, workers)) == [0] * 8
    store = open_store(tmp_path / "runs.db")
    assert sorted(run.id for run in store.runs(status="done")) == sorted(effects(tmp_path)) == ids
    for run_id in ids:
        stored = store.load(run_id)
        assert list(map(type, stored.entries)) == [
            Started,
            Asked,
            Replied,
            Intended,
            CallFinished,
            Asked,
            Replied,
            Ended,
        ]
        assert stored.state().snapshot().text == f"did {run_id}"
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_prune_beside_busy_processes_costs_them_nothing(tmp_path):
    agent, ready = make_agent(tmp_path, lambda request: "Hello"), context.Barrier(3)
    store = open_store(tmp_path / "runs.db")
    with started(work, tmp_path, 0, 60, ready) as first, started(work, tmp_path, 1, 60, ready) as second:
        ready.wait(100)
        until(lambda: effects(tmp_path))
        for _ in range(5):
            assert store.prune(run_ids=[agent.run("SECRET", run_id="doomed").id]) == ["doomed"]
        assert [exit_code(first), exit_code(second)] == [0, 0]
    assert Counter(run.status for run in store.runs()) == {"done": 120}


def die_in_two_calls(folder):
    make_agent(folder, [[call("note", what="first"), call("note", what="second")]], die).run("Go", run_id="run")


def test_a_conversation_goes_on_after_dying_with_two_calls_open(tmp_path):
    assert run_to_end(die_in_two_calls, tmp_path) == -signal.SIGKILL
    with ScriptedModel(["Still here"]) as model:
        assert make_agent(tmp_path, model).run("Hello?", after="run").text == "Still here"
    (request,) = model.requests
    asked = [block["id"] for block in request.messages[-2]["content"] if block["type"] == "tool_use"]
    assert [block.get("tool_use_id") or block["text"] for block in request.messages[-1]["content"]] == [
        *asked,
        "Hello?",
    ]
    unknown, skipped = results(request)
    assert "outcome is unknown" in unknown and "Not run" in skipped
    assert effects(tmp_path) == ["first"]


def die_in_refund(folder):
    make_agent(folder, [], die).resume("run")


def test_a_refund_whose_result_was_lost_is_shown_as_unknown_and_not_repeated(tmp_path):
    agent = make_agent(tmp_path, one_call("refund"))
    agent.approve("run", agent.run("order", run_id="run").pending[0].id)
    assert run_to_end(die_in_refund, tmp_path) == -signal.SIGKILL
    assert (agent.get("run").status, agent.get("run").reason) == ("stopped", "interrupted")
    for run in (agent.resume("run"), agent.run("order", run_id="run")):
        (pending,) = run.pending
        assert (run.status, pending.needs) == ("waiting", "settlement")
    with pytest.raises(Conflict, match="unknown"):
        agent.approve("run", pending.id)
    agent.settle("run", pending.id, "The bank has it")
    assert agent.resume("run").text == "The bank has it"
    assert Ledger(tmp_path).of("effect") == [("order", pending.idempotency_key)]


def approve_and_resume(folder, call_id, ready):
    ledger = Ledger(folder)
    # The winner stays in its tool until every rival has tried.
    agent = make_agent(
        folder, one_call("refund"), lambda: until(lambda: len(ledger.of("refused")) == ready.parties - 1)
    )
    agent.get("run")
    ready.wait(100)
    with suppress(Conflict):
        agent.approve("run", call_id)
        ledger.add("approved", os.getpid())
    try:
        ledger.add("won", agent.resume("run").text, os.getpid())
    except Conflict as error:
        ledger.add("refused", str(error))


def test_of_workers_that_approve_and_resume_at_once_one_wins(tmp_path):
    run, ready = make_agent(tmp_path, one_call("refund")).run("order", run_id="run"), context.Barrier(4)
    with ExitStack() as stack:
        rivals = [
            stack.enter_context(started(approve_and_resume, tmp_path, run.pending[0].id, ready)) for _ in range(4)
        ]
        assert list(map(exit_code, rivals)) == [0] * 4
    ledger = Ledger(tmp_path)
    ((text, winner),) = ledger.of("won")
    assert (text, effects(tmp_path), len(ledger.of("approved"))) == ("did order", ["order"], 1)
    assert ledger.of("refused") == [f"Run run is being advanced by process {winner}."] * 3


def stay_in_note(folder):
    make_agent(folder, one_call("note"), lambda: until(lambda: False, 100)).run("stay", run_id="run")


def test_a_frozen_holder_keeps_its_run_and_a_dead_one_loses_it_at_once(tmp_path):
    agent = make_agent(tmp_path, one_call("note"))
    with started(stay_in_note, tmp_path) as holder:
        until(lambda: effects(tmp_path))
        os.kill(holder.pid, signal.SIGSTOP)
        assert agent.get("run").status == "running"
        with pytest.raises(Conflict, match=f"process {holder.pid}"):
            agent.resume("run")
    assert "outcome is unknown" in agent.resume("run").text
    (left_behind,) = (tmp_path / "runs.db-holders").glob(f"{holder.pid}-*")
    for file in left_behind.parent.iterdir():
        os.utime(file, (0, 0))
    assert run_to_end(run_once, tmp_path, "next") == 0
    assert not left_behind.exists() and list(left_behind.parent.glob(f"{os.getpid()}-*"))


def run_once(folder, run_id):
    make_agent(folder, one_call("note")).run(run_id, run_id=run_id)


def outlive_the_parent(folder):
    """Like a server's worker, the child is forked from a process that has used the store and later closes it."""
    ledger, agent = Ledger(folder), make_agent(folder, one_call("note"))
    agent.run("parent", run_id="parent")
    if os.fork():
        until(lambda: "early" in effects(folder))
        agent.run("parent again", run_id="parent again")
        until(lambda: ledger.of("idle"))
        weakref.finalize._exitfunc()  # A normal exit does this, but the exit of multiprocessing does not.
        return
    agent.run("early", run_id="early")
    ledger.add("idle", True)
    until(lambda: ledger.of("parent gone"))
    agent.run("late", run_id="late")
    ledger.add("child done", True)
    die()


def test_a_forked_child_loses_nothing_when_its_parent_exits(tmp_path):
    ledger = Ledger(tmp_path)
    with started(outlive_the_parent, tmp_path) as parent:
        until(lambda: parent.exitcode is not None)
    ledger.add("parent gone", True)
    until(lambda: ledger.of("child done"))
    done = {run.id for run in open_store(tmp_path / "runs.db").runs(status="done")}
    assert done == {"parent", "early", "parent again", "late"}


def die_after_forking(folder):
    ledger = Ledger(folder)
    agent = make_agent(folder, one_call("note"), lambda: until(lambda: False, 100))
    threading.Thread(target=agent.run, args=["stay"], kwargs={"run_id": "run"}, daemon=True).start()
    until(lambda: effects(folder))
    if os.fork():
        until(lambda: ledger.of("seen"))
        die()
    ledger.add("seen", agent.get("run").status)
    until(lambda: agent.get("run").status != "running")
    ledger.add("seen", agent.resume("run").status)
    die()


def test_a_forked_child_takes_over_from_its_parent_only_once_that_is_dead(tmp_path):
    assert run_to_end(die_after_forking, tmp_path) == -signal.SIGKILL
    until(lambda: len(Ledger(tmp_path).of("seen")) == 2)
    assert Ledger(tmp_path).of("seen") == ["running", "done"] and effects(tmp_path) == ["stay"]


def fork_while_writing(folder):
    store, busy = open_store(folder / "runs.db"), threading.Event()
    make_agent(folder, lambda request: "Hello").run("Hi", run_id="run")

    def write():
        for number in itertools.count():
            store.post("run", str(number), Cancelled(at=0, by="parent"))
            busy.set()

    threading.Thread(target=write, daemon=True).start()
    for number in range(5):
        busy.clear()
        assert busy.wait(30)
        if not (child := os.fork()):
            try:
                signal.alarm(30)
                open_store(folder / "runs.db").post("run", f"child {number}", Cancelled(at=0, by="child"))
            finally:
                die()
        os.waitpid(child, 0)


def test_a_fork_in_the_middle_of_a_write_leaves_the_child_a_working_store(tmp_path):
    assert run_to_end(fork_while_writing, tmp_path) == 0
    assert [cancel.by for cancel in open_store(tmp_path / "runs.db").inbox("run").values()].count("child") == 5
