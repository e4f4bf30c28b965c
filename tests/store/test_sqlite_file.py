"""The SQLite file: which ones are refused, who can read it, how it is upgraded, and what prune leaves in it."""

import asyncio
import os
import shutil
import sqlite3
import stat
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest

from goppi import NotFound, SetupError, StoreError
from goppi.store.locations import open_store
from goppi.store.sqlite import connection, schema
from goppi.store.sqlite.store import SqliteStore
from goppi.store.trees import load_run
from goppi.testing import call


def contents(folder="."):
    """This leaves out the WAL's index, because it has no data and every reader writes to it."""
    files = [file for file in Path(folder).rglob("*") if file.is_file() and not file.name.endswith("-shm")]
    return {file.name: file.read_bytes() for file in files}


def execute(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def crashed(path, script):
    """The files as they would be if their writer had died after `script`."""
    with closing(sqlite3.connect(live := path.with_name("live"))) as db:
        db.executescript(script)
        for file in list(path.parent.glob("live*")):
            shutil.copy(file, str(file).replace(str(live), str(path)))
    live.unlink()


OURS = f"PRAGMA application_id = {schema.APPLICATION_ID};"
WAL = "PRAGMA journal_mode = WAL;"
SPILL = "CREATE TABLE t (x); PRAGMA cache_size = 1; BEGIN; INSERT INTO t VALUES (randomblob(300000));"
REFUSED = {
    "newer": (lambda path: execute(path, f"{WAL}{OURS} PRAGMA user_version = 99"), "newer goppi .format 99"),
    "newer in its WAL": (lambda path: crashed(path, f"{WAL}{OURS} PRAGMA user_version = 99"), "newer goppi"),
    "foreign": (lambda path: execute(path, "CREATE TABLE runs (x)"), "other program"),
    "foreign and empty": (lambda path: execute(path, "PRAGMA application_id = 1"), "other program"),
    "foreign WAL mode": (lambda path: execute(path, f"{WAL} CREATE TABLE t (x)"), "other program"),
    "foreign in its WAL": (lambda path: crashed(path, f"{WAL} CREATE TABLE t (x)"), "other program"),
    "foreign hot journal": (lambda path: crashed(path, SPILL), "other program"),
    "text": (lambda path: path.write_text("메모\n" * 999, encoding="utf-8"), "not a database"),
    "short text": (lambda path: path.write_bytes(b"{}\n"), "not a database"),
    "one byte": (lambda path: path.write_bytes(b"\n"), "not a database"),
    "folder": (Path.mkdir, "not a database"),
    "pipe": (os.mkfifo, "not a database"),
}


@pytest.mark.parametrize(("make", "why"), REFUSED.values(), ids=REFUSED)
def test_a_file_that_is_not_ours_is_refused_untouched(tmp_path, scripted, make, why):
    make(path := tmp_path / "given.db")
    before = contents()
    agent, _ = scripted([], store=path)
    with pytest.raises(StoreError, match=why) as caught:
        agent.run("Hi")
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)
    assert contents() == before
    assert not (tmp_path / "given.db-holders").exists()


@pytest.mark.parametrize("location", ["a\0b", "~no-such-user/runs.db", "mysql://user:secret@localhost/db"])
def test_an_impossible_location_is_a_clear_error(location):
    with pytest.raises(SetupError, match="store") as caught:
        open_store(location)
    assert "secret" not in str(caught.value) and not contents()


def test_a_store_below_a_file_is_a_clear_error():
    Path("file").touch()
    with pytest.raises(StoreError, match=r"Cannot open the store .*GOPPI_STORE"):
        open_store("file/runs.db")


def test_only_looking_creates_no_store():
    with pytest.raises(NotFound, match="no store"):
        open_store(create=False)
    assert not os.listdir()


def test_the_default_store_is_private_and_ignored_by_git(scripted):
    umask = os.umask(0)
    try:
        agent, _ = scripted(["Hello"])
        agent.run("Hi")
    finally:
        os.umask(umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [Path(".goppi"), *Path(".goppi").glob("runs*")]}
    assert modes == {".goppi": 0o700, "runs.db-holders": 0o700} | {
        f"runs.db{end}": 0o600 for end in ("", "-wal", "-shm")
    }
    subprocess.run(["git", "init", "-q"], check=True)
    assert subprocess.check_output(["git", "status", "--porcelain", "-uall"]) == b""


@pytest.mark.parametrize(("found", "left"), [("", "*\n"), ("runs*\n", "runs*\n")])
def test_a_gitignore_is_mended_only_if_a_crash_left_it_empty(found, left):
    Path(".goppi").mkdir()
    Path(".goppi/.gitignore").write_text(found)
    open_store()
    assert Path(".goppi/.gitignore").read_text() == left


@pytest.mark.parametrize(
    "name", ["my runs.db", "기록/실행.db", "a?mode=memory", "a#b/c#d", "100%25.db", "file:x", "it's"]
)
def test_a_path_is_taken_as_it_is_written(tmp_path, scripted, desk, name):
    agent, _ = scripted([call("get_ticket", ticket_id="T-1"), "Hello"], store=name, tools=desk)
    stranger, claimed = None, []

    def look(event):
        nonlocal stranger
        if event.type == "turn" and not stranger:
            stranger = SqliteStore(tmp_path / name)  # As another process would, it sees the holder by its file.
            claimed.append(stranger.load("run").is_claimed)

    asyncio.run(agent.arun("Hi", run_id="run", on_event=look))
    assert claimed == [True] and load_run(stranger, "run").text == "Hello"
    path = tmp_path / name
    assert sorted(os.listdir(path.parent)) == [path.name + end for end in ("", "-holders", "-shm", "-wal")]


def test_a_link_leads_to_the_same_store():
    store = open_store("real.db")
    Path("link.db").symlink_to("real.db")
    assert open_store("link.db") is store


def test_a_store_that_was_deleted_is_made_anew(scripted):
    agent, _ = scripted(["Hello"])
    agent.run("Hi")
    shutil.rmtree(".goppi")
    assert list(open_store().runs()) == []


def test_a_damaged_entry_is_a_clear_error(scripted):
    agent, _ = scripted(lambda request: "Hello", store="runs.db")
    run = agent.run("Hi")
    execute("runs.db", """UPDATE entries SET data = CAST('{"type": "novel"}' AS BLOB)""")
    with pytest.raises(StoreError, match="damaged, or from a newer goppi") as caught:
        agent.get(run.id)
    later = agent.run("Hi")
    assert caught.traceback and agent.get(later.id).text == "Hello"  # Keeping the error does not keep an old view.
    assert [found.id for found in open_store("runs.db").runs(text="Hi")] == [later.id]


@pytest.fixture
def older(tmp_path, scripted):
    """A store with one run, which the test is about to make outdated."""
    agent, _ = scripted(["Hello"], store="current.db")
    agent.run("Hi", run_id="run")
    execute("current.db", "VACUUM INTO 'older.db'")
    return tmp_path / "older.db"


def query(path, sql):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchall()


def test_migrations_run_once_and_in_order_however_many_open_the_file(older, monkeypatch):
    later = [["ALTER TABLE runs ADD n DEFAULT 1"], ["UPDATE runs SET n = n + 1"]]
    monkeypatch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS + later)
    stores, ready = [], threading.Barrier(6)

    def open_it():
        ready.wait()
        stores.append(SqliteStore(older))

    threads = [threading.Thread(target=open_it) for _ in range(ready.parties)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert [load_run(store, "run").text for store in stores] == ["Hello"] * 6
    assert query(older, "SELECT n, user_version FROM runs, pragma_user_version") == [(2, len(schema.MIGRATIONS))]


def test_a_migration_that_fails_leaves_the_older_format_whole(older, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ["DELETE FROM entries"], ["DROP TABLE missing"]])
        with pytest.raises(StoreError, match="no such table"):
            open_store(older)
    assert load_run(open_store(older), "run").text == "Hello"


@pytest.fixture
def with_secrets(scripted, desk):
    """Runs that hold SECRET in every place where text is stored, among runs that do not."""

    def script(request):
        return [request.prompt * 900, call("refund", amount=1)]

    for number in range(12):
        word = "SECRET" if number % 2 else "public"
        agent, _ = scripted(script, store="runs.db", tools=desk, system=word)
        run = agent.run(word, run_id=f"{word}{number}", owner=word)
        open_store("runs.db").index()
        agent.deny(run.id, run.pending[0].id, word)
    assert holding_secrets()
    return open_store("runs.db"), [f"SECRET{number}" for number in range(1, 12, 2)]


def holding_secrets():
    return subprocess.run(["grep", "-rli", "SECRET", "."], capture_output=True, check=False).stdout.split()


def test_prune_erases_a_run_from_every_byte_of_the_files(with_secrets):
    store, secret_runs = with_secrets
    store.prune(run_ids=secret_runs)
    assert not holding_secrets()
    assert [load_run(store, run.id).partial_text for run in store.runs()] == ["public" * 900] * 6


def test_prune_says_when_a_reader_keeps_it_from_erasing_and_the_next_one_erases(with_secrets, monkeypatch):
    store, secret_runs = with_secrets
    with closing(sqlite3.connect("runs.db")) as reader, monkeypatch.context() as patch:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        patch.setattr(connection, "LOCK_TIMEOUT", 0.05)
        with pytest.raises(StoreError, match=r"keeps reading.*until the next prune"):
            store.prune(run_ids=secret_runs)
    assert holding_secrets()
    assert store.prune(before=0) == []
    assert not holding_secrets()


def test_the_wal_stays_small_however_much_is_written(scripted, monkeypatch):
    monkeypatch.setattr(connection, "_CHECKPOINT_BYTES", 2**18)
    agent, _ = scripted(lambda request: "x" * 20_000, store="runs.db")
    for _ in range(100):
        agent.run("Hi")
    assert os.path.getsize("runs.db-wal") < 2**20 < os.path.getsize("runs.db")
