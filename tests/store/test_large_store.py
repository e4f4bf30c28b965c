"""The benchmark's store has realistic runs, and no list reads more of a large store than of a small one."""

import runpy
from itertools import islice
from pathlib import Path

import pytest
from handwritten import DECISION, WrittenRun

from goppi.store.locations import open_store
from goppi.store.trees import load_run

ROOT = Path(__file__).parents[2]


@pytest.fixture
def build(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return runpy.run_module("bench.large_store")["build"]


def steps(store, work):
    """Count the steps of SQLite's virtual machine. Unlike a time, the count is the same on every computer."""
    count, db = [], store.database._file.open().reader
    db.set_progress_handler(lambda: count.append(1), 50)
    work(store)
    db.set_progress_handler(None, 0)
    return len(count) + 1


def test_the_built_runs_read_like_real_ones(build):
    store = build("runs.db", 30)
    runs = [load_run(store, run.id) for run in store.runs()]
    assert [run.status for run in runs] == ["done"] * 20 + ["failed"] * 10
    assert sum(spend.cost for spend in store.spending()) == pytest.approx(sum(run.cost for run in runs), abs=1e-6)


def test_ten_times_the_waiting_runs_are_not_more_work_to_find_the_due_ones():
    store = open_store(":memory:")
    WrittenRun(store, "top").end("waiting")
    WrittenRun(store, "low", parent="top").end("waiting")
    store.post("low", "key", DECISION)
    counts = []
    for numbers in range(50), range(50, 500):
        for number in numbers:
            WrittenRun(store, str(number)).end("waiting")
        counts.append(steps(store, lambda s: (s.due_runs(), s.is_due("top"))))
    assert counts[1] <= 2 * counts[0], counts


@pytest.mark.long
def test_ten_times_the_runs_are_not_more_work_to_list_search_or_sum(build):
    small, large = build("small.db", 1_000), build("large.db", 10_000)
    filters = [{}, {"children": True}, {"agent": "rare"}, {"owner": "rare"}, {"owner": "rare", "agent": "support"}]
    filters += [{"status": "failed"}, {"status": "stopped"}, {"text": "ticket"}, {"text": "ticket", "agent": "rare"}]
    works = [lambda store, given=given: list(islice(store.runs(**given), 50)) for given in filters]
    works += [
        lambda s: s.spending(),
        lambda s: s.costliest(10),
        lambda s: s.due_runs(),
        lambda s: s.is_due(next(s.runs()).id),
        lambda s: s.cancelled_runs(),
    ]
    for store in (small, large):
        store.index()
    growth = [steps(large, work) / steps(small, work) for work in works]
    assert max(growth) <= 2, growth
