"""A process whose own code opens, closes or deletes the store's files. The model is the stand-in."""

import io
import itertools
import os
import shutil
import signal
import sqlite3
import threading
import zipfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from helpdesk import until
from processes import Ledger, context, die, exit_code, run_to_end, started

from goppi import Agent, Conflict, StoreError, tool
from goppi.core.entries import Cancelled
from goppi.store.locations import open_store
from goppi.store.sqlite import connection
from goppi.testing import ScriptedModel, call


def zip_folder(folder):
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        for file in folder.rglob("*"):
            with suppress(FileNotFoundError):
                archive.write(file)


def store_in(folder):
    return folder / ".goppi" / "runs.db"


def make_agent(folder, while_reading=None, tools=("look_around", "pay")):
    """It calls the tools in order, and then ends."""

    @tool(effect="read")
    def look_around() -> str:
        """Back up the working folder."""
        zip_folder(folder)
        if while_reading:
            while_reading()
        return "saved"

    @tool
    def pay() -> str:
        """Pay the invoice."""
        Ledger(folder).add("paid", os.getpid())
        return "paid"

    model = ScriptedModel(lambda request: call(tools[request.turn - 1]) if request.turn <= len(tools) else "Done")
    return Agent(tools=[look_around, pay], client=model, store=store_in(folder))


def look_and_leave(folder):
    """This is what `goppi runs` does."""
    store = open_store(store_in(folder))
    list(store.runs())
    store.database.close()


def look_with_plain_sqlite(folder):
    with closing(sqlite3.connect(store_in(folder))) as db:
        db.execute("SELECT count(*) FROM runs").fetchall()


def pay_after_a_visit(folder, has_zipped, has_visited):
    make_agent(folder, lambda: (has_zipped.set(), has_visited.wait(100))).run("Go", run_id="run")
    die()


@pytest.mark.parametrize("visit", [look_and_leave, look_with_plain_sqlite])
def test_a_run_outlives_its_process_although_a_tool_zipped_the_store_and_another_process_visited(tmp_path, visit):
    has_zipped, has_visited = context.Event(), context.Event()
    with started(pay_after_a_visit, tmp_path, has_zipped, has_visited) as payer:
        assert has_zipped.wait(100)
        assert run_to_end(visit, tmp_path) == 0
        has_visited.set()
        assert exit_code(payer) == -signal.SIGKILL
    assert make_agent(tmp_path).run("Go", run_id="run").text == "Done"
    assert Ledger(tmp_path).of("paid") == [payer.pid]


def stay_after_zipping(folder, has_zipped):
    make_agent(folder, lambda: (has_zipped.set(), until(lambda: False, 100))).run("Go", run_id="run")


def test_a_holder_that_zipped_the_store_keeps_its_run_and_its_wal_index(tmp_path):
    has_zipped = context.Event()
    with started(stay_after_zipping, tmp_path, has_zipped) as holder:
        assert has_zipped.wait(100)
        with open(f"{store_in(tmp_path)}-shm", "r+b") as index:  # A reset would cut off this mark.
            index.seek(2**15)
            index.write(b"mark")
        agent = make_agent(tmp_path)
        assert agent.get("run").status == "running"
        assert Path(f"{store_in(tmp_path)}-shm").read_bytes().endswith(b"mark")
        with pytest.raises(Conflict, match=f"process {holder.pid}"):
            agent.resume("run")
    assert agent.get("run").status == "stopped"


def zip_within(folder, transaction, has_zipped, may_end):
    database = open_store(store_in(folder)).database
    with getattr(database, transaction)() as db:
        db.execute("SELECT identity FROM store").fetchall()
        zip_folder(folder)
        has_zipped.set()
        assert may_end.wait(100)
        Ledger(folder).add("seen", db.execute("SELECT count(*) FROM inbox").fetchone()[0])


def test_a_writer_that_zips_the_store_in_its_transaction_still_keeps_other_writers_out(tmp_path, monkeypatch):
    make_agent(tmp_path, tools=()).run("Go", run_id="run")
    store, has_zipped, may_end = open_store(store_in(tmp_path)), context.Event(), context.Event()
    with started(zip_within, tmp_path, "writing", has_zipped, may_end) as writer:
        assert has_zipped.wait(100)
        monkeypatch.setattr(connection, "LOCK_TIMEOUT", 0.05)
        with pytest.raises(StoreError, match="locked"):
            store.post("run", "key", Cancelled(at=0, by="me"))
        assert store.database.begin_now(0, check_files=False) is None
        may_end.set()
        assert exit_code(writer) == 0


def test_a_reader_that_zips_the_store_in_its_transaction_keeps_its_view(tmp_path):
    agent, has_zipped, may_end = make_agent(tmp_path, tools=()), context.Event(), context.Event()
    agent.run("Go", run_id="run")
    store = open_store(store_in(tmp_path))
    with started(zip_within, tmp_path, "reading", has_zipped, may_end) as reader:
        assert has_zipped.wait(100)
        for number in range(3):
            store.post("run", str(number), Cancelled(at=0, by="me"))
            store.database.checkpoint()
        may_end.set()
        assert exit_code(reader) == 0
    assert Ledger(tmp_path).of("seen") == [0]


def work_while_opening_every_file(folder, worker):
    connection._CHECKPOINT_BYTES = 2**18
    agent, ledger = make_agent(folder, tools=["pay"]), Ledger(folder)

    def open_and_close():
        while True:
            for file in store_in(folder).parent.rglob("*"):
                with suppress(OSError):
                    file.open("rb").close()

    threading.Thread(target=open_and_close, daemon=True).start()
    for number in itertools.count():
        ledger.add("done", agent.run("Go", run_id=f"{worker}-{number}").id)


@pytest.mark.parametrize("runs", [20, pytest.param(300, marks=pytest.mark.long)])
def test_writers_that_keep_opening_the_files_and_are_killed_lose_no_finished_run(tmp_path, runs):
    ledger = Ledger(tmp_path)
    with ExitStack() as stack:
        workers = [stack.enter_context(started(work_while_opening_every_file, tmp_path, name)) for name in "ab"]
        until(lambda: len({run_id[0] for run_id in ledger.of("done")}) == 2, 100)
        while len(ledger.of("done")) < runs:
            assert run_to_end(look_and_leave, tmp_path) == 0
            assert all(worker.is_alive() for worker in workers)
    store = open_store(store_in(tmp_path))
    assert {run.id for run in store.runs(status="done")} >= set(ledger.of("done"))
    assert store.database.query("PRAGMA integrity_check") == [("ok",)]


def test_the_last_process_to_leave_puts_everything_in_the_one_file(tmp_path):
    make_agent(tmp_path).run("Go", run_id="run")
    open_store(store_in(tmp_path)).database.close()
    assert not list(store_in(tmp_path).parent.glob("*-wal"))
    assert open_store(shutil.copy(store_in(tmp_path), "copy.db")).load("run").state().status == "done"


def replace_with_a_backup(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("VACUUM INTO 'backup.db'")
    os.replace("backup.db", path)


LOSSES = {
    "folder removed": lambda path: shutil.rmtree(path.parent),
    "folder moved": lambda path: path.parent.rename("elsewhere"),
    "file removed": Path.unlink,
    "file replaced": replace_with_a_backup,
    "wal removed": lambda path: os.unlink(f"{path}-wal"),
    "index removed": lambda path: os.unlink(f"{path}-shm"),
}


@pytest.mark.parametrize("tools", [["look_around", "pay"], ["look_around"]], ids=["before an effect", "before the end"])
@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_a_store_that_goes_from_under_a_run_stops_it_and_can_be_opened_afresh(tmp_path, lose, tools):
    agent = make_agent(tmp_path, lambda: lose(store_in(tmp_path)), tools)
    for attempt in (lambda: agent.run("Go", run_id="run"), lambda: agent.run("Next"), lambda: agent.get("run")):
        with pytest.raises(StoreError, match="removed or replaced"):
            attempt()
    assert not Ledger(tmp_path).of("paid")

    assert make_agent(tmp_path).run("Go", run_id="afresh").text == "Done"
    assert run_to_end(check_is_done, tmp_path, "afresh") == 0


def check_is_done(folder, run_id):
    assert make_agent(folder).get(run_id).status == "done"
    assert open_store(store_in(folder)).database.query("PRAGMA integrity_check") == [("ok",)]


def run_and_die(folder):
    make_agent(folder).run("Go", run_id="new")
    die()


@pytest.mark.parametrize("loss", ["folder removed", "file removed"])
def test_a_process_with_a_lost_store_does_no_harm_to_the_new_one_at_that_path(tmp_path, loss):
    make_agent(tmp_path).run("Go")
    lost = open_store(store_in(tmp_path))
    LOSSES[loss](store_in(tmp_path))
    assert run_to_end(run_and_die, tmp_path) == -signal.SIGKILL
    lost.database.close()
    assert run_to_end(check_is_done, tmp_path, "new") == 0


def check_is_alive(folder, token):
    assert open_store(store_in(folder)).process_state(token) == "alive"


def test_a_process_whose_lock_file_was_cleaned_away_shows_itself_again_before_its_next_effect(tmp_path):
    store = open_store(store_in(tmp_path))
    token = store.new_token()
    assert make_agent(tmp_path, lambda: shutil.rmtree(f"{store.location}-holders")).run("Go").text == "Done"
    assert run_to_end(check_is_alive, tmp_path, token) == 0
