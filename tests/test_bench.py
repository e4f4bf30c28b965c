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
    for name in ("resume", "scaling", "teams"):
        importlib.import_module(f"bench.{name}")
    environment = importlib.import_module("bench.speed").harness.ENVIRONMENT
    # Workers inherit nothing, so they are handed the suite's guard against the network.
    monkeypatch.setitem(environment, "PYTHONPATH", environment["PYTHONPATH"] + os.pathsep + os.environ["PYTHONPATH"])
    return sys.modules["bench"]


def test_goppi_does_all_the_work_that_the_benchmark_verifies(bench):
    load = bench.speed.Workload(turns=3, runs=2, calls=2, delays=(0.001, 0.001))
    assert bench.speed.measure(PYTHON, "goppi", load, timeout=100)["parallel"]


def test_a_run_resumed_in_another_process_passes_verification(bench):
    assert bench.resume.measure(PYTHON, turns=4, timeout=100).keys() == {"wall_ms", "cpu_ms"}


@pytest.mark.parametrize(("name", "requests"), [("600 KB", 11), ("300 tools", 7), ("slow tools", 10)])
def test_the_bill_includes_each_search_and_renewal(bench, name, requests):
    result = bench.bill.measure(PYTHON, "goppi", bench.tasks.TASKS[name], timeout=100)
    assert result["requests"] == requests and result["usd"] > 0


def test_the_ideal_bill_writes_each_token_once(bench):
    task = bench.tasks.Task((), system_tokens=100_000, runs=2)
    dollars = (100_000 * (2.5 + 0.1) + 2 * 300 * 10) / 1e6
    assert bench.bill.measure(PYTHON, "ideal", task, timeout=100)["usd"] == pytest.approx(dollars, rel=0.001)


def test_the_team_benchmarks_do_their_work(bench):
    teams = bench.teams
    assert teams.children(PYTHON, timeout=100, seconds=0.001).keys() >= set(teams.COLUMNS["children"])
    assert teams.limited(PYTHON, "goppi", teams.LIMITS["requests"], timeout=100, runs=10)["finished"] == 10
    result = teams.memory(PYTHON, timeout=100, few=3)
    assert 0 < result["10k_aside_mb"] < result["10k_mb"]


@pytest.mark.parametrize("workload", ["tools", "memory"])
def test_the_scaling_benchmark_finds_what_it_searches_for(bench, workload):
    assert bench.scaling.measure(PYTHON, workload, 50, timeout=100).keys() == set(bench.scaling.WORKLOADS[workload][1])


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
    assert verdicts == [("5.00", "met"), ("1.500", "missed"), ("FAILED", "missed")]
