import time

import pytest
from sample_runs import SYSTEM, TOOLS, blow_up, store

from goppi import Limits, RunError, tool
from goppi.core.entries import Asked
from goppi.core.errors import NotFound
from goppi.reports.compare import compare, diff
from goppi.reports.trace import findings, request_at, request_of, trace_of
from goppi.testing import Fault, ScriptedModel, call
from goppi.viewer import charts


class Recording(ScriptedModel):
    def __init__(self, script):
        super().__init__(script)
        self.received = []

    def respond(self, data, headers):
        self.received.append((data, headers.get("anthropic-beta", "")))
        return super().respond(data, headers)


def traced(run_id):
    return trace_of(store(), store().load(run_id))


def rebuilt(*run_ids):
    journals = [store().load(run_id) for run_id in run_ids]
    return [
        tuple(request_at(store(), stored, position))
        for stored in journals
        for position, entry in enumerate(stored.entries)
        if isinstance(entry, Asked)
    ]


@pytest.mark.parametrize("http", [False, True])
def test_every_request_is_rebuilt_byte_for_byte(scripted, http):
    script = [
        [call("echo", text="가", times=90_000), call("logs", lines=2)],
        Fault.cut(),
        call("pay", to="김"),
        "So far",
        "Paid.",
        "Next.",
        "Forked.",
    ]
    limits = Limits(turns=2, tokens=50_000)
    agent, model = scripted(Recording(script), http=http, system=SYSTEM, tools=TOOLS, limits=limits)
    run = agent.run("환불", context="오늘은 월요일. " * 200)
    agent.approve(run.id, run.pending[0].id)
    with pytest.raises(RunError):
        agent.resume(run.id)
    agent.resume(run.id, limits=Limits(turns=9, tokens=60_000))
    later = agent.replace(system="Another prefix").run("And now?", after=run.id)
    fork = agent.fork(run.id, 1, "Try again")
    assert rebuilt(run.id, later.id, fork.id) == model.received
    assert request_of(store(), traced(run.id), 2) == model.received[2]
    with pytest.raises(NotFound, match="no turn 9"):
        request_of(store(), traced(run.id), 9)


@pytest.mark.parametrize("first_party", [True, False])
def test_requests_are_rebuilt_across_compactions_and_for_other_servers(scripted, first_party):
    steps = iter([*(call("logs", lines=700 + turn) for turn in range(8)), "Done."])
    model = Recording(lambda request: "The story so far." if request.wants_summary else next(steps))
    model.first_party = first_party
    agent, _ = scripted(model, system=SYSTEM, tools=TOOLS, compact_at=20_000)
    run = agent.run("Read")
    assert run.compactions and rebuilt(run.id) == model.received
    compactions = [incident for incident in traced(run.id).incidents if incident.kind == "compaction"]
    assert [incident.cost for incident in compactions] == [entry.cost for entry in run.compactions]
    assert all(incident.body for incident in compactions)


def test_a_blow_up_is_found_with_its_cause_and_steady_growth_is_not(shop):
    blown, costliest = findings(traced(shop(blow_up()).run("Go").id))
    assert (blown.kind, blown.turn, costliest.kind, costliest.turn) == ("blow-up", 5, "costliest", 5)
    assert "the result of logs in turn 4" in blown.text
    steady = shop(
        [*(call("logs", lines=300 + turn) for turn in range(6)), "Done."], name="steady", system=SYSTEM * 3
    ).run("Go")
    assert [finding.kind for finding in findings(traced(steady.id))] == ["costliest"]


def test_a_spike_survives_in_the_chart_of_a_long_run(shop, monkeypatch):
    monkeypatch.setattr(charts, "_MAX_BARS", 5)
    trace = traced(shop(blow_up(turns=20, at=9)).run("Go").id)
    chart = charts.token_chart(trace.run.turns, findings(trace))
    assert (len(chart.bars), chart.turns_a_bar) == (5, 4)
    assert [bar.column.key for bar in chart.bars if bar.column.flag] == [10]


def test_the_timeline_leaves_out_the_wait_for_a_person(shop, monkeypatch):
    @tool(effect="read")
    def slow() -> str:
        """Take a while."""
        time.sleep(0.02)
        return "ok"

    agent = shop([call("slow"), Fault.status(529), call("pay", to="A"), "Done."], tools=[slow, *TOOLS])
    run, now = agent.run("Go"), time.time
    monkeypatch.setattr(time, "time", lambda: now() + 86_400)
    agent.approve(run.id, run.pending[0].id)
    trace = traced(agent.resume(run.id).id)
    assert [(interval.name, interval.turn) for interval in trace.intervals] == [
        *[("model", 1), ("slow", 1), ("broken attempts", 2), ("model", 2), ("pay", 2), ("model", 3)]
    ]
    assert trace.intervals[1].seconds >= 0.02
    assert trace.intervals[3].start <= trace.pauses[0] <= trace.intervals[5].start + 1 < 86_400
    assert [incident.kind for incident in trace.incidents] == ["broken attempt", "paused", "resumed"]


@pytest.mark.parametrize(
    ("second", "difference", "changed"),
    [
        (["In other words", call("echo", times=1, text="a")], None, None),
        (call("logs", lines=1), "the tools called", "+logs"),
        (call("echo", text="나", times=1), "the arguments", '+  "text": "나",'),
    ],
)
def test_runs_part_where_they_first_do_something_different(shop, second, difference, changed):
    left = shop([call("logs", lines=2), call("echo", text="a", times=1), "Done."]).run("Go")
    right = shop([call("logs", lines=2), second, "Done."], system="Be brief.").run("Go")
    found = compare(store(), store().load(left.id), store().load(right.id))
    assert list(found.given) == ["system prompt"] and "+Be brief." in found.given["system prompt"]
    assert (found.parting, found.pairs[1].difference) == (difference and 1, difference)
    assert changed in found.parting_diff if changed else found.pairs[1].worded_differently


def test_a_fork_lines_up_with_its_source(shop):
    agent = shop([call("logs", lines=1), call("logs", lines=2), "Yes.", "No."])
    source = agent.run("Go")
    found = compare(store(), store().load(source.id), store().load(agent.fork(source.id, 2).id))
    assert (found.parting, found.pairs[2].difference, found.parting_diff) == (2, "the answer", ["-Yes.", "+No."])


def test_a_diff_finds_a_change_far_down_a_long_text():
    lines = [f"line {number}" for number in range(50_000)]
    found = diff("\n".join(lines), "\n".join([*lines[:40_000], "new", *lines[40_001:]]))
    assert found[:4] == [" line 39998", " line 39999", "-line 40000", "+new"]
