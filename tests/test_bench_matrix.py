"""The matrix and the start-up benchmark still run, and their checks can fail. Nothing here judges a time."""

import importlib
import os
import sys
from pathlib import Path

import pytest


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    environment = importlib.import_module("bench.harness").ENVIRONMENT
    # Workers inherit nothing, so they are handed the suite's guard against the network.
    monkeypatch.setitem(environment, "PYTHONPATH", environment["PYTHONPATH"] + os.pathsep + os.environ["PYTHONPATH"])
    return lambda name: importlib.import_module(f"bench.{name}")


def assert_measured(matrix, subject, cells):
    figures = matrix.measure(Path(sys.executable), subject, cells, timeout=500, least_seconds=0)
    assert {name: figure for name, figure in figures.items() if "cpu_ms" not in figure} == {}
    assert len(figures) == 2 * len(cells)


def test_goppi_passes_verification_in_a_few_cells(load):
    matrix = load("matrix.__main__")
    assert_measured(matrix, "goppi", [matrix.Cell("Korean", "stream"), matrix.Cell("large text", "astream")])


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's CPU clock")
def test_goppi_passes_verification_in_every_cell(load):
    matrix = load("matrix.__main__")
    assert_measured(matrix, "goppi", matrix.CELLS)


@pytest.mark.parametrize(
    ("tools", "echo", "result", "lack"),
    [(5, True, True, "some tools"), (6, False, True, "the history"), (6, True, False, "the result")],
)
def test_the_model_refuses_a_request_that_shows_work_left_undone(load, tools, echo, result, lack):
    model, work = load("matrix.model"), load("matrix.cells").FEATURES["thinking"]
    talk = model.Talk("t", work)
    content = talk.reply()["content"]
    answer = {"type": "tool_result", "content": load("matrix.inputs").result(work, 0) if result else "Something else."}
    messages = [{"role": "assistant", "content": content[not echo :]}, {"role": "user", "content": [answer]}]
    with pytest.raises(model.Undone, match=lack):
        talk.check({"tools": [{}] * tools, "messages": messages}, whole=True)


@pytest.mark.parametrize(
    ("own", "peer", "verdict"),
    [
        ((1, 1.2), (2, 2), "met"),
        ((1, 1.2), (2, 1.1), "missed: a peer is ahead"),
        ((1, 1.5), (2, 2), "missed: growth"),
        ((1, 1), (2, None), "missed: peer failed"),
    ],
)
def test_a_cell_is_flagged_for_a_quicker_peer_for_growth_and_for_a_failure(load, own, peer, verdict):
    matrix = load("matrix.__main__")
    cell = matrix.Cell("1 tool", "astream")

    def rounds(figures):
        sizes = zip((1, 10), figures, strict=True)
        return [{f"{cell} x{times}": {"cpu_ms": ms} if ms else {"error": "crashed"} for times, ms in sizes}]

    assert matrix.row(cell, {"goppi": rounds(own), "peer": rounds(peer)})[-1] == verdict


def test_only_peers_near_the_best_are_measured_again(load):
    matrix = load("matrix.__main__")
    cell = matrix.Cell("1 tool", "astream")
    figures = {"goppi": (9, 9), "best": (2, 2), "near when large": (9, 3), "far": (5, 5)}
    first = {name: [{f"{cell} x1": {"cpu_ms": a}, f"{cell} x10": {"cpu_ms": b}}] for name, (a, b) in figures.items()}
    assert [name for name in first if not matrix.contends(name, cell, first)] == ["far"]


@pytest.mark.long
@pytest.mark.timeout(600)
def test_every_command_that_is_timed_succeeds_and_a_failure_is_no_figure(load):
    startup = load("startup")
    with startup.project(30) as measure:
        for words in startup.COMMANDS + startup.OF_EVERY_RUN:
            assert measure(f"goppi {words}")["cpu_ms"] > 0
        with pytest.raises(startup.Failed, match="no run"):
            measure("goppi show nothing")
