"""What a prune costs a SQLite file, and what it leaves in it."""

import random
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from format_fixture import FOLDER
from handwritten import WrittenRun, listed

from goppi import Conflict
from goppi.core.entries import Base, StepFinished
from goppi.store.locations import open_store
from goppi.store.sqlite import locks, prune, search


def fill(store, count):
    """Runs that are written side by side, in entries of many sizes, so that SQLite keeps moving their rows."""
    sizes = random.Random(1)
    for first in range(0, count, 20):
        runs = [WrittenRun(store, f"mark{n:04}", prompt=f"mark{n:04} common") for n in range(first, first + 20)]
        for _ in range(8):
            steps = [
                StepFinished(
                    at=2, key="key", name="step", value=f"{run.id} " * sizes.choice([4, 15, 50, 150]), seconds=0
                )
                for run in runs
            ]
            store.append([run.next(step) for run, step in zip(runs, steps, strict=True)])
            for run, step in zip(runs, steps, strict=True):
                run.entries.append(step)
        for run in runs:
            run.end()
    store.index()
    return [f"mark{n:04}" for n in range(count)]


def marks_in_the_files():
    data = b"".join(file.read_bytes() for file in Path().glob("runs.db*") if file.is_file())
    return {mark.decode() for mark in re.findall(rb"mark\d{4}", data)}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(search, "PART_BYTES", 1000)


@pytest.mark.parametrize("has_lasting_locks", [True, False])
def test_no_copy_of_a_row_that_sqlite_had_moved_is_left(small_parts, monkeypatch, has_lasting_locks):
    def unsupported(descriptor, command, request, fcntl=locks._fcntl):
        # Only the test of a new file fails, because the stores of earlier tests may still be closing.
        if request == locks.WHOLE_FILE["free"]:
            raise OSError
        fcntl(descriptor, command, request)

    if not has_lasting_locks:
        monkeypatch.setattr(locks, "_fcntl", unsupported)
    ids = fill(store := open_store("runs.db"), 400)
    doomed = random.Random(2).sample(ids, 200)
    kept = {run_id: store.entries(run_id) for run_id in ids if run_id not in doomed}
    assert sorted(store.prune(run_ids=doomed)) == sorted(doomed)
    assert marks_in_the_files() == set(kept)
    assert {run_id: store.entries(run_id) for run_id in listed(store, text="common")} == kept
    assert store.database.query("PRAGMA integrity_check") == [("ok",)]


def test_a_file_with_auto_vacuum_is_erased_and_stays_whole():
    ids = fill(open_store("runs.db"), 40)
    with closing(sqlite3.connect("runs.db")) as db:
        db.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
    (store := open_store("runs.db")).prune(run_ids=ids[::2])
    assert marks_in_the_files() == set(ids[1::2]) and store.database.query("PRAGMA integrity_check") == [("ok",)]


def test_the_search_index_forgets_a_pruned_word_and_drops_an_empty_part(small_parts):
    store = open_store("runs.db")
    ids = fill(store, 240)
    WrittenRun(store, "last", prompt="xylophon common").end()
    assert listed(store, text="common") == ["last", *reversed(ids)]
    assert len(store.database.query("SELECT * FROM search_parts")) > 3
    store.prune(run_ids=["last", *ids[:200]])
    assert b"lophon" not in Path("runs.db").read_bytes()
    assert len(store.database.query("SELECT * FROM search_parts")) <= 2
    WrittenRun(store, "next", prompt="common").end()
    assert listed(store, text="common") == ["next", *reversed(ids[200:])]


def test_pruning_one_run_leaves_nearly_all_pages_as_they_were(small_parts):
    def pages():
        store.database.with_empty_wal()
        data = Path("runs.db").read_bytes()
        return [data[start : start + 4096] for start in range(0, len(data), 4096)]

    ids = fill(store := open_store("runs.db"), 600)
    store.prune(run_ids=[ids[0]])  # The first prune also clears what all earlier writes left behind.
    before = pages()
    store.prune(run_ids=[ids[300]])
    changed = sum(old != new for old, new in zip(before, pages(), strict=False))
    assert 0 < changed < 40 < len(before) / 20


@pytest.fixture
def one_run_at_a_time(monkeypatch):
    """Gives a list of things to do between a prune's transactions."""
    waiting = []
    pause = prune._let_others_write
    clock = iter(range(10**6))
    monkeypatch.setattr(prune, "_RUNS_PER_STEP", 1)
    monkeypatch.setattr(prune, "_TRANSACTION_SECONDS", 1.5)
    monkeypatch.setattr(prune, "time", type("Time", (), {"monotonic": clock.__next__, "sleep": lambda _: None}))
    monkeypatch.setattr(prune, "_let_others_write", lambda db: (pause(db), waiting and waiting.pop()()))
    return waiting


def test_a_run_that_is_continued_during_a_prune_stays_with_its_history(one_run_at_a_time):
    store = open_store("runs.db")
    WrittenRun(store, "first").end()
    WrittenRun(store, "second", base=Base(run_id="first", length=2)).end()
    WrittenRun(store, "other").end()
    one_run_at_a_time.append(lambda: WrittenRun(store, "third", at=200, base=Base(run_id="second", length=2)))
    assert store.prune(before=100) == ["other"]
    assert len(store.load("third").inherited) == 4


def test_a_named_run_that_is_claimed_during_a_prune_is_reported(one_run_at_a_time):
    store = open_store("runs.db")
    WrittenRun(store, "first").end()
    WrittenRun(store, "second").end()
    one_run_at_a_time.append(lambda: store.claim("first", store.new_token()))
    with pytest.raises(Conflict, match="Run first was not deleted"):
        store.prune(run_ids=["first", "second"])
    assert listed(store) == ["first"]


def test_trees_that_build_on_each_other_go_together(one_run_at_a_time):
    store = open_store("runs.db")
    for root in "ab":
        WrittenRun(store, root).end()
    WrittenRun(store, "a.child", parent="a", base=Base(run_id="b", length=2)).end()
    WrittenRun(store, "b.child", parent="b", base=Base(run_id="a", length=2)).end()
    assert sorted(store.prune(before=100)) == ["a", "a.child", "b", "b.child"]


def test_a_prune_that_was_cut_short_is_erased_by_the_next(one_run_at_a_time):
    def interrupt():
        raise KeyboardInterrupt

    ids = fill(store := open_store("runs.db"), 20)
    one_run_at_a_time.append(interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.prune(before=100)
    assert store.prune(before=0) == []
    assert marks_in_the_files() == set(listed(store)) == set(ids[:-1])


@pytest.mark.parametrize(("secure_delete", "rewrites"), [("OFF", 1), ("ON", 0)])
def test_a_file_of_format_1_is_rewritten_once_and_only_if_it_kept_deleted_bytes(monkeypatch, secure_delete, rewrites):
    with closing(sqlite3.connect("runs.db")) as db:
        db.executescript(f"PRAGMA synchronous = OFF; PRAGMA secure_delete = {secure_delete}")
        db.executescript((FOLDER / "1.sql").read_text(encoding="utf-8"))
        # These rows stand for decisions, whose data is deleted once they are taken.
        for key, size in [("large", 5000), ("small", 5), ("last", 1)]:
            db.execute("INSERT INTO inbox VALUES (NULL, 1, ?, ?, '')", (key, b"mark0001" * size))
        db.executescript("UPDATE inbox SET data = NULL WHERE nonce = ''")
    store, done = open_store("runs.db"), []
    rewrite = store.database.rewrite
    monkeypatch.setattr(prune, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(store.database, "rewrite", lambda: done.append(rewrite()))
    store.prune(run_ids=["waiting"])
    assert not marks_in_the_files() and "환불".encode() not in Path("runs.db").read_bytes()
    store.prune(run_ids=["long"])
    assert len(done) == rewrites
