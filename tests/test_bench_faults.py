"""The table of faults still runs, and a failure of its own is no library's verdict."""

import importlib
import sys
from pathlib import Path


def test_goppi_handles_faults_and_a_worker_that_cannot_start_is_not_judged(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    faults, python = importlib.import_module("bench.faults"), Path(sys.executable)

    column, _ = faults.measure(python, "goppi", ["cut_call", "loop", "killed"], timeout=100)
    assert [outcome.verdict.mark for (outcome,) in column.values()] == [faults.GOOD] * 3
    assert faults.cell(column["killed"]) == "✓ resumes; one refund"

    monkeypatch.setitem(faults.LIBRARIES, "absent", ("Absent", []))
    column, _ = faults.measure(python, "absent", ["loop"], timeout=100)
    assert faults.cell(column["loop"]).startswith("HARNESS FAILED")
