"""The benchmarks still run, and their checks can fail. Nothing here judges a time."""

import importlib
import os
import sys
from pathlib import Path

import pytest

PYTHON = Path(sys.executable)


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    importlib.import_module("bench.resume")
    environment = importlib.import_module("bench.speed").harness.ENVIRONMENT
    # Workers inherit nothing, so they are handed the suite's guard against the network.
    monkeypatch.setitem(environment, "PYTHONPATH", environment["PYTHONPATH"] + os.pathsep + os.environ["PYTHONPATH"])
    return sys.modules["bench"]


def test_goppi_does_all_the_work_that_the_benchmark_verifies(bench):
    load = bench.speed.Workload(turns=3, runs=2, calls=2, delays=(0.001, 0.001))
    assert bench.speed.measure(PYTHON, "goppi", load, timeout=100)["parallel"]


def test_a_run_resumed_in_another_process_passes_verification(bench):
    assert bench.resume.measure(PYTHON, turns=4, timeout=100).keys() == {"wall_ms", "cpu_ms"}


def test_verification_refuses_work_that_was_not_done(bench):
    with bench.harness.serve() as server:
        pass
    with pytest.raises(bench.harness.Failed, match="incomplete history, tool calls, streaming mode, text deltas"):
        bench.harness.verify([bench.interface.Plan(1, 2)], {"calls": [], "characters": 0}, server.report, stream=True)


def test_targets_are_judged_on_medians_and_a_failed_round_misses(bench):
    def rounds(*figures):
        return [{"cpu_ms": figure} if figure else {"error": "crashed"} for figure in figures]

    runner, loop = bench.speed.RUNNER, bench.speed.LOOP
    results = {
        "a_sse": {"goppi": rounds(2, 1, 9), runner: rounds(10, 10, 10), loop: rounds(3, 3, 90)},
        "b_sse": {"goppi": rounds(1, 1, None), runner: rounds(10, 10, 10)},
    }
    verdicts = [(value, verdict) for _, value, _, _, verdict in bench.speed.targets(results)]
    assert verdicts == [("5.00", "met"), ("1.50", "missed"), ("FAILED", "missed")]
