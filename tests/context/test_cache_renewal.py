import asyncio

import pytest
from long_runs import SYSTEM, assert_billed, assert_written_once, filler, markers
from pydantic import BaseModel

from goppi import Limits, RunError, tool
from goppi.claude.rate_limits import pacer_for
from goppi.testing import Fault, ScriptedModel, call

MINUTE = 60


class Verdict(BaseModel):
    ok: bool


@pytest.fixture
def build(clock):
    @tool(timeout=None)
    def build(number: int, minutes: float = 12) -> str:
        """Run a build."""
        clock.sleep(minutes * MINUTE)
        return f"build {number} passed"

    return build


def builds(count, minutes=12, answer="done"):
    return [*(call("build", number=number, minutes=minutes) for number in range(count)), answer]


def renewals(model):
    return [request for request in model.requests if request.is_renewal]


@pytest.mark.parametrize("http", [False, True])
def test_slow_tools_do_not_cost_the_history_again(scripted, build, http):
    agent, model = scripted(builds(3), tools=[build], http=http)
    run = agent.run(filler(60_000))
    assert_written_once(run)
    assert len(run.renewals) == len(renewals(model)) == 6
    assert run.cost < 0.5 * (4 * 60_000 * 2.5 / 1e6)
    assert agent.get(run.id).cost == run.cost
    assert_billed(model, run)


def test_a_renewal_is_the_last_request_without_a_reply(scripted, build):
    agent, model = scripted(builds(1, 5), system=SYSTEM, tools=[build], effort="high", limits=Limits(tokens=50_000))
    agent.run("Build")
    first, renewal, _ = model.requests
    kept = {name: value for name, value in first.body.items() if name not in ("stream", "diagnostics")}
    assert renewal.body == kept | {"max_tokens": 0} and renewal.betas == first.betas


@pytest.mark.parametrize(("system", "minutes"), [(SYSTEM, 4), ("Too short to cache.", 12)])
def test_nothing_is_renewed_for_a_quick_tool_or_an_uncached_prompt(scripted, build, system, minutes):
    agent, model = scripted(builds(2, minutes), system=system, tools=[build])
    agent.run("Build")
    assert not renewals(model)


def test_a_parent_is_kept_alive_while_its_child_works(scripted, build):
    child, below = scripted(builds(1), name="builder", system=filler(900), tools=[build])
    agent, model = scripted([call("builder", task="Build"), "done"], system=SYSTEM, tools=[child.as_tool()])
    run = agent.run("Delegate")
    assert_written_once(run)
    assert len(renewals(model)) == len(renewals(below)) == 2
    assert run.cost == pytest.approx(model.bill + below.bill)


def test_renewing_stops_once_it_has_cost_as_much_as_a_rewrite(scripted, build):
    agent, model = scripted(builds(1, 10 * 60), system=SYSTEM, tools=[build])
    run = agent.run("Build")
    assert 0.9 < sum(renewal.cost for renewal in run.renewals) / run.turns[0].cost <= 1
    assert run.turns[1].cache_miss.startswith("the entry expired")
    assert_billed(model, run)


def test_renewals_stay_within_the_cap(scripted, build):
    agent, model = scripted(builds(3, 100)[:2], tools=[build], limits=Limits(usd=0.29), max_tokens=1_000)
    with pytest.raises(RunError) as stop:
        agent.run("가" * 35_000)
    assert stop.value.run.reason == "usd" and 22 < len(renewals(model)) < 44 and model.bill <= 0.29
    assert_billed(model, stop.value.run)


class Flaky(ScriptedModel):
    """Its first renewal meets `fault`."""

    fault = None

    def _next_step(self, request):
        fault, self.fault = (self.fault, None) if request.is_renewal else (None, self.fault)
        return fault or super()._next_step(request)


@pytest.mark.parametrize(("status", "survives"), [(529, True), (400, False)])
def test_a_failed_renewal_is_tried_again_if_that_can_help_and_never_fails_the_run(scripted, build, status, survives):
    model = Flaky(builds(1))
    model.fault = Fault.status(status)
    run = scripted(model, system=SYSTEM, tools=[build])[0].run("Build")
    assert run.text == "done" and (run.turns[1].usage.cache_read > 5_000) == survives
    assert_billed(model, run)


def test_a_renewal_under_way_when_the_tool_ends_is_finished_and_counted(scripted, build, clock):
    agent, model = scripted(ScriptedModel(builds(1, 4.36), latency=9), system=SYSTEM, tools=[build])
    with clock.running():
        run = agent.run("Build")
    assert len(run.renewals) == 1
    assert_billed(model, run)


def test_a_renewal_waits_for_the_rate_limits_like_any_request(scripted, clock):
    @tool(timeout=None)
    def crowd() -> str:
        """Use up the rate limit."""
        pacer_for(model.account, agent.model).pause(10 * MINUTE)
        clock.sleep(12 * MINUTE)
        return "over"

    agent, model = scripted([call("crowd"), "done"], system=SYSTEM, tools=[crowd])
    assert not agent.run("Go").renewals and not renewals(model)


def test_a_cancel_ends_the_renewals(scripted, clock):
    @tool(effect="read", timeout=None)
    async def watch() -> str:
        """Wait."""
        await clock.asleep(6 * MINUTE)
        await agent.acancel("watching")
        await asyncio.Event().wait()

    agent, model = scripted([call("watch")], system=SYSTEM, tools=[watch])
    with pytest.raises(RunError, match="cancelled") as stop:
        agent.run("Watch", run_id="watching")
    clock.sleep(30 * MINUTE)
    assert len(renewals(model)) == 1
    assert_billed(model, stop.value.run)


@pytest.mark.parametrize(
    ("options", "answer"),
    [({"output": Verdict}, '{"ok": true}'), ({"model": "claude-haiku-4-5", "thinking": True}, "done")],
)
def test_a_request_that_cannot_be_renewed_turns_to_the_one_hour_lifetime(scripted, build, options, answer):
    agent, model = scripted(builds(3, answer=answer) * 2, system=SYSTEM, tools=[build], **options)
    first = agent.run("Build")
    assert not renewals(model)
    assert [turn.usage.cache_read > 0 for turn in first.turns] == [False, False, True, True]
    assert first.turns[1].usage.cache_write_1h > 5_000
    second = agent.run("Build again")
    assert_written_once(second)  # It has learnt from the first.
    assert_billed(model, first, second)


def approved_after(agent, clock, minutes, prompt):
    run = agent.run(prompt)
    while run.status == "waiting":
        clock.advance(minutes * MINUTE)
        agent.approve(run.id, run.pending[0].id)
        run = agent.resume(run.id)
    return run


@pytest.mark.parametrize(("minutes", "one_hour"), [(1, False), (20, True), (300, False)])
def test_the_one_hour_lifetime_is_chosen_where_approvals_make_it_cheaper(scripted, clock, desk, minutes, one_hour):
    agent, model = scripted([call("refund", amount=1), "done"] * 2, tools=desk)
    first = approved_after(agent, clock, minutes, filler(20_000, "one"))
    clock.advance(6 * MINUTE)
    second = approved_after(agent, clock, minutes, filler(20_000, "two"))
    assert (second.usage.cache_write_1h > 0) == one_hour
    assert second.cost < first.cost * 0.9 if one_hour else second.cost == pytest.approx(first.cost, rel=0.01)
    assert_billed(model, first, second)


def test_a_slow_conversation_turns_to_the_one_hour_lifetime(scripted, clock):
    agent, model = scripted(["ok"] * 5, system=SYSTEM)
    runs = [agent.run("Hello")]
    for _ in range(4):
        clock.advance(10 * MINUTE)
        runs.append(agent.run("And?", after=runs[-1]))
    assert [run.usage.cache_read > 0 for run in runs] == [False, False, False, True, True]
    assert_billed(model, *runs)


def test_a_chosen_hour_is_renewed_only_near_its_end(scripted, build):
    agent, model = scripted(builds(2, 70), system=SYSTEM, tools=[build], cache="1h")
    run = agent.run("Build")
    assert_written_once(run)
    assert len(run.renewals) == 2 and run.usage.cache_write == run.usage.cache_write_1h
    assert all(block["cache_control"]["ttl"] == "1h" for request in model.requests for block in markers(request))


def test_a_chosen_hour_is_not_forgotten_by_a_request_that_writes_nothing(scripted, build):
    agent, model = scripted(builds(1) * 2, system=SYSTEM, tools=[build], cache="1h")
    agent.run("Build")
    assert not agent.run("Build").turns[0].usage.cache_write and not renewals(model)
