import asyncio
import random
from pathlib import Path

import pytest

from goppi import tool
from goppi.evals.evaluation import evaluate
from goppi.evals.gate import Figures, Gate, PassRate, chance_of_drop, load_baseline, wilson
from goppi.evals.report import Trial, list_evals, load_report
from goppi.store.locations import open_store
from goppi.testing import Fault, call
from goppi.testing.usage import PromptCache

USUAL = {"turns": 10, "tool_calls": 0, "tokens": 1000, "cost": 0.01}


def trials(passes, count, **measures):
    return [Trial(measures=USUAL | measures, failures=["wrong"] * (n >= passes)) for n in range(count)]


def judge(then, now):
    baseline = then and {name: Figures.of(its) for name, its in then.items()}
    return Gate(baseline, 20).judge("", "", None, now)


def suite(count):
    lines = [f"- {{name: c{n}, prompt: p{n}, expect: {{contains: OK}}}}\n" for n in range(count)]
    Path("cases.yaml").write_text("".join(lines), encoding="utf-8")
    return "cases.yaml"


def test_the_statistics_give_the_textbook_figures():
    assert (wilson(8, 10), wilson(0, 10), wilson(10, 10)) == ((0.4902, 0.9433), (0, 0.2775), (0.7225, 1))
    assert chance_of_drop(PassRate(4, 4), PassRate(0, 4)) == pytest.approx(
        1 / 70
    )  # This is Fisher's example of the lady tasting tea.
    assert chance_of_drop(PassRate(3, 4), PassRate(1, 4)) == pytest.approx(17 / 70)
    assert chance_of_drop(PassRate(5, 10), PassRate(10, 10)) == 1


@pytest.mark.parametrize(
    ("then", "now", "passed"),
    [
        (None, (9, 10), False),
        ((1, 1), (0, 1), False),
        ((1, 1), (9, 10), False),
        ((8, 10), (0, 1), False),
        ((10, 10), (9, 10), True),
        ((8, 10), (6, 10), True),
        ((10, 10), (6, 10), False),
        ((1, 5), (0, 5), False),
    ],
)
def test_a_failure_is_noise_only_if_enough_trials_say_so(then, now, passed):
    assert judge(then and {"a": trials(*then)}, {"a": trials(*now)}).passed == passed


def test_a_trial_that_broke_is_never_noise():
    now = [*trials(9, 9), Trial(failures=["cap"], broken=True)]
    assert not judge({"a": trials(10, 10)}, {"a": now}).passed


def test_a_small_drop_in_every_case_is_a_regression_of_the_suite():
    result = judge({name: trials(5, 5) for name in "abcdef"}, {name: trials(4, 5) for name in "abcdef"})
    assert all(case.passed for case in result.cases) and not result.passed
    assert result.problems == ["over all cases, the pass rate fell from 30/30 to 24/30"]


def test_an_unchanged_but_unsteady_suite_is_rarely_called_a_regression_and_a_worse_one_is():
    dice = random.Random(0)

    def sample(rate):
        return {str(name): trials(sum(dice.random() < rate for _ in range(10)), 10) for name in range(10)}

    assert sum(not judge(sample(0.85), sample(0.85)).passed for _ in range(60)) <= 6
    assert sum(not judge(sample(0.85), sample(0.55)).passed for _ in range(20)) >= 19


@pytest.mark.parametrize(
    ("measures", "problem"),
    [
        ({"turns": 12, "tokens": 10}, None),
        ({"turns": 13}, "turns grew from 10 to 13 (+30%; the tolerance is 20%)"),
        ({"tool_calls": 1}, "tool calls grew from 0 to 1 (the tolerance is 20%)"),
        ({"tokens": 3000}, "tokens grew from 1,000 to 3,000 (+200%; the tolerance is 20%)"),
        ({"cost": 0.02}, "cost grew from $0.0100 to $0.0200 (+100%; the tolerance is 20%)"),
    ],
)
def test_growth_past_the_tolerance_names_its_measure(measures, problem):
    assert judge({"a": trials(1, 1)}, {"a": trials(1, 1, **measures)}).cases[0].problems == [problem] * bool(problem)


def test_growth_within_the_variation_of_repeats_is_ignored():
    def scattered(*turns):
        return {"a": [trial for count in turns for trial in trials(1, 1, turns=count)]}

    assert judge(scattered(2, 8, 2, 8, 2, 8), scattered(8, 8, 8, 8, 2, 8)).passed
    assert not judge(scattered(5, 5, 4, 6, 5, 5), scattered(7, 7, 8, 6, 7, 7)).passed


def test_the_cost_that_is_compared_does_not_depend_on_a_warm_cache(scripted):
    agent, model = scripted(lambda _: "OK", system="Follow the policy. " * 2000)
    cold, warm = evaluate(agent, suite(1)), evaluate(agent, suite(1))
    assert cold.spent > 5 * warm.spent and cold.spent + warm.spent == pytest.approx(model.bill)
    assert cold.settings[0].cost == pytest.approx(warm.settings[0].cost) == pytest.approx(cold.spent)


def test_an_update_keeps_cases_that_were_left_out_drops_deleted_ones_and_takes_no_failure(scripted):
    agent, _ = scripted(lambda request: "no" if request.prompt == "p3" else "OK")
    options = {"baseline": "new/baseline.json", "update": True}
    assert evaluate(agent, suite(3), **options).passed
    assert evaluate(agent, suite(2), only=["c1"], **options).passed
    assert not evaluate(agent, suite(4), only=["c3"], **options).passed
    assert list(load_baseline(Path("new/baseline.json"))) == ["c0", "c1"]
    cases = evaluate(agent, suite(3), baseline="new/baseline.json").settings[0].cases
    assert [case.problems for case in cases] == [[], [], ["it is not in the baseline; add it with --update"]]


def test_an_update_makes_a_first_baseline_and_accepts_growth_though_another_case_fails(scripted):
    def gate(answers, **options):
        agent, _ = scripted(lambda request: answers[int(request.prompt[1])])
        return evaluate(agent, suite(2), baseline="b.json", **options).settings[0].cases

    assert [case.passed for case in gate(["OK", "no"], update=True)] == [True, False]
    assert list(load_baseline(Path("b.json"))) == ["c0"]
    gate(["OK", "OK"], update=True)
    before, longer = load_baseline(Path("b.json")), ["OK " * 500, "no " * 500]
    grown = gate(longer)[0]
    assert grown.problems[-1].startswith("cost grew") and "--update" in grown.notes[0]
    accepted, wrong = gate(longer, update=True)
    assert accepted.passed and accepted.notes == [f"accepted: {problem}" for problem in grown.problems]
    assert not wrong.passed and load_baseline(Path("b.json"))["c1"] == before["c1"]
    assert all(case.passed for case in gate([longer[0], "OK"]))


def test_an_update_takes_an_unsteady_case_only_with_enough_repeats_and_says_what_it_was():
    def update(passes, count):
        return Gate({"a": Figures.of(trials(10, 10))}, 20, update=True).judge(
            "", "", None, {"a": trials(passes, count)}
        )

    assert [update(*rate).passed for rate in ((2, 3), (0, 10), (3, 10))] == [False, False, True]
    assert update(3, 10).cases[0].notes[0] == "it is unsteady: 3/10, and 10/10 in the baseline"


def test_a_broken_attempt_or_a_dropped_cache_entry_is_no_growth(scripted):
    @tool(effect="read")
    def look() -> str:
        model.cache = PromptCache() if model.request_count > 2 else model.cache
        return "seen"

    script = [call("look"), "OK", Fault.cut(), call("look"), "OK"]
    agent, model = scripted(script, system="Follow the policy. " * 2000, tools=[look])
    calm, rough = (evaluate(agent, suite(1)).settings[0].cases[0] for _ in range(2))
    run = agent.get(rough.trials[0].run_id)
    assert run.broken_attempts[0].cost and run.turns[1].cache_miss
    assert rough.measures == pytest.approx(calm.measures)


def test_an_eval_is_one_stored_run_with_its_report_and_never_reuses_another(scripted):
    agent, model = scripted(lambda request: "OK" if model.request_count <= 4 else "no")
    first, second = evaluate(agent, suite(2), repeat=2), evaluate(agent, suite(2), repeat=2)
    store = open_store()
    assert [(run.id, run.status) for run in store.runs()] == [(second.id, "failed"), (first.id, "done")]
    assert [load_report(store, run.id) for run in list_evals(store)] == [second, first]
    assert (model.request_count, len(agent.get(first.id).children)) == (8, 4)


def test_cases_run_at_once_but_no_more_than_asked(scripted):
    running, most, together = 0, 0, asyncio.Barrier(3)

    @tool(effect="read")
    async def meet() -> str:
        nonlocal running, most
        most = max(most, running := running + 1)
        await together.wait()
        running -= 1
        return "met"

    agent, _ = scripted(lambda request: "OK" if request.results else call("meet"), tools=[meet])
    assert evaluate(agent, suite(6), concurrency=3).passed and most == 3


def test_one_cap_covers_all_cases(scripted):
    agent, model = scripted(lambda _: "OK " * 200, max_tokens=500)
    report = evaluate(agent, suite(20), usd=0.01)
    assert 0 < report.settings[0].passes < 20 and not report.passed
    assert report.spent == pytest.approx(model.bill) and model.bill <= 0.01
