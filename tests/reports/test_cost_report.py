import logging
import re
import time
from unittest import mock

import pytest
from cli.goppi_shell import assert_one_line

from goppi import Agent, Rates, tool
from goppi.claude.prices import Pricer
from goppi.testing import Reply, call

SYSTEM = "You look after a warehouse. " * 300
VIEWS = ("by_run", "by_day", "by_agent", "by_model", "by_tool")


@tool(effect="read")
def dump(size: int) -> str:
    """Give much."""
    return "word " * size


@pytest.fixture
def team_run(scripted):
    def run(**options):
        scout, _ = scripted([call("dump", size=500), "Found."], name="scout", model="claude-haiku-5-5", tools=[dump])
        script = [call("dump", size=4000), call("scout", task="Look"), "Done."]
        boss, _ = scripted(script, name="boss", system=SYSTEM, tools=[dump, scout.as_tool()])
        return boss.run("재고를 세어 주세요 \x1b[2J", **options)

    return run


def reported(shell, *words):
    report = shell("cost", *words, "--json").json
    for view in VIEWS:
        assert sum(part["cost"] for part in report[view]) == pytest.approx(report["cost"]), view
    return report


def names(parts):
    return [part["name"] for part in parts]


def test_the_parts_of_a_run_add_up_with_each_child_counted_once(shell, team_run):
    run = team_run()
    report = reported(shell, run.id)
    assert report["cost"] == pytest.approx(run.cost)
    assert report["cache_hit_rate"] == run.usage.cache_read / run.usage.prompt
    assert names(report["by_run"]) == [run.id, *run.children]
    assert names(report["by_agent"]) == ["boss", "scout"]
    assert names(report["by_model"]) == ["claude-sonnet-5-6", "claude-haiku-5-5"]
    assert names(report["by_tool"])[0] == "dump"
    assert not report["cost_is_estimate"]


def test_the_store_has_the_sum_of_its_runs_and_maps(shell, team_run, scripted):
    mapped = scripted(lambda request: "OK", name="many")[0].map(["a", "b", "c"])
    runs = [team_run(), team_run(), *mapped]
    report = reported(shell)
    assert report["cost"] == pytest.approx(sum(run.cost for run in runs))
    assert set(names(report["by_run"])) == {runs[0].id, runs[1].id, mapped[0].parent}
    assert names(reported(shell, "--limit", "1")["by_run"])[1:] == ["(other runs)"]
    by_agent = {part["name"]: part["cost"] for part in report["by_agent"]}
    for name in ("boss", "scout", "many"):
        assert reported(shell, "--agent", name)["cost"] == pytest.approx(by_agent[name])


def test_since_leaves_out_the_earlier_days_of_a_run_that_spans_them(shell, scripted, desk):
    agent, _ = scripted([call("refund", amount=1), "Done."], tools=desk, system=SYSTEM)
    now = time.time
    with mock.patch("time.time", lambda: now() - 10 * 86_400):
        run = agent.run("Refund it")
    agent.approve(run.id, run.pending[0].id)
    run = agent.resume(run.id)
    for scope in ([], [run.id]):
        assert len(reported(shell, *scope)["by_day"]) == 2
        assert reported(shell, *scope, "--since", "2d")["cost"] == pytest.approx(run.turns[1].cost)


def test_the_same_tokens_are_priced_on_other_models_minding_the_tier(shell, scripted):
    uncached = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0, "output_tokens": 0}
    script = [Reply(call("dump", size=1), usage=uncached | {"input_tokens": 50_000})]
    agent, _ = scripted([*script, Reply("Done.", usage=uncached | {"input_tokens": 150_000})], tools=[dump])
    run = agent.run("Hello")
    opus, haiku = reported(shell, run.id)["on"]
    assert opus == {"model": "claude-opus-5-6", "least": pytest.approx(0.8), "most": pytest.approx(0.8)}
    assert haiku["least"] == haiku["most"] == pytest.approx(0.005 + 0.075)
    (haiku,) = reported(shell, "--on", "claude-haiku-5-5")["on"]
    assert (haiku["least"], haiku["most"]) == pytest.approx((0.02, 0.1))
    assert re.search(r"claude-haiku-5-5 +~\$0.0200 to ~\$0.1000 +-95% to -75%", shell("cost").out)


def test_the_text_shows_each_view_and_no_control_character(shell, team_run):
    run = team_run()
    out = shell("cost").out
    assert out.startswith(f"Total: ${run.cost:.4f}\nCache: ")
    assert re.findall(r"\n\n(\w+)", out) == ["tool", "model", "agent", "day", "run", "the"]
    assert "재고를" in out
    assert "\x1b" not in out


def test_no_runs_is_no_error_but_bad_input_is(shell, team_run):
    assert shell("cost").out == "Nothing was spent.\n"
    assert reported(shell)["cost"] == 0
    team_run()
    assert shell("cost", "--since", "99999999999w").code == 0
    assert_one_line(shell("cost", "--on", "claude-sonet-5-6"), 2, "No price is known for 'claude-sonet-5-6'")
    assert_one_line(shell("cost", "nothing"), 2, "nothing")
    assert_one_line(shell("cost", "--since", "May"), 2, "not an age")
    assert_one_line(shell("cost", "--store", "missing.db"), 2, "missing.db")


def test_a_reply_from_another_makers_model_is_an_estimate_unless_rates_are_given(shell):
    usage = {"input_tokens": 10}
    assert Pricer("claude-sonnet-5-6").bill(usage, "smollm2-q8_0.gguf").estimated
    assert not Pricer("claude-sonnet-5-6").bill(usage, "claude-sonnet-5-6-20261201").estimated
    assert not Pricer("local", Rates(0, 0)).bill(usage, "smollm2-q8_0.gguf").estimated
    shell.serve(["Hi"])
    run = Agent(model="smollm2").run("Hello")
    assert reported(shell)["cost_is_estimate"]
    assert shell("cost", run.id).out.startswith("Total: ~$")


def test_each_turn_is_logged_with_its_figures_and_without_content(scripted, caplog):
    agent, _ = scripted([["SECRET reply", call("dump", size=3)], "SECRET"], name="stock", tools=[dump])
    with caplog.at_level(logging.INFO, "goppi"):
        run = agent.run("SECRET prompt")
    records = [record for record in caplog.records if hasattr(record, "turn")]
    assert [(r.run_id, r.agent, r.turn, r.stop_reason, r.tool_calls, r.cost, r.output_tokens) for r in records] == [
        (run.id, "stock", turn.number, turn.stop_reason, len(turn.calls), turn.cost, turn.usage.output)
        for turn in run.turns
    ]
    assert not any(word in repr(vars(record)) for record in caplog.records for word in ("SECRET", "word "))
